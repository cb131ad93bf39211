// Whatever comes from the server or the model is set as text, never as markup.

const HISTORY = 60;
const byId = (id) => document.getElementById(id);
const state = { key: "", messages: [], images: [], abort: null, last: null, rates: [] };

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function image(url) {
  return Object.assign(element("img"), { src: url, alt: "An attached image" });
}

function bytes(count) {
  return count >= 2 ** 30 ? `${(count / 2 ** 30).toFixed(2)} GiB` : `${(count / 2 ** 20).toFixed(1)} MiB`;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(state.key && { Authorization: `Bearer ${state.key}` }) };
  const reply = await fetch(path, { ...options, headers });
  byId("login").hidden = reply.status !== 401;
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${reply.status}.`);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

/** Makes a change to the chat, and follows its end unless the reader has scrolled away. */
function following(change) {
  const log = byId("messages");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function streamReply(messages, [reasoning, answer, note]) {
  const body = { model: byId("model").value, messages, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  const reply = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: state.abort.signal });
  let [first, finish] = [null, null];
  for await (const chunk of events(reply)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    [first, finish] = [first ?? performance.now(), finish_reason ?? finish];
    following(() => {
      if (delta?.reasoning) reasoning.append(delta.reasoning);
      if (delta?.content) answer.append(delta.content);
      if (!chunk.usage) return;
      const [count, seconds] = [chunk.usage.completion_tokens, (performance.now() - first) / 1000];
      const rate = count > 1 && seconds > 0.05 ? ` at ${((count - 1) / seconds).toFixed(0)} a second` : "";
      const cut = finish === "length" ? "; cut off at the length limit" : "";
      note.textContent = `${count} tokens${rate}, the first after ${(first - began).toFixed(0)} ms${cut}`;
    });
  }
}

async function send() {
  const [text, images, messages] = [byId("text").value.trim(), state.images, state.messages];
  if (!text && !images.length) return;
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: images.length ? parts : text };
  const [asked, answered] = [element("div", "message user"), element("div", "message assistant")];
  const [reasoning, answer, note] = ["reasoning", "answer", "note"].map((name) => element("div", name));
  asked.append(...images.map(image), text);
  answered.append(reasoning, answer, note);
  byId("messages").append(asked, answered);
  answered.scrollIntoView({ block: "nearest" });
  [byId("text").value, byId("send").textContent, state.abort] = ["", "Stop", new AbortController()];
  setImages([]);
  try {
    await streamReply([...messages, question], [reasoning, answer, note]);
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    note.classList.toggle("error", !wasStopped);
    following(() => (note.textContent = wasStopped ? "Stopped" : error.message));
    // A message that got no answer is handed back, and not sent again with the next.
    if (!wasStopped && !answer.textContent) {
      byId("text").value ||= text;
      setImages([...images, ...state.images]);
    }
  }
  if (answer.textContent) messages.push(question, { role: "assistant", content: answer.textContent });
  [byId("send").textContent, state.abort] = ["Send", null];
}

function setImages(images) {
  state.images = images;
  const removable = (url, at) =>
    Object.assign(image(url), { title: "Remove", onclick: () => setImages(images.filter((_, other) => other !== at)) });
  byId("attached").replaceChildren(...images.map(removable));
}

async function attach(files) {
  for (const file of [...files].filter((file) => file.type.startsWith("image/") && !byId("attach").hidden)) {
    const reader = new FileReader();
    await new Promise((done) => Object.assign(reader, { onloadend: done }).readAsDataURL(file));
    if (reader.result) setImages([...state.images, reader.result]);
  }
}

function showPlan({ plan, models, summary, takes_images }) {
  const total = (key) => plan.ranks.reduce((sum, rank) => sum + rank[key], 0);
  const parts = [
    ["weights", "Weights", total("weights_bytes")],
    ["kv", "KV cache", total("kv_cache_bytes")],
    ["scratch", "Scratch", total("scratch_bytes")],
    ["program", "Program", plan.reserve_bytes],
  ];
  const planned = parts.reduce((sum, [, , size]) => sum + size, 0);
  for (const [kind, name, size] of parts) {
    const [share, entry] = [element("span", kind), element("li")];
    share.style.width = `${(100 * size) / planned}%`;
    entry.append(element("span", kind), name, element("span", "", bytes(size)));
    byId("plan").append(share);
    byId("legend").append(entry);
  }
  const budget = plan.budget_bytes.reduce((sum, size) => sum + size, 0);
  byId("budget").textContent = `At most ${bytes(planned)} of a budget of ${bytes(budget)}, for a context of ${plan.max_model_len} tokens.`;
  byId("summary").textContent = summary.join("\n");
  byId("model").append(...models.map((name) => new Option(name, name)));
  byId("attach").hidden = !takes_images;
}

function showLoad(stats) {
  const [last, now] = [state.last ?? stats, performance.now()];
  const rate = (key) => Math.max(0, stats[key] - last[key]) / Math.max((now - (last.time ?? 0)) / 1000, 0.1);
  state.rates = [...state.rates, rate("generation_tokens")].slice(-HISTORY);
  const peak = Math.max(...state.rates);
  const points = state.rates.map((value, at) => `${at + HISTORY - state.rates.length},${20 - (20 * value) / (peak || 1)}`);
  byId("history").setAttribute("points", points.join(" "));
  byId("peak").textContent = `Output over the last minute, at most ${peak.toFixed(0)} a second.`;
  byId("output-rate").textContent = rate("generation_tokens").toFixed(0);
  byId("prompt-rate").textContent = rate("prompt_tokens").toFixed(0);
  [byId("running").textContent, byId("waiting").textContent] = [stats.running, stats.waiting];
  const [used, hits] = [100 * stats.kv_cache_usage, (100 * stats.cached_tokens) / (stats.prompt_tokens || 1)];
  byId("cache").style.width = `${used}%`;
  byId("cache-text").textContent = `${used.toFixed(1)}% in use. It has supplied ${hits.toFixed(0)}% of prompt tokens.`;
  state.last = { ...stats, time: now };
}

async function refresh() {
  try {
    const stats = await (await call("stats")).json();
    if (!state.last) showPlan(stats);
    showLoad(stats);
    byId("state").textContent = "";
  } catch {
    byId("state").textContent = byId("login").hidden ? "(no answer)" : "(needs the key)";
  }
}

function onSubmit(id, act) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act();
  };
}

onSubmit("compose", () => (state.abort ? state.abort.abort() : send()));
onSubmit("login", () => (state.key = byId("key").value.trim()));
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!state.abort) send();
};
byId("text").onpaste = (event) => attach(event.clipboardData.files);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));
byId("clear").onclick = () => {
  state.abort?.abort();
  state.messages = [];
  byId("messages").replaceChildren();
};
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((done) => setTimeout(done, 1000));
}
