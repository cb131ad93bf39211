"""The server as the official client sees it."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from helpers import tiny
from helpers.harness import Server

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"ignore_eos": True}


def ids(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False).ids


def complete(client, prompt="Once", extra=None, **fields):
    return client.completions.create(model="tiny", prompt=prompt, extra_body=ENDLESS | (extra or {}), **fields)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert client.models.retrieve("alias").max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.completions.create(model="other", prompt="a")


def test_prompts_as_text_ids_and_batches_agree(client):
    texts = ["Once", "twice é"]
    alone = [complete(client, text, temperature=0).choices[0].text for text in texts]
    for batch in (texts, [[tiny.BOS, *ids(text)] for text in texts]):
        reply = complete(client, batch, temperature=0, n=2)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (index, alone[index // 2], "length") for index in range(4)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (14, 64, 78)


@pytest.mark.parametrize("keep_stop", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_streamed_text_equals_unstreamed_text(client, seed, keep_stop):
    extra = {"allowed_token_ids": ids("abé€"), "include_stop_str_in_output": keep_stop}
    fields = {"seed": seed, "max_tokens": 60, "stop": ["bab", "éa"], "logprobs": 1, "echo": True, "extra": extra}
    whole = complete(client, **fields).choices[0]
    chunks = [chunk.choices[0] for chunk in complete(client, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    for column in ("tokens", "token_logprobs", "text_offset"):
        assert [item for c in chunks for item in getattr(c.logprobs, column)] == getattr(whole.logprobs, column)
    if whole.finish_reason == "stop":
        assert whole.text.endswith(whole.stop_reason) == keep_stop


def test_chat_streams_with_usage(client):
    fields = {"model": "tiny", "messages": HELLO, "seed": 1, "n": 2, "max_completion_tokens": 9}
    fields["extra_body"] = ENDLESS | {"skip_special_tokens": False}
    whole = client.chat.completions.create(**fields, logprobs=True, top_logprobs=3)
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and last.usage.completion_tokens == whole.usage.completion_tokens == 18
    for choice in whole.choices:
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == choice.index]
        assert deltas[0].role == "assistant" and "".join(delta.content for delta in deltas) == choice.message.content
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 9
        spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_the_template_and_its_switches(server):
    def prompt(**fields):
        return server.post("/detokenize", tokens=server.post("/tokenize", **fields)["tokens"])["prompt"]

    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert prompt(messages=parts) == "<s>[system]a\nb<|end|>[assistant]"
    assert prompt(messages=HELLO, add_generation_prompt=False) == "<s>[user]Hello<|end|>"
    assert prompt(messages=HELLO, continue_final_message=True) == "<s>[user]Hello"
    assert prompt(messages=HELLO, chat_template_kwargs={"opener": "{{ 1 }}"}).endswith("[assistant]{{ 1 }}")
    assert prompt(messages=HELLO, add_special_tokens=True).count("<s>") == 1
    assert prompt(prompt="<s>a") == prompt(prompt="a") == "<s>a"
    assert prompt(prompt="a", add_special_tokens=False) == "a"


def test_logprobs_in_every_shape(client, server):
    scores = server.scores(tiny.TOKENS)
    choice = complete(client, tiny.TOKENS, max_tokens=2, logprobs=0, extra={"prompt_logprobs": 2}).choices[0]
    assert [list(top.values()) for top in choice.logprobs.top_logprobs] == [[x] for x in choice.logprobs.token_logprobs]
    first, *rest = choice.prompt_logprobs
    assert first is None and [top[str(token)]["logprob"] for token, top in zip(tiny.TOKENS[1:], rest)] == scores
    assert all({1, 2} <= {entry["rank"] for entry in top.values()} for top in rest)
    empty = complete(client, max_tokens=0)
    assert (empty.choices[0].text, empty.choices[0].finish_reason, empty.usage.completion_tokens) == ("", "length", 0)


def test_offsets_index_the_text(client):
    choice = complete(client, "é€a", echo=True, logprobs=0, max_tokens=2, logit_bias={ids("x")[0]: 100}).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("é€axx", [0, 0, 1, 1, 2, 2, 2, 3, 4])


def test_a_template_that_trims_and_tokens_that_only_the_config_lists(tmp_path):
    added = {"content": "<new>", "special": True} | dict.fromkeys(
        ["lstrip", "rstrip", "normalized", "single_word"], False
    )
    (tiny.write(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"259": added}}))
    with Server(tmp_path, "--chat-template", "<new>{{ messages[0].content | trim }}!") as server:
        reply = server.post("/tokenize", messages=[{"role": "user", "content": "a "}], continue_final_message=True)
        assert reply["tokens"] == [259, *ids("a")]


def test_ends_of_sequence_and_min_tokens(server):
    def generate(token, **fields):
        fields |= {"prompt": "a", "max_tokens": 6, "logit_bias": {token: 100}, "return_token_ids": True}
        choice = server.post("/v1/completions", **fields)["choices"][0]
        return len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"], choice["text"]

    [x] = ids("x")
    assert generate(tiny.EOS) == generate(tiny.END) == (1, "stop", None, "")
    assert generate(tiny.END, min_tokens=3)[:2] == (4, "stop")
    assert generate(tiny.END, ignore_eos=True) == (6, "length", None, "")
    assert generate(tiny.EOS, ignore_eos=True, skip_special_tokens=False)[3] == "</s>" * 6
    assert generate(x, stop_token_ids=[x]) == (1, "stop", x, "")
    assert generate(x, stop="xx", min_tokens=3) == (4, "stop", "xx", "xx")


def test_null_means_absent(server):
    nulls = dict.fromkeys(["n", "stop", "seed", "logprobs", "stream", "stream_options", "max_tokens", "top_p", "model"])
    reply = server.send("/v1/completions", {"prompt": "a", "ignore_eos": True, "suffix": None, "other": None} | nulls)
    assert reply.status == 200 and reply.getheader("x-tokenmill-ignored-fields") is None


def test_many_clients_get_what_each_would_alone(client):
    def ask(seed):
        choice = complete(client, tiny.TOKENS[: 5 + seed], seed=seed, max_tokens=40, logprobs=0).choices[0]
        return choice.text, choice.logprobs.token_logprobs

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, range(48))) == [ask(seed) for seed in range(48)]


def test_prefix_hits_are_reported_and_salts_keep_them_apart(client):
    def cached(salt):
        return complete(client, tiny.TOKENS, extra={"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


def test_defaults_come_from_the_generation_config(tmp_path):
    folder = tiny.write(tmp_path, generation={"top_k": 1, "max_new_tokens": 5})

    def texts(server, **fields):
        reply = server.post("/v1/chat/completions", messages=HELLO, n=4, ignore_eos=True, **fields)
        return len({choice["message"]["content"] for choice in reply["choices"]}), reply["usage"]["completion_tokens"]

    with Server(folder) as server:
        assert (texts(server), texts(server, top_k=-1, seed=0)) == ((1, 20), (4, 20))
    with Server(folder, "--generation-config", "vllm") as server:
        assert texts(server, max_tokens=7, seed=0) == (4, 28)


def test_a_dropped_connection_frees_its_request(tmp_path):
    folder = tiny.write(tmp_path, tiny.CONFIG | {"max_position_embeddings": 200_000})
    with Server(folder, "--max-num-seqs", 1) as server:
        # These would hold the only place for hours.
        reply = server.send(
            "/v1/completions", {"prompt": "a", "max_tokens": 199_000, "n": 99, "stream": True} | ENDLESS
        )
        assert reply.readline().startswith(b"data: ")
        reply.close()
        impatient = openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0, timeout=0.5
        )
        with pytest.raises(openai.APITimeoutError):
            impatient.completions.create(model="", prompt="a", max_tokens=199_000, n=99, extra_body=ENDLESS)
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
