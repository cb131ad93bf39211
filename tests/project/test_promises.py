"""Flags, routes, metrics and JSON stay as they were released."""

import json
import re

from helpers import tiny
from helpers.harness import Server, run
from helpers.pooling import encoder
from helpers.snapshots import assert_promised, promised, shape

MESSAGES = [{"role": "user", "content": "Hi"}]


def flags(*command):
    text = run(*command, "--help").stdout
    name = " ".join(command)
    listed = re.search(r"^Commands:\n(.*?)\n\n", text, re.S | re.M)
    for inner in re.findall(r"^  ([a-z-]+)", listed[1] if listed else "", re.M):
        if inner != "help":
            yield from [f"{name} {inner}".strip(), *flags(*command, inner)]
    options = text.split("\nExamples:")[0]
    for short, flag, rest in re.findall(r"^  (-\w|  ),? +(--[\w-]+)(.*?)(?=^ {2,6}-|\Z)", options, re.S | re.M):
        values = re.search(r"\[possible values: (.*?)\]", " ".join(rest.split()))
        yield from (f"{name} {word}".strip() for word in [flag, short.strip() or flag])
        yield from (f"{name} {flag}={value}" for value in (values[1].split(", ") if values else []))


def test_flags():
    accepted = run("flags").stdout.split("have no effect")[1].split("## Flags that are refused")[0]
    lines = {*flags(), *(f"serve {flag}" for flag in re.findall(r"`(--[\w-]+)`", accepted))}
    # Most commands share most of their flags.
    # A flag that had no effect is promised for serve, also once all commands share it.
    promised_for_serve = lines & {line for line in promised("flags") if line.startswith("serve ")}
    commands = {}
    for line in lines:
        command, _, flag = line.partition(" -")
        commands.setdefault(command, set()).add(f"-{flag}" if flag else "")
    shared = commands["serve"] & commands["complete"] - {"", "-h", "--help"}
    for command, command_flags in commands.items():
        if shared <= command_flags:
            lines = lines - {f"{command} {flag}" for flag in shared} | {f"{command} (the model's flags)"}
    assert_promised("flags", lines | promised_for_serve | {f"(the model's flags) {flag}" for flag in shared})


def test_routes_and_metrics(server):
    server.post("/v1/completions", prompt="a", max_tokens=2)
    paths = json.load(server.send("/openapi.json"))["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    for method, path in routes:
        reply = server.send(re.sub(r"\{.*\}", "tiny", path), {} if method == "post" else None)
        # The route is there, but no stored response has that id.
        assert reply.status in (200, 400) or json.load(reply)["error"]["param"] == "response_id", path
    metrics = {sample.name for sample in server.samples()}
    assert_promised(
        "routes", {f"{method.upper()} {path}" for method, path in routes} | {f"metric {name}" for name in metrics}
    )


def replies(server, path, **body):
    lines = shape(f"{path} ", server.post(path, **body))
    if "completions" in path:
        body["stream_options"] = {"include_usage": True}
    for line in server.send(path, body | {"stream": True}):
        if line.startswith(b"data: {"):
            lines |= shape(f"{path} stream ", json.loads(line[6:]))
    return lines


def test_replies(server, tmp_path):
    plain = {"temperature": 0, "ignore_eos": True, "logit_bias": {str(tiny.tokenizer().token_to_id("a")): 100}}
    short = plain | {"max_tokens": 2}
    asked = {"prompt_logprobs": 1, "return_token_ids": True}
    lines = replies(server, "/v1/completions", prompt="a", logprobs=1, **short, **asked)
    lines |= replies(server, "/v1/chat/completions", messages=MESSAGES, logprobs=True, top_logprobs=1, **short, **asked)
    lines |= replies(server, "/v1/responses", input="a", max_output_tokens=2, **plain)
    lines |= replies(server, "/v1/messages", messages=MESSAGES, **short)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    call = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    lines |= replies(server, "/v1/chat/completions", messages=MESSAGES, **call)
    bodies = {"/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": [5]}, "/v1/completions": {"n": -1}}
    bodies |= {"/v1/messages/count_tokens": {"messages": MESSAGES}, "/v1/messages": {}}
    for path, body in (bodies | dict.fromkeys(["/v1/models", "/version", "/load", "/tokenizer_info"])).items():
        lines |= shape(f"{path} ", json.load(server.send(path, body)))
    ranking = {"query": "a", "documents": ["b"]}
    for settings, bodies in [
        ({}, {"/v1/embeddings": {"input": "a"}, "/score": {"text_1": "a", "text_2": "b"}, "/v1/rerank": ranking}),
        ({"architectures": ["BertForSequenceClassification"]}, {"/classify": {"input": "a"}}),
    ]:
        with Server(*encoder(tmp_path, **settings)) as pooling:
            lines |= {line for path, body in bodies.items() for line in shape(f"{path} ", pooling.post(path, **body))}
    assert_promised("replies", lines)


def test_results(model, server, data, tmp_path):
    def printed(command, *args, status=0):
        return shape(f"{command} ", json.loads(run(command, *args, "--json", status=status).stdout))

    def written(name, *args, flag="--output-json", status=0):
        run(*name.split(), *args, flag, tmp_path / name, status=status)
        return shape(f"{name} ", json.loads((tmp_path / name).read_text()))

    lines = printed("plan", model) | printed("plan", model, "--memory-limit", "1MiB", status=1)
    lines |= printed("plan", model, "--enable-sleep-mode", status=1) | printed("plan", "--no-such", status=2)
    lines |= printed("check", model) | printed("check", tmp_path, status=1)
    lines |= printed("eval", model, *data, "--limit", 2, "--baseline", model)
    sizes = ["--input-len", 8, "--output-len", 2]
    lines |= written("bench throughput", model, "--num-prompts", 2, *sizes)
    lines |= written("bench latency", model, "--num-iters", 2, *sizes)
    lines |= written("bench serve", "--port", server.port, "--num-prompts", 2, *sizes)
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"n": -1}}))
    lines |= written("run-batch", model, "-i", tmp_path / "in", flag="-o", status=1)
    workloads = ["--prefill", "1x8:2", "--decode", "1x2:8", "--output", tmp_path / "compared"]
    lines |= printed("compare", model, *data, "--recipes", "none,int8_rowwise", "--limit", 2, *workloads)
    assert_promised("results", lines)
