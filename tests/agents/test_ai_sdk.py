"""Vercel's AI SDK calls tools and continues a conversation, whole and streamed."""

import json

import pytest

from helpers import playbook
from helpers.agents import FOLDER, answered, documented, empty_folder, run_client
from helpers.harness import Server
from helpers.playbook import call

ANSWERS = {"clouds": "<think>Clouds, so</think>It is not.", "Thanks": "You are welcome.", "Hello": "Hello to you."}


def converse(server, provider, folder):
    """The inputs that the tools got."""
    home = empty_folder(folder / "home", {})
    whole, streamed = json.loads(run_client(f"node ai_sdk.js {provider} {server.url}/v1", home, FOLDER))
    assert {status for _, status in answered(server)} == {200}
    assert whole["texts"] == streamed["texts"] == ["It is not.", "You are welcome."]
    return whole["inputs"], streamed["inputs"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    steps = {"sunny": "<think>I need the forecast.</think>Let me look." + call("weather", city="Oslo")} | ANSWERS
    with Server(playbook.write(tmp_path_factory.mktemp("model"), steps), "--served-model-name", "local") as running:
        yield running


@pytest.mark.parametrize("provider", ["responses", "chat", "anthropic", "compatible"])
def test_a_provider_calls_a_function(server, provider, tmp_path):
    whole, streamed = converse(server, provider, tmp_path)
    assert whole == streamed == [{"city": "Oslo"}]


def test_openais_own_tools(tmp_path):
    operation = {"type": "create_file", "path": "notes.txt", "diff": "+tea"}
    steps = {
        "sunny": call("shell", commands=["ls"]),
        "listed": call("apply_patch", **operation),
        "patched": call("sql", input="SELECT sky"),
    }
    with Server(playbook.write(tmp_path / "model", steps | ANSWERS), "--served-model-name", "local") as server:
        for shell, patch, query in converse(server, "builtin", tmp_path):
            assert (shell["action"]["commands"], patch["operation"], query) == (["ls"], operation, "SELECT sky")


def test_the_documented_lines(server, tmp_path):
    script = "node --input-type module < ~/example.js"
    home = empty_folder(tmp_path / "home", {"example.js": documented("js", "generateText", server)})
    assert run_client(script, home, FOLDER) == "Hello to you.\n"
