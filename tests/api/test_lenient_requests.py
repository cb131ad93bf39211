"""What vLLM's clients send and expect, beyond the letter of OpenAI's API."""

import json

from helpers.harness import run

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_reply_without_calls_has_no_list_of_them(server):
    reply = server.post("/v1/chat/completions", messages=HELLO, max_tokens=2)
    assert "tool_calls" not in reply["choices"][0]["message"]


def test_scalars_are_coerced_as_pydantic_coerces_them(server):
    typed = {"temperature": 0.5, "max_tokens": 9, "seed": 2**53 + 1, "n": 2, "top_k": 50, "logprobs": 1}
    typed |= {"logit_bias": {"70": 2.5}, "ignore_eos": True, "echo": True, "add_special_tokens": False}
    loose = {"temperature": " 0.5", "max_tokens": "9", "seed": str(2**53 + 1), "n": 2.0, "top_k": "50.0"}
    loose |= {"logprobs": True, "logit_bias": {"70": "2.5"}, "ignore_eos": "True", "echo": 1}
    loose |= {"add_special_tokens": "off", "stream": "false", "best_of": "2", "use_beam_search": 0}
    first, second = (server.post("/v1/completions", prompt="a", **fields)["choices"] for fields in (typed, loose))
    assert first == second


def test_half_a_surrogate_pair_is_read_as_a_replacement_character(server, model, tmp_path):
    sent = "\ud83d a\ude00 \ud83d😀 \\ud83d \\\ud83d"
    read = "\ufffd a\ufffd \ufffd😀 \\ud83d \\\ufffd"
    body = {"prompt": sent, "echo": True, "max_tokens": 0}
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == read
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    run("run-batch", model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["text"] == read
