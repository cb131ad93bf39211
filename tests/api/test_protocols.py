"""Responses, Messages and batch files."""

import base64
import json

import anthropic
import openai
import pytest

from helpers import tiny_vision
from helpers.harness import Server, refusal, run
from helpers.scripted import PARAMETERS, PARIS, ROME, WEATHER, asking

FUNCTIONS = [{"type": "function", **WEATHER}]
TOOLS = [{"name": "weather", "input_schema": PARAMETERS}]


def response(server, **fields):
    """A whole response, which must be what the client gathers from a stream."""
    responses = server.openai().responses
    with responses.stream(model="tiny", **fields) as stream:
        events = list(stream)
    whole = responses.create(model="tiny", **fields)
    last = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    openai.types.responses.Response.model_validate(whole.to_dict())
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == "".join(getattr(item, "arguments", None) or item.content[0].text for item in whole.output)
    assert (last.status, last.output_text) == (whole.status, whole.output_text)
    return whole


def test_a_response_with_reasoning(scripted_server):
    reply = response(scripted_server, input="Say t", instructions="Be brief")
    assert [item.type for item in reply.output] == ["reasoning", "message"] and reply.output_text == "It is 42."
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert (
        response(scripted_server, input="Say h", max_output_tokens=2).incomplete_details.reason == "max_output_tokens"
    )


def test_responses_call_tools(scripted_server):
    _, *calls = output = response(scripted_server, input="Say h", tools=FUNCTIONS).output
    assert [(call.name, call.arguments) for call in calls] == [("weather", PARIS), ("weather", ROME)]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Clouds"} for call in calls]
    assert (
        response(scripted_server, input=asking("h") + output + results, tools=FUNCTIONS).output_text == "It is sunny."
    )


def messages(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0).messages


def message(server, **fields):
    fields = {"model": "tiny", "max_tokens": 4096} | fields
    with messages(server).stream(**fields) as stream:
        streamed = stream.get_final_message()
    whole = messages(server).create(**fields)
    anthropic.types.Message.model_validate(whole.to_dict())

    def gist(reply):
        blocks = [[getattr(block, key, None) for key in ["text", "thinking", "input"]] for block in reply.content]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    assert gist(streamed) == gist(whole)
    return whole


def test_a_message_with_thinking(scripted_server):
    reply = message(scripted_server, messages=asking("t"), system="Be brief")
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == (
        "Six sevens, so",
        "It is 42.",
        "end_turn",
    )
    counted = messages(scripted_server).count_tokens(model="tiny", messages=asking("t"), system="Be brief")
    assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    stopped = message(scripted_server, messages=asking("s"), stop_sequences=["sun"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("It is ", "stop_sequence", "sun")
    assert message(scripted_server, messages=asking("h"), max_tokens=1).stop_reason == "max_tokens"


def test_messages_call_tools(scripted_server):
    reply = message(scripted_server, messages=asking("h"), tools=TOOLS)
    assert [block.input for block in reply.content[1:]] == [json.loads(PARIS), json.loads(ROME)]
    assert reply.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Clouds"} for block in reply.content[1:]]
    turns = [*asking("h"), {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert message(scripted_server, messages=turns, tools=TOOLS).content[0].text == "It is sunny."
    choice = {"type": "tool", "name": "weather"}
    forced = message(scripted_server, messages=asking("s"), tools=TOOLS, tool_choice=choice, extra_body={"seed": 1})
    assert [block.type for block in forced.content] == ["tool_use"]


def test_errors_and_keys_are_anthropics(model):
    with Server(model, "--api-key", "secret", "--served-model-name", "tiny") as server:
        with pytest.raises(anthropic.AuthenticationError) as wrong:
            messages(server).create(model="tiny", max_tokens=1, messages=asking("a"))
        with pytest.raises(anthropic.BadRequestError, match="stop_sequences"):
            messages(server, "secret").create(model="tiny", max_tokens=1, messages=asking("a"), stop_sequences=[""])
    assert wrong.value.body["error"]["type"] == "authentication_error"


def test_every_protocol_sees_the_same_image(vision_server):
    data = base64.b64encode(tiny_vision.encoded(tiny_vision.random_image(60, 40))).decode()
    url = f"data:image/png;base64,{data}"
    greedy = {"temperature": 0}
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    ]
    chat, asked, told = ([{"role": "user", "content": [part]}] for part in parts)
    text = vision_server.post("/v1/chat/completions", messages=chat, max_tokens=9, **greedy)["choices"][0]["message"][
        "content"
    ]
    assert (
        vision_server.post("/v1/responses", input=asked, max_output_tokens=9, **greedy)["output"][0]["content"][0][
            "text"
        ]
        == text
    )
    assert vision_server.post("/v1/messages", messages=told, max_tokens=9, **greedy)["content"][0]["text"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bad_line_of_a_batch_fails_alone(model, server, tmp_path, encoding):
    def line(name, url="/v1/completions", **body):
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)

    greedy = {"prompt": "é", "temperature": 0}
    lines = [line("a", **greedy), "", "{", line("b", prompt="a", n=0), line("a", **greedy), line("c", "/nothing")]
    lines.append(line("d", "/v1/chat/completions", messages=asking("a"), max_tokens=2))
    (tmp_path / "in").write_text("\r\n".join(lines), encoding)
    assert (
        "4 of them are errors"
        in run("run-batch", "--model", model, "-i", tmp_path / "in", "-o", tmp_path / "out").stderr
    )
    results = [json.loads(result) for result in (tmp_path / "out").read_bytes().splitlines()]
    assert [result["custom_id"] for result in results] == ["a", None, "b", "a", "c", "d"]
    assert [result["response"]["status_code"] for result in results] == [200, 400, 400, 400, 400, 200]
    assert results[0]["response"]["body"]["choices"] == server.post("/v1/completions", **greedy)["choices"]
    assert "line 3" in results[1]["error"]["message"]


def test_a_batch_that_cannot_start_loses_nothing(model, tmp_path):
    (tmp_path / "file").write_text("kept")
    assert "is the input" in refusal("run-batch", model, "-i", tmp_path / "file", "-o", tmp_path / "file")
    refusal("run-batch", tmp_path / "no model", "-i", model / "config.json", "-o", tmp_path / "file")
    assert (tmp_path / "file").read_text() == "kept"
