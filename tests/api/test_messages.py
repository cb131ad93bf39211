"""What Claude Code sends to the Messages API. A request is compared with a plainer one that has the same prompt."""

import json

import anthropic
import pytest

from helpers import playbook, scripted
from helpers.harness import Server

FIND = {"name": "find", "input_schema": {"type": "object"}}
MAIL = {"name": "mail", "description": "Sends a letter", "input_schema": {"type": "object"}}
DEFERRED = MAIL | {"defer_loading": True}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def said(role, *blocks):
    return {"role": role, "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]}


def with_result(*blocks):
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": said("", *blocks)["content"]}
    return [HELLO, said("assistant", use), said("user", result)]


def change(kind, **tool):
    return said("system", {"type": f"tool_{kind}", "tool": tool})


HELLO = said("user", "Hello")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = playbook.write(tmp_path_factory.mktemp("playbook"), {})
    with Server(model, "--served-model-name", "tiny", "--max-model-len", 2048) as running:
        yield running


def count(server, messages=(HELLO,), **body):
    return server.post("/v1/messages/count_tokens?beta=true", messages=messages, **body)["input_tokens"]


def ignored(server, messages=(HELLO,), **body):
    reply = server.send("/v1/messages?beta=true", {"messages": messages, "max_tokens": 1} | body)
    assert reply.status == 200, reply.read()
    return reply.getheader("x-tokenmill-ignored-fields")


def test_the_billing_line_is_not_in_the_prompt(server):
    line = "x-anthropic-billing-header: cch=1;"
    plain = count(server, system="Be brief.")
    assert count(server, system=said("", line, "Be brief.")["content"]) == plain
    assert count(server, system=f"{line}\nBe brief.") == plain
    assert count(server, [HELLO, said("system", line)], system=line) == count(server)
    assert count(server, [said("user", line)]) > count(server)


def test_a_deferred_tool_is_shown_once_a_message_refers_to_it(server):
    assert count(server, tools=[FIND, DEFERRED]) == count(server, tools=[FIND])
    both = count(server, tools=[FIND, MAIL])
    found = with_result({"type": "tool_reference", "tool_name": "mail"})
    assert count(server, found, tools=[FIND, DEFERRED]) == count(server, found, tools=[FIND, MAIL])
    assert count(server, [HELLO, change("addition", name="mail")], tools=[FIND, DEFERRED]) == both
    assert count(server, [HELLO, change("addition", definition=MAIL)], tools=[FIND]) == both
    assert count(server, [HELLO, change("removal", name="mail")], tools=[FIND, MAIL]) == count(server, tools=[FIND])
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count(server, tools=[search, FIND, DEFERRED]) == both


def test_documents_and_search_results_are_text(server):
    text = {"type": "document", "title": "Tea", "source": {"type": "text", "data": "A drink"}}
    blocks = {"type": "document", "source": {"type": "content", "content": said("", "Hot")["content"]}}
    result = {"type": "search_result", "title": "Milk", "source": "notes", "content": said("", "White")["content"]}
    plain = said("user", "Document: Tea", "A drink", "Hot", "Search result: Milk", "Source: notes", "White")
    assert count(server, [said("user", text, blocks, result)]) == count(server, [plain])


def test_what_the_model_cannot_read_is_refused_unless_a_tool_returned_it(server):
    for block in [PDF, IMAGE]:
        assert server.send("/v1/messages", {"messages": [said("user", block)], "max_tokens": 1}).status == 400
        assert ignored(server, with_result(block)) == "messages[2].content[0].content[0].source"
        assert count(server, with_result(block)) > count(server, with_result())


def test_a_system_message_can_be_cleared(server):
    note = said("system", "Be brief.")
    passing = note | {"clear_at": "next_user_message"}
    later = [said("assistant", "Hi"), HELLO]
    assert count(server, [HELLO, passing]) == count(server, [HELLO, note]) > count(server)
    assert count(server, [HELLO, passing, *later]) == count(server, [HELLO, *later])


def test_what_has_no_effect_is_reported(server):
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}, {"type": "clear_tool_uses_20250919"}]
    assert ignored(server, context_management={"edits": edits}) == "context_management.edits[1]"
    assert ignored(server, tools=[FIND, {"type": "web_search_20250305", "name": "web_search"}]) == "tools[1]"
    failed = {"type": "web_search_tool_result", "tool_use_id": "1", "content": {"error_code": "unavailable"}}
    assert ignored(server, [HELLO, said("assistant", failed, "Sorry"), HELLO]) == "messages[1].content[0]"


def test_a_long_prompt_gets_the_words_that_make_claude_code_compact(server):
    for length in [3000, 30_000]:
        reply = server.send("/v1/messages", {"messages": [said("user", "a" * length)], "max_tokens": 1})
        assert json.load(reply)["error"]["message"].startswith("prompt is too long")


def test_anthropics_client_gets_its_form_of_models_and_a_request_id(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    [model] = client.models.list()
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert client.models.retrieve("tiny") == model and model.max_input_tokens == 2048
    with pytest.raises(anthropic.NotFoundError) as missing:
        client.models.retrieve("other")
    assert missing.value.body["error"]["type"] == "not_found_error" and missing.value.request_id
    assert client.messages.create(model="tiny", max_tokens=1, messages=[HELLO])._request_id
    assert "type" not in json.load(server.send("/v1/models"))["data"][0]


def test_thinking_sets_a_switch_of_the_same_name(tmp_path):
    template = "{{ messages[0].content }}{{ ' Think hard.' if thinking }}"
    with Server(scripted.write(tmp_path / "model", template=template)) as server:
        on, off = (count(server, thinking={"type": kind}) for kind in ["adaptive", "disabled"])
        assert on > off == count(server)


def test_streamed_reasoning_ends_with_its_signature(tmp_path):
    with Server(scripted.write(tmp_path / "model", "<think>")) as server:
        reply = server.send("/v1/messages", {"messages": scripted.asking("t"), "max_tokens": 50, "stream": True})
        events = [json.loads(line[6:]) for line in reply.read().splitlines() if line.startswith(b"data: ")]
    kinds = [event.get("delta", event).get("type") for event in events]
    assert kinds.count("signature_delta") == 1
    assert kinds[kinds.index("content_block_stop") - 1] == "signature_delta"
