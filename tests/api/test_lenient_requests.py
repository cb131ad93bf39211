"""What vLLM's clients send and expect, beyond the letter of OpenAI's API."""

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_reply_without_calls_has_no_list_of_them(server):
    reply = server.post("/v1/chat/completions", messages=HELLO, max_tokens=2)
    assert "tool_calls" not in reply["choices"][0]["message"]
