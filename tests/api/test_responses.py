"""The Responses API's tool types, history items and store."""

import json
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from helpers import playbook
from helpers.harness import Server, refusal, until
from helpers.playbook import call

OPERATION = {"type": "update_file", "path": "a.txt", "diff": "-a\n+b"}
PATCH = 'say "é"\n'
# For each cue, the model's call and the item that it must become.
CALLS = {
    "find": (
        call("notes__find", word="tea"),
        {"type": "function_call", "name": "find", "namespace": "notes", "arguments": '{"word": "tea"}'},
    ),
    "patch": (call("patch", input=PATCH), {"type": "custom_tool_call", "name": "patch", "input": PATCH}),
    "slip": (
        call("notes__add", text="milk"),
        {"type": "custom_tool_call", "name": "add", "namespace": "notes", "input": "milk"},
    ),
    "exec": (
        call("local_shell", command=["ls"]),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
    ),
    "shell": (
        call("shell", commands=["ls"], timeout_ms=5),
        {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": 5, "max_output_length": None}},
    ),
    "edit": (call("apply_patch", **OPERATION), {"type": "apply_patch_call", "operation": OPERATION}),
    "search": (
        call("tool_search", query="mail"),
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "mail"}},
    ),
    "misfit": (call("shell", line="ls"), {"type": "function_call", "name": "shell", "arguments": '{"line": "ls"}'}),
}
FIND = {
    "type": "function",
    "name": "find",
    "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
}
MAIL = {"type": "function", "name": "mail", "description": "Sends a letter", "defer_loading": True}
TOOLS = [
    {"type": "namespace", "name": "notes", "description": "Notes", "tools": [FIND, {"type": "custom", "name": "add"}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "say .*"}},
    {"type": "local_shell"},
    {"type": "shell"},
    {"type": "apply_patch"},
    {"type": "tool_search", "execution": "client"},
]
SHELL_OUTPUT = [{"stdout": "fine", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
RESULTS = {
    "shell_call": {"type": "shell_call_output", "output": SHELL_OUTPUT},
    "tool_search_call": {"type": "tool_search_output", "tools": [{"type": "function", "name": "fine"}]},
}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    steps = {cue: reply for cue, (reply, _) in CALLS.items()}
    steps |= {"fine": "Good to hear.", "think": "<think>Six sevens</think>It is 42."}
    return playbook.write(tmp_path_factory.mktemp("playbook"), steps)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--served-model-name", "tiny") as running:
        yield running


def streamed(server, **body):
    lines = server.send("/v1/responses", body | {"stream": True}).read().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def input_tokens(server, **body):
    return server.post("/v1/responses", max_output_tokens=1, **body)["usage"]["input_tokens"]


@pytest.mark.parametrize("cue", CALLS)
def test_a_call_has_the_item_of_its_tool_and_can_be_answered(server, cue):
    expected = CALLS[cue][1] | {"status": "completed"}
    whole = server.post("/v1/responses", input=cue, tools=TOOLS)
    events = streamed(server, input=cue, tools=TOOLS)
    added, *within, done = events[2:-1]
    for item in [*whole["output"], done["item"], *events[-1]["response"]["output"]]:
        assert {key: item[key] for key in item if key not in ("id", "call_id")} == expected
    assert (added["item"]["type"], added["item"]["id"]) == (expected["type"], done["item"]["id"])
    if "input" in expected:
        assert [event["type"].removeprefix("response.custom_tool_call_input.") for event in within] == ["delta", "done"]
        assert within[0]["delta"] == within[1]["input"] == expected["input"]
    openai.types.responses.Response.model_validate(whole)

    [item] = whole["output"]
    result = RESULTS.get(item["type"], {"type": f"{item['type']}_output", "output": "fine"})
    history = [user(cue), item, result | {"call_id": item["call_id"]}]
    assert (
        server.post("/v1/responses", input=history, tools=TOOLS)["output"][0]["content"][0]["text"] == "Good to hear."
    )


@pytest.mark.parametrize("cue", ["find", "patch", "exec", "shell", "edit", "search"])
def test_the_model_reads_its_call_as_it_wrote_it(server, cue):
    reply, item = CALLS[cue]
    written = json.loads(reply.splitlines()[1])
    function = {"type": "function_call", "name": written["name"], "arguments": json.dumps(written["arguments"])}
    counts = [input_tokens(server, input=[user(cue), past | {"call_id": "1"}, user("a")]) for past in [item, function]]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "choice", [{"type": "function", "namespace": "notes", "name": "find"}, {"type": "apply_patch"}]
)
def test_tool_choice_names_any_tool(server, choice):
    events = streamed(server, input="fine", tools=TOOLS, tool_choice=choice, max_output_tokens=70, seed=1)
    [item] = events[-1]["response"]["output"]
    assert item.get("name", "apply_patch") == choice.get("name", "apply_patch") and "call_id" in item


def test_what_has_no_effect_is_reported(server):
    hosted = [
        {"type": "web_search"},
        {"type": "tool_search"},
        {"type": "shell", "environment": {"type": "container_auto"}},
    ]
    history = [{"type": "web_search_call", "id": "ws_1"}, user("a")]
    reply = server.send("/v1/responses", {"input": history, "tools": [*hosted, TOOLS[1]], "max_output_tokens": 1})
    assert reply.getheader("x-tokenmill-ignored-fields") == "tools[0], tools[1], tools[2], tools[3].format, input[0]"
    assert json.load(reply)["usage"]["input_tokens"] == input_tokens(server, input="a", tools=[TOOLS[1]])


def test_a_deferred_tool_is_shown_once_it_is_loaded(server):
    search = TOOLS[-1]
    hidden = input_tokens(server, input="a", tools=[search, MAIL])
    shown = input_tokens(server, input="a", tools=[search, MAIL | {"defer_loading": False}])
    assert input_tokens(server, input="a", tools=[search]) == hidden < shown
    loading = {"type": "additional_tools", "role": "developer", "tools": [MAIL]}
    assert input_tokens(server, input=[loading, loading, user("a")], tools=[search, MAIL]) == shown
    assert input_tokens(server, input="a", tools=[MAIL]) > input_tokens(server, input="a")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"tools": [{"type": "computer"}]}, "tools[0].type"),
        ({"tools": [{"type": "shell"}, {"type": "function", "name": "shell"}]}, "tools[1].name"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{"name": "a b"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [{"type": "namespace", "name": "n" * 129, "tools": []}]}, "tools[0].name"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [{"type": "shell_call", "call_id": "1"}]}, "input[0].action"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": None}, "input"),
    ],
)
def test_a_bad_tool_or_item_is_named(server, body, field):
    assert server.refused("/v1/responses", {"input": "a"} | body)["param"] == field


