"""What a server behind a proxy needs: a root path, a Unix domain socket, and usage that clients cannot turn off."""

import http.client
import json
import os
import socket
import stat
import subprocess
from contextlib import contextmanager

import pytest

from helpers.harness import BINARY, Server, refusal, run

KEY = {"Authorization": "Bearer made-up"}


def test_routes_and_keys_with_and_without_the_root_path(model):
    with Server(model, "--root-path", "team/llm/", "--api-key", "made-up") as server:
        for root in ["", "/team/llm"]:
            for path in ["/health", "/metrics", "/", "/page.js"]:
                assert server.send(root + path).status == 200
            assert server.send(f"{root}/v1/models").status == server.send(f"{root}/tokenize", {}).status == 401
            assert server.send(f"{root}/v1/completions?a=b", {"prompt": "a", "max_tokens": 1}, KEY).status == 200
            assert json.load(server.send(f"{root}/v1/messages", {}, KEY))["type"] == "error"
            assert server.send(f"{root}/v1/completions", headers=KEY).status == 405
            assert server.send(f"{root}/health", headers={"Origin": "https://other.example"}).status == 403
            assert json.load(server.send(f"{root}/openapi.json"))["servers"] == [{"url": "/team/llm"}]
        for path in ["/team/llmhealth", "/team/health", "/team/llm/team/llm/health"]:
            assert (server.send(path).status, server.send(path, headers=KEY).status) == (401, 404)
        assert server.send("/team/llm").getheader("Location") == "/team/llm/"
    assert server.log().count('path="/tokenize"') == 2


def test_a_root_path_hides_no_route(model):
    with Server(model, "--root-path", "/v1") as server:
        assert server.send("/v1/models").status == server.send("/v1/v1/models").status == 200


@pytest.mark.parametrize("path", ["https://example.org/llm", "/a?b", "/a/../b", "/a b"])
def test_a_root_path_is_only_a_path(model, path):
    assert "such as /llm" in run("plan", model, "--root-path", path, status=2).stderr


@contextmanager
def serving_on(model, path):
    with subprocess.Popen([BINARY, "serve", model, "--uds", path], stderr=subprocess.PIPE, umask=0o007) as process:
        try:
            assert any(b"serving at" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def completion_status(path):
    connection = http.client.HTTPConnection("any.example")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(path)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1}))
    return connection.getresponse().status


def test_a_unix_socket_is_replaced_only_when_stale_and_removed_at_exit(model, tmp_path, monkeypatch):
    # The whole path could be too long for a socket.
    monkeypatch.chdir(tmp_path)
    with serving_on(model, "socket"):
        assert stat.S_IMODE(os.stat("socket").st_mode) == 0o770
        assert "already in use" in refusal("serve", model, "--uds", "socket")
        assert completion_status("socket") == 200
    assert os.path.exists("socket")
    with serving_on(model, "socket") as process:
        assert completion_status("socket") == 200
        process.terminate()
        assert process.wait(20) == 0
    refusal("serve", "./no-model", "--uds", "other")
    assert os.listdir() == []


def test_a_file_that_is_no_socket_is_never_removed(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving_on(model, "file") as process:
        os.remove("file")
        (tmp_path / "file").write_text("kept")
        process.terminate()
        assert process.wait(20) == 0
    os.symlink("nowhere", "link")
    for path in ["file", "link", "."]:
        assert "not a socket" in refusal("serve", model, "--uds", path)
    for path in ["no/folder", "x" * 200]:
        assert "cannot listen" in refusal("serve", model, "--uds", path)
    assert (tmp_path / "file").read_text() == "kept" and os.path.islink("link")


def test_a_container_is_told_that_loopback_is_out_of_reach():
    def log(*flags):
        return refusal("serve", "./no-model", *flags, env={"container": "podman"})

    assert "--host 0.0.0.0" in log()
    assert "loopback" not in log("--host", "0.0.0.0")


def test_the_servers_defaults_for_usage_and_token_ids(model):
    body = {"max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": False}}
    prompts = {"completions": {"prompt": "a"}, "chat/completions": {"messages": [{"role": "user", "content": "a"}]}}
    with Server(model, "--enable-force-include-usage", "--return-tokens-as-token-ids") as server:
        for route, prompt in prompts.items():
            lines = server.send(f"/v1/{route}", body | prompt)
            chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            assert all(chunk["usage"] for chunk in chunks)
            assert chunks[-1]["choices"] == [] and chunks[-1]["usage"]["completion_tokens"] == 3

        def token(**fields):
            reply = server.post("/v1/completions", prompt="a", max_tokens=1, logprobs=0, ignore_eos=True, **fields)
            return reply["choices"][0]["logprobs"]["tokens"][0]

        assert token().startswith("token_id:")
        assert not token(return_tokens_as_token_ids=False).startswith("token_id:")
