"""Tool calls and reasoning in chat completions."""

import json

import jsonschema
import pytest

from helpers import scripted
from helpers.chat import calls, chat_and_stream
from helpers.harness import Server
from helpers.scripted import PARAMETERS, PARIS, ROME, TOOLS, asking


def test_parallel_calls_after_text(scripted_server):
    choice = chat_and_stream(scripted_server, messages=asking("h"), tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert calls(choice) == [("weather", PARIS), ("weather", ROME)]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert (
        len(calls(chat_and_stream(scripted_server, messages=asking("h"), tools=TOOLS, parallel_tool_calls=False))) == 1
    )


def test_calls_and_results_go_back_to_the_model(scripted_server):
    message = chat_and_stream(scripted_server, messages=asking("h"), tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Clear skies"}
    choice = chat_and_stream(scripted_server, messages=[*asking("h"), message, result], tools=TOOLS)
    assert (choice.message.content, choice.finish_reason, calls(choice)) == ("It is sunny.", "stop", [])
    tokens = scripted_server.post("/tokenize", messages=[message.to_dict(), result], tools=TOOLS)["tokens"]
    prompt = scripted_server.post("/detokenize", tokens=tokens)["prompt"]
    assert "[tool]weather" in prompt and "[call]Paris[call]Rôme[tool]Clear skies" in prompt


def test_with_no_tool_to_call_a_call_is_text(scripted_server):
    for fields in [{}, {"tools": TOOLS, "tool_choice": "none"}]:
        assert chat_and_stream(scripted_server, messages=asking("h"), **fields).message.content == scripted.SCRIPTS["h"]


@pytest.mark.parametrize(
    ("cue", "mark", "flags"),
    [
        ("l", "<|python_tag|>", []),
        ("m", "[TOOL_CALLS]", []),
        ("m", "<tool_call>", ["--tool-call-parser", "mistral", "--enable-auto-tool-choice"]),
    ],
)
def test_formats(tmp_path, cue, mark, flags):
    with Server(scripted.write(tmp_path, mark), "--served-model-name", "tiny", *flags) as server:
        choice = chat_and_stream(server, messages=asking(cue), tools=TOOLS)
        assert calls(choice) == [("weather", PARIS)] and choice.message.content is None
        forced = chat_and_stream(
            server, messages=asking("s"), tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False
        )
        assert calls(forced) == [("clock", "{}")]


def test_a_model_that_knows_no_tools_can_be_made_to_call_them(server):
    names = set()
    for seed in range(12):
        fields = {"messages": asking("a"), "tools": TOOLS, "seed": seed, "parallel_tool_calls": False}
        names |= {name for name, _ in calls(chat_and_stream(server, tool_choice="required", **fields))}
        [(name, arguments)] = calls(chat_and_stream(server, tool_choice=TOOLS[0], **fields))
        assert name == "weather"
        jsonschema.validate(json.loads(arguments), PARAMETERS)
    assert names == {"weather", "clock"}


def test_reasoning_is_split_out(scripted_server):
    message = chat_and_stream(scripted_server, messages=asking("t")).message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Six sevens, so",) * 2 + ("It is 42.",)
    assert (
        chat_and_stream(
            scripted_server, messages=asking("t"), extra_body={"include_reasoning": False}
        ).message.reasoning
        is None
    )
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert chat_and_stream(scripted_server, messages=asking("t"), extra_body=off).message.reasoning is None


def test_a_budget_ends_the_reasoning(scripted_server):
    message = chat_and_stream(scripted_server, messages=asking("t"), extra_body={"thinking_token_budget": 2}).message
    assert message.reasoning and "Six sevens,".startswith(message.reasoning)


def test_a_grammar_waits_only_for_reasoning_that_has_begun(scripted_server):
    fields = {"thinking_token_budget": 3, "guided_choice": ["yes", "no"], "logit_bias": {"30": 100}}
    message = chat_and_stream(scripted_server, messages=asking("s"), extra_body=fields).message
    assert (message.reasoning, message.content in ["yes", "no"]) == (None, True)
    begun = [*asking("a"), {"role": "assistant", "content": "<think>Well, s"}]
    fields |= {"continue_final_message": True, "add_generation_prompt": False, "logit_bias": {}}
    message = chat_and_stream(scripted_server, messages=begun, extra_body=fields).message
    assert message.reasoning.startswith("It is") and message.content in ["yes", "no"]


def test_a_tool_that_is_not_strict_may_have_any_pattern(server):
    code = {"type": "string", "pattern": "^(?!x)a$", "maxLength": 3}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"code": code}}}}
    assert calls(chat_and_stream(server, messages=asking("a"), tools=[tool], tool_choice=tool))


def test_what_the_template_does_not_read_is_reported(server):
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"opener": "a", "opner": "a"}, "max_tokens": 1}
    reply = server.send("/v1/chat/completions", {"messages": asking("a")} | fields)
    assert reply.getheader("x-tokenmill-ignored-fields") == "chat_template_kwargs.opner, reasoning_effort"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools[2].function.name"),
        ({"tools": TOOLS, "guided_regex": "a"}, "guided_regex"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
)
def test_refusals(scripted_server, fields, param):
    assert scripted_server.refused("/v1/chat/completions", {"messages": asking("h")} | fields)["param"] == param


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_limit_the_calls_and_not_the_prompt(scripted_server):
    fields = {"messages": asking("h"), "tools": TOOLS, "parallel_tool_calls": False, "max_tokens": 99}
    for mode in ["auto", "required"]:
        choice = chat_and_stream(scripted_server, tool_choice=allowed(mode, TOOLS[1]), **fields)
        assert calls(choice) == [("clock", "{}")]
    limited = scripted_server.post("/tokenize", tool_choice=allowed("auto", TOOLS[1]), **fields)
    assert limited["tokens"] == scripted_server.post("/tokenize", **fields)["tokens"]
    plain = chat_and_stream(scripted_server, messages=asking("s"), tools=TOOLS, tool_choice=allowed("auto", TOOLS[1]))
    assert plain.message.content == scripted.SCRIPTS["s"]
    unknown = {"messages": asking("h"), "tools": TOOLS[:1], "tool_choice": allowed("auto", TOOLS[1])}
    assert scripted_server.refused("/v1/chat/completions", unknown)["param"] == "tool_choice.tools"


def test_kimi_gets_the_call_ids_that_its_template_prints(tmp_path):
    with Server(scripted.write(tmp_path), "--served-model-name", "tiny", "--tool-call-parser", "kimi_k2") as server:
        first = chat_and_stream(server, messages=asking("h"), tools=TOOLS).message
        second = chat_and_stream(server, messages=[*asking("h"), first, *asking("h")], tools=TOOLS).message
    assert [call.id for call in first.tool_calls + second.tool_calls] == [f"functions.weather:{n}" for n in range(4)]


def test_texts_around_a_call_do_not_run_together(tmp_path):
    script = 'First this.\n<tool_call>{"name": "clock"}</tool_call>\nThen that.'
    with Server(scripted.write(tmp_path / "model", scripts={"h": script}), "--served-model-name", "tiny") as server:
        choice = chat_and_stream(server, messages=asking("h"), tools=TOOLS)
    assert (choice.message.content, calls(choice)) == ("First this.\nThen that.", [("clock", "{}")])
