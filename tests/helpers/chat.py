"""Chat completions through the official client."""


def chat_and_stream(server, **fields):
    """Sends a chat with and without streaming, checks that both agree, and returns the unstreamed choice."""
    completions = server.openai().chat.completions
    fields = {"model": "tiny", "seed": 1} | fields
    whole = completions.create(**fields).choices[0]
    chunks = list(completions.create(stream=True, **fields))

    content = ""
    reasoning = ""
    names = []
    arguments = []
    for chunk in chunks:
        delta = chunk.choices[0].delta
        content += delta.content or ""
        reasoning += getattr(delta, "reasoning", "")
        for call in delta.tool_calls or []:
            is_new_call = call.index == len(names)
            assert bool(call.id) == bool(call.function.name) == is_new_call
            if is_new_call:
                names.append(call.function.name)
                arguments.append("")
            arguments[call.index] += call.function.arguments

    assert content == (whole.message.content or "")
    assert reasoning == (whole.message.reasoning or "")
    assert list(zip(names, arguments)) == calls(whole)
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason
    return whole


def calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
