"""Chat completions through the official client."""


def both_ways(server, **fields):
    """The choice of a whole reply, which must be what the client gathers from a stream."""
    completions = server.openai().chat.completions
    fields = {"model": "tiny", "seed": 1} | fields
    whole = completions.create(**fields).choices[0]
    content = ""
    reasoning = ""
    called = []
    chunks = list(completions.create(stream=True, **fields))
    for delta in (chunk.choices[0].delta for chunk in chunks):
        content = content + (delta.content or "")
        reasoning = reasoning + getattr(delta, "reasoning", "")
        for call in delta.tool_calls or []:
            assert bool(call.id) == bool(call.function.name) == (call.index == len(called))
            called += [[call.function.name, ""]] if call.id else []
            called[call.index][1] += call.function.arguments
    assert (content, reasoning) == (whole.message.content or "", whole.message.reasoning or "")
    assert list(map(tuple, called)) == calls(whole) and chunks[-1].choices[0].finish_reason == whole.finish_reason
    return whole


def calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
