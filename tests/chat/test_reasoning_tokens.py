"""`reasoning_tokens` in usage."""

import json

from helpers import scripted


def reasoning_tokens(usage):
    return usage["completion_tokens_details"]["reasoning_tokens"]


def test_the_tokens_between_the_tags_are_counted_whole_and_streamed(scripted_server):
    def chat(cue="t", **fields):
        return scripted_server.post("/v1/chat/completions", messages=scripted.asking(cue), temperature=0, **fields)

    reply = chat(logprobs=True)
    # This model's tokens straddle its tags.
    tokens = [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]]
    owners = [index for index, token in enumerate(tokens) for _ in token]
    expected = len(set(owners[len("<think>") : "".join(tokens).index("</think>")]))
    assert reasoning_tokens(reply["usage"]) == expected > 0
    assert reasoning_tokens(chat(n=3, include_reasoning=False)["usage"]) == 3 * expected
    assert reasoning_tokens(chat("s")["usage"]) == 0

    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": scripted.asking("t"), "temperature": 0, "stream": True, "stream_options": options}
    lines = scripted_server.send("/v1/chat/completions", body)
    counts = [reasoning_tokens(json.loads(line[6:])["usage"]) for line in lines if line.startswith(b"data: {")]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, expected)
    usage = scripted_server.post("/v1/responses", input="Say t", temperature=0)["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == expected
