"""What a chat template is given, seen through templates that print it."""

import json

import pytest

from helpers.harness import Server

HELLO = [{"role": "user", "content": "Hello"}]
# It takes a system message only at the start, and fails on a tool without a description.
PRINTER = """
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('only a first system message') }}{% endif %}
{%- endfor %}
{%- for tool in tools if strict %}{{ '' * ('a' + tool.function.description) | length }}{% endfor %}
{{- {'messages': messages, 'tools': tools, 'enable_thinking': enable_thinking} | tojson }}"""


@pytest.fixture(scope="module")
def printer(model):
    with Server(model, "--chat-template", PRINTER) as running:
        yield running


def prompt(server, **body):
    return server.post("/detokenize", tokens=server.post("/tokenize", **body)["tokens"])["prompt"]


def given(server, **body):
    return json.loads(prompt(server, **body))


@pytest.mark.parametrize("arguments", ["", None, "null", "[1]", '{"cut'])
def test_arguments_that_are_no_object_become_an_empty_one(printer, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = given(printer, messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}])["messages"]
    assert messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [call | {"function": {"name": "f", "arguments": {}}}],
    }


def test_a_tool_has_the_keys_that_vllm_gives_it(printer):
    body = {"messages": HELLO, "tools": [{"function": {"extra": 1, "name": "f"}}], "tool_choice": "none"}
    assert '[{"type": "function", "function": {"name": "f", "description": null, "parameters": null}}]' in prompt(
        printer, **body
    )
    assert given(printer, **body, chat_template_kwargs={"strict": True})["tools"][0]["function"]["description"] == ""


def test_reasoning_effort_sets_enable_thinking(printer):
    def thinks(effort, **kwargs):
        return given(printer, messages=HELLO, reasoning_effort=effort, chat_template_kwargs=kwargs)["enable_thinking"]

    assert [thinks("none"), thinks("low"), thinks("low", enable_thinking=False)] == [False, True, False]


def test_a_later_system_message_reaches_the_template_in_each_api(printer):
    later = [*HELLO, {"role": "system", "content": "Be kind."}]
    assert given(printer, messages=later)["messages"] == [{"role": "user", "content": "Hello\n\nBe kind."}]
    count = printer.post("/tokenize", messages=later)["count"]
    assert printer.post("/v1/messages/count_tokens", messages=later)["input_tokens"] == count
    # Chat completions would move this one to the front.
    later[1]["role"] = "developer"
    assert printer.post("/v1/responses", input=later, max_output_tokens=1)["usage"]["input_tokens"] == count


def test_the_content_format_can_be_set(model):
    with Server(model, "--chat-template", PRINTER, "--chat-template-content-format", "openai") as server:
        messages = given(server, messages=[*HELLO, {"role": "assistant"}, {"role": "tool", "content": "a"}])["messages"]
    assert [message["content"] for message in messages] == [[{"type": "text", "text": "Hello"}], [], "a"]


def test_what_a_template_drops_is_reported(model):
    template = (
        "{% for m in messages if m.role == 'user' %}[{{ m.content if m.content is string }}]"
        "{% for part in m.content if false %}{% endfor %}{% endfor %}"
    )
    with Server(model, "--chat-template", template) as server:
        reply = server.send("/tokenize", {"messages": [{"role": "system", "content": "Be kind."}, *HELLO]})
        assert reply.headers["x-tokenmill-ignored-fields"] == "messages[0]"


def test_a_users_words_are_kept_where_the_detected_content_format_drops_them(model):
    # The loop makes vLLM send every message as parts, and this prints only strings.
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}{% for part in m.content %}{{ part.text }}{% endfor %}"
        "{% elif m.content is string %}[{{ m.content }}]{% endif %}{% endfor %}"
    )
    with Server(model, "--chat-template", template) as server:
        tokens = server.post("/tokenize", messages=[{"role": "user", "content": "Why?"}])["tokens"]
        assert server.post("/detokenize", tokens=tokens)["prompt"] == "[Why?]"
