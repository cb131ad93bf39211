"""Reasoning and calls as gpt-oss, Gemma 4 and Qwen3.5 write them, from a model that a grammar keeps to them."""

import json

import jsonschema
import pytest

from helpers import tiny
from helpers.chat import calls, chat_and_stream
from helpers.harness import Server
from helpers.scripted import PARAMETERS, TOOLS

MARKERS = {
    "harmony": ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    "gemma": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"],
    "qwen": ["<think>", "</think>", "<tool_call>", "</tool_call>", "<parameter="],
}
OPENINGS = {"harmony": "<|start|>assistant", "gemma": "<|channel>thought", "qwen": "<think>"}
REQUEST = {
    "messages": [{"role": "user", "content": "Go"}],
    "max_tokens": 300,
    "extra_body": {"thinking_token_budget": 9},
}


@pytest.fixture(scope="module", params=MARKERS)
def format_server(request, tmp_path_factory):
    markers = MARKERS[request.param]
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(markers[:4])
    folder = tiny.write(
        tmp_path_factory.mktemp("model"), tiny.CONFIG | {"vocab_size": 263}, generation={"eos_token_id": tiny.EOS}
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        f"{{# {markers} #}}{{{{ messages[0].content }}}}{OPENINGS[request.param]}"
    )
    with Server(folder, "--served-model-name", "tiny") as running:
        yield running


def test_a_constraint_holds_after_the_reasoning(format_server):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    message = chat_and_stream(format_server, response_format=response_format, **REQUEST).message
    jsonschema.validate(json.loads(message.content), PARAMETERS)
    assert message.reasoning and "<|" not in message.reasoning


def test_a_named_tool_is_called(format_server):
    choice = chat_and_stream(
        format_server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}, **REQUEST
    )
    ((name, arguments),) = calls(choice)
    jsonschema.validate(json.loads(arguments), PARAMETERS)
    assert (name, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)


def test_reasoning_tokens_are_those_that_the_budget_counts(format_server):
    letter = {str(tiny.tokenizer().token_to_id("a")): 100}
    fields = REQUEST | {"max_tokens": 60, "logit_bias": letter, "response_format": {"type": "json_object"}}
    usage = format_server.openai().chat.completions.create(model="tiny", **fields).usage
    assert usage.completion_tokens_details.reasoning_tokens == 9