def test_stored_items_give_the_same_prompt_as_sent_ones(server):
    first = streamed(server, input="think", instructions="Only this once")[-1]["response"]
    sent = [user("think"), *first["output"], user("fine")]
    reasoning, message = ({"id": item["id"]} for item in first["output"])
    referred = [user("think"), reasoning | {"type": "item_reference"}, message, user("fine")]
    second = server.post("/v1/responses", input="fine", previous_response_id=first["id"])
    assert second["previous_response_id"] == first["id"]
    assert second["usage"]["input_tokens"] == input_tokens(server, input=sent) == input_tokens(server, input=referred)
    # A conversation outlives its earlier responses.
    server.openai().responses.delete(first["id"])
    third = input_tokens(server, input="a", previous_response_id=second["id"])
    assert third == input_tokens(server, input=[*sent, *second["output"], user("a")])
    assert server.refused("/v1/responses", {"input": referred}, 404)["param"] == "input[1].id"


def test_a_response_is_read_listed_and_deleted(server):
    responses = server.openai().responses
    made = responses.create(model="tiny", input=[user(str(number)) for number in range(5)])
    assert responses.retrieve(made.id) == made
    for order, texts in [("asc", "01234"), ("desc", "43210")]:
        items = responses.input_items.list(made.id, order=order, limit=2)
        assert len(items.data) == 2 and "".join(item.content[0].text for item in items) == texts
    for query in ["limit=0", "order=up", "after=nothing"]:
        server.refused(f"/v1/responses/{made.id}/input_items?{query}", None)
    responses.delete(made.id)
    server.refused(f"/v1/responses/{made.id}", None, 404)


