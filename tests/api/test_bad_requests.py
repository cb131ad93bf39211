"""A bad request gets an error that names its field."""

import json

import pytest

from helpers.harness import Server

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("temperature", -1, "from 0 to 2, got -1"),
        ("temperature", "hot", 'a number, got "hot"'),
        ("temperature", "nan", 'a number, got "nan"'),
        ("ignore_eos", 2, "true or false, got 2"),
        ("top_p", 0, "above 0 and at most 1, got 0"),
        ("top_k", -2, "got -2"),
        ("min_p", 1.5, "from 0 to 1, got 1.5"),
        ("presence_penalty", 3, "from -2 to 2, got 3"),
        ("repetition_penalty", 0, "above 0"),
        ("n", 10**9, "from 1 to 16384, got 1000000000"),
        ("n", 1.5, "integer"),
        ("n", "1.5", "integer"),
        ("seed", 10**30, "64-bit"),
        ("max_tokens", -1, "at least 0, got -1"),
        ("max_tokens", 2**63 - 1, "maximum context length is 512"),
        ("min_tokens", 511, "at most max_tokens (510)"),
        ("logprobs", 21, "from 0 to 20, got 21"),
        ("logit_bias", {"259": 1}, "from 0 to 258, got 259"),
        ("logit_bias", {"x": 1}, "token ids"),
        ("logit_bias", {"1": 101}, "from -100 to 100"),
        ("allowed_token_ids", [], "at least 1"),
        ("bad_words", [" "], "have a token"),
        ("bad_words", ["a"] * 1025, "at most 1024"),
        ("bad_words", ["a" * 257], "at most 256 bytes"),
        ("stop", [""], "1 to 1024 bytes"),
        ("stop", ["a"] * 257, "at most 256"),
        ("stop_token_ids", [-1], "got -1"),
        ("prompt", [], "at least 1 token"),
        ("prompt", [1, 259], "got 259"),
        ("prompt", [1, "a"], 'got "a"'),
        ("prompt", None, "got nothing"),
        pytest.param("prompt", "a" * 600, "601 in the prompt", id="long"),
        pytest.param("prompt", "a" * 3_000_000, "got 3000000", id="huge"),
        ("guided_regex", "(", "guided_regex"),
        ("best_of", 3, "not supported"),
        ("suffix", "end", "this model has none"),
    ],
)
def test_a_bad_field_is_named_before_any_stream_starts(server, field, value, words):
    error = server.refused("/v1/completions", {"prompt": "a", "stream": True, field: value})
    assert error["param"] == field and words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "messages[0].content[0].type"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"max_completion_tokens": 999}, "max_completion_tokens"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"stream": True, "stream_options": {"include_usage": "maybe"}}, "stream_options.include_usage"),
    ],
)
def test_bad_chats(server, fields, param):
    assert server.refused("/v1/chat/completions", {"messages": HELLO} | fields)["param"] == param


def test_bad_bodies_and_routes(server):
    for body in [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud80', b"[" * 100_000]:
        server.refused("/v1/completions", body)
    assert "33554432 bytes" in server.refused("/v1/completions", b" " * (33 << 20), 413)["message"]
    assert "2000000 JSON values" in server.refused("/detokenize", {"tokens": [0] * 2_000_001}, 413)["message"]
    server.refused("/nothing", None, 404)
    server.refused("/v1/completions", None, 405)
    assert server.send("/health").status == 200


def test_replies_and_nested_json_are_bounded(server):
    assert (
        "3000000 logprobs"
        in server.refused("/v1/completions", {"prompt": "a" * 400, "n": 999, "prompt_logprobs": 20})["message"]
    )
    call = {"function": {"arguments": json.dumps({"a": [0] * 2_000_001})}}
    assert (
        "tool calls"
        in server.refused("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]})["message"]
    )


def test_a_field_with_no_effect_is_reported(server):
    reply = server.send("/v1/completions", {"prompt": "a", "temprature": 0, "a\r\nb": 1})
    assert reply.status == 200 and reply.getheader("x-tokenmill-ignored-fields") == r"temprature, a\r\nb"


def test_truncating_a_message_leaves_room_for_max_tokens(server):
    body = {"messages": [{"role": "user", "content": "a " * 1000}], "truncate_prompt_tokens": -1, "ignore_eos": True}
    assert server.post("/v1/messages", max_tokens=20, **body)["usage"]["output_tokens"] == 20


def test_an_unsupported_block_is_refused_for_its_type(server):
    block = {"type": "container_upload", "source": "https://example.com"}
    reply = server.send("/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "content": [block]}]})
    assert reply.status == 400 and "content[0].type must be" in reply.read().decode()


@pytest.mark.parametrize("dollar", ["$", "\\u0024"])
def test_json_cannot_hide_values_in_a_string(server, dollar):
    body = '{"prompt": "a", "x": {"' + dollar + 'serde_json::private::RawValue": "[0, 0]"}}'
    assert "is reserved" in server.refused("/v1/completions", body.encode())["message"]


def test_truncation_happens_only_on_request(server):
    reply = server.post("/v1/completions", prompt=list(range(200)) * 3, truncate_prompt_tokens=2, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == [198, 199]


def test_the_key_guards_every_route_but_health(model):
    with Server(model, "--api-key", "one", "two") as server:
        for path, body in [("/v1/models", None), ("/version", None), ("/invocations", {}), ("/nothing", None)]:
            server.refused(path, body, 401)
            assert server.send(path, body, {"Authorization": "Bearer on"}).status == 401
            assert server.send(path, body, {"Authorization": "Bearer two"}).status != 401
        assert server.send("/health").status == 200
        assert "serving at http://127.0.0.1:" in server.log()
