"""A tool call that was cut short ends as no finished one, in any protocol, whole or streamed."""

import json

import pytest

from helpers.scripted import PARAMETERS, TOOLS, WEATHER, asking

# Within the arguments of the first call, and of the second.
CUTS = ["ris", "days"]


def events(server, path, **body):
    lines = server.send(path, body | {"stream": True}).read().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@pytest.mark.parametrize("stop", CUTS)
def test_chat(scripted_server, stop):
    body = {"messages": asking("h"), "tools": TOOLS, "stop": stop}
    assert scripted_server.post("/v1/chat/completions", **body)["choices"][0]["finish_reason"] == "stop"
    assert events(scripted_server, "/v1/chat/completions", **body)[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("stop", CUTS)
def test_messages(scripted_server, stop):
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    body = {"messages": asking("h"), "tools": tools, "stop_sequences": [stop], "max_tokens": 99}
    assert scripted_server.post("/v1/messages", **body)["stop_reason"] == "stop_sequence"
    assert events(scripted_server, "/v1/messages", **body)[-2]["delta"]["stop_reason"] == "stop_sequence"


@pytest.mark.parametrize("stop", CUTS)
def test_responses(scripted_server, stop):
    body = {"input": asking("h"), "tools": [{"type": "function", **WEATHER}], "stop": stop}
    *before, last = events(scripted_server, "/v1/responses", **body)
    assert sum(event["type"].endswith("arguments.done") for event in before) == (stop == "days")
    streamed = last["response"]
    assert streamed["output"][-1]["status"] == "incomplete"
    for response in [scripted_server.post("/v1/responses", **body), streamed]:
        assert response["status"] == "incomplete"
        finished = [item for item in response["output"] if "arguments" in item and item["status"] == "completed"]
        assert [json.loads(item["arguments"]) for item in finished] == [{"city": "Paris"}] * (stop == "days")


def test_the_model_itself_ends_within_a_call(scripted_server):
    body = {"messages": asking("c"), "tools": [{"name": "weather", "input_schema": PARAMETERS}], "max_tokens": 99}
    assert scripted_server.post("/v1/messages", **body)["stop_reason"] == "max_tokens"
    assert events(scripted_server, "/v1/messages", **body)[-2]["delta"]["stop_reason"] == "max_tokens"
    reply = scripted_server.post("/v1/chat/completions", messages=asking("c"), tools=TOOLS)
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_stop_after_a_whole_call_leaves_it_finished(scripted_server):
    body = {"messages": asking("h"), "tools": TOOLS, "stop": "</tool_call>"}
    assert scripted_server.post("/v1/chat/completions", **body)["choices"][0]["finish_reason"] == "tool_calls"
    assert events(scripted_server, "/v1/chat/completions", **body)[-1]["choices"][0]["finish_reason"] == "tool_calls"