def test_store_false_keeps_nothing(server):
    reply = server.post("/v1/responses", input="fine", store=False)
    assert reply["store"] is False
    server.refused("/v1/responses", {"input": "a", "previous_response_id": reply["id"]}, 404)
    server.refused("/v1/responses", {"input": [{"id": reply["output"][0]["id"]}]}, 404)


def test_a_key_sees_only_its_own_and_chooses_no_id(model):
    own, other = ({"Authorization": f"Bearer {key}", "x-request-id": "chosen"} for key in ["one", "two"])
    with Server(model, "--api-key", "one", "two") as server:
        reply = json.load(server.send("/v1/responses", {"input": "fine", "request_id": "chosen"}, own))
        ids = [reply["id"], reply["output"][0]["id"]]
        assert "chosen" not in str(ids) and ids[0][5:] not in ids[1]
        path = f"/v1/responses/{reply['id']}"
        with pytest.raises(openai.NotFoundError):
            server.openai().with_options(api_key="two").responses.delete(reply["id"])
        for route, body in [
            (path, None),
            (f"{path}/input_items", None),
            ("/v1/responses", {"input": "a", "previous_response_id": ids[0]}),
            ("/v1/responses", {"input": [{"id": ids[1]}]}),
        ]:
            assert [server.send(route, body, headers).status for headers in [other, own]] == [404, 200]


def test_the_store_can_be_turned_off(model):
    name = "VLLM_ENABLE_RESPONSES_API_STORE"
    with Server(model, env={name: "0"}) as server:
        reply = server.send("/v1/responses", {"input": "a", "store": True})
        assert reply.getheader("x-tokenmill-ignored-fields") == "store"
        assert name in server.refused(f"/v1/responses/{json.load(reply)['id']}", None, 404)["message"]
    assert name in refusal("serve", model, env={name: "maybe"})


def test_the_items_of_a_stopped_stream_are_kept(server):
    body = {"input": "fine", "stream": True, "ignore_eos": True}
    with server.send("/v1/responses", body) as reply:
        added = next(json.loads(line[6:]) for line in reply if b'{"type":"response.output_item.added"' in line)
    following = {"input": [user("fine"), {"id": added["item"]["id"]}, user("a")], "max_output_tokens": 1}
    until(lambda: server.send("/v1/responses", following).status == 200)


def test_a_waiting_stream_shows_that_it_is_alive(model):
    endless = {"prompt": "a", "max_tokens": 100_000, "n": 100, "ignore_eos": True}
    body = {"stream": True, "max_tokens": 1, "priority": 1}
    flags = ["--max-num-seqs", 1, "--client-timeout", 2, "--scheduling-policy", "priority"]
    with Server(model, *flags) as server, closing(HTTPConnection("127.0.0.1", server.port)) as blocker:
        blocker.request("POST", "/v1/completions", json.dumps(endless))
        until(lambda: server.metric("num_requests_running"))
        with (
            server.send("/v1/responses", body | {"input": "a"}) as response,
            server.send("/v1/messages", body | {"messages": [user("a")]}) as message,
        ):
            assert [response.readline(), message.readline()] == [b"event: response.created\n", b"event: ping\n"]


def test_text_between_calls_does_not_part_them_from_their_results(server):
    calls = [{"type": "function_call", "name": "find", "arguments": "{}", "call_id": id} for id in "12"]
    results = [{"type": "function_call_output", "output": "fine", "call_id": id} for id in "12"]
    first, second, both = ({"role": "assistant", "content": text} for text in ["One", "Two", "One\nTwo"])
    interleaved = input_tokens(server, input=[user("a"), first, calls[0], second, calls[1], *results])
    assert interleaved == input_tokens(server, input=[user("a"), both, *calls, *results])
