"""Who gets in, what the log may hold, and how the server ends."""

import fcntl
import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from helpers.harness import BINARY, Server, refusal, run, until

SECRET = "made-up"


def status(server, path="/v1/models", body=None, **headers):
    return server.send(path, body, {name.replace("_", "-"): value for name, value in headers.items()}).status


def test_a_blank_key_stops_the_start(model, tmp_path):
    for key in ["", " ", "\n", "[]", '[""]', f"{SECRET} ", f"{SECRET}\n{SECRET}"]:
        for args, env in [(["--api-key", "good", key], {}), ([], {"VLLM_API_KEY": key})]:
            message = run("serve", model, "--port", 0, *args, env=env, status=2).stderr
            assert "VLLM_API_KEY" in message and SECRET not in message
    for value in ["", f"#{SECRET}", '""', "[]", "[a, '']", "\n- a\n-"]:
        (tmp_path / "a.yaml").write_text(f"api_key: {value}\n")
        assert "api-key in" in refusal("serve", model, "--port", 0, "--config", tmp_path / "a.yaml")


@pytest.mark.parametrize("keys", [["0123"], ["1e5", "true", "null", "~", "0x1F", "1.50", ".inf", "9" * 30]])
def test_a_key_from_yaml_is_as_typed(model, tmp_path, keys):
    (tmp_path / "a.yaml").write_text("api-key: " + (keys[0] if len(keys) == 1 else f"[{', '.join(keys)}]"))
    with Server(model, "--config", tmp_path / "a.yaml") as server:
        assert {status(server, Authorization=f"Bearer {key}") for key in keys} == {200}
        assert {status(server, x_api_key=key) for key in ["", "123", "100000.0", "31", "1.5"]} == {401}


def test_a_key_from_the_environment_loses_its_newline(model):
    with Server(model, env={"VLLM_API_KEY": "sesame\r\n"}) as server:
        assert status(server) == 401
        assert status(server, x_api_key="sesame", Host="llm.example") == 200
        assert status(server, x_api_key="sesame", Origin="https://other.example") == 403


def test_other_sites_are_refused(server):
    def posted(**headers):
        return status(server, "/tokenize", {"prompt": "a"}, Content_Type="text/plain", **headers)

    for origin in ["https://other.example", "null", "http://127.0.0.1:1", f"{server.url}.example"]:
        assert posted(Origin=origin) == 403
    for host in ["other.example", "localhost.example", "127.0.0.1.example", "a@localhost", "192.0.2.1"]:
        assert posted(Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin") == 403
    for host in [f"127.0.0.1:{server.port}", "LocalHost:1", "[::1]:8000", "0.0.0.0:8000", "app.localhost"]:
        assert posted(Host=host, Origin=f"http://{host}") == 200
    assert posted(Origin="chrome-extension://abc", Sec_Fetch_Site="none") == 403
    # The server's own page, behind a proxy that rewrites Host.
    assert posted(Origin="https://llm.example", Sec_Fetch_Site="same-origin") == 200
    assert status(server, "/metrics", Sec_Fetch_Site="cross-site", Sec_Fetch_Mode="no-cors") == 403
    assert status(server, "/", Sec_Fetch_Site="cross-site", Sec_Fetch_Mode="navigate") == 200


def test_named_sites_are_let_in(model):
    with Server(model, "--allowed-origins", "https://a.example/", "--allowed-hosts", "b.example,c.example:1") as server:
        assert status(server, Origin="https://a.example", Sec_Fetch_Site="cross-site") == 200
        assert status(server, Origin="http://a.example") == 403
        hosts = ["B.example:8", "c.example:1", "c.example:2", "a.example"]
        assert [status(server, Host=host) for host in hosts] == [200, 200, 403, 403]
    assert "whole names" in refusal("serve", model, "--port", 0, "--allowed-hosts", "*.example")


def test_no_error_repeats_a_secret(model, vision_model, hub, tmp_path):
    def check(*args, status=1, **env):
        result = run(*args, status=status, env=hub.env | env)
        assert SECRET not in result.stdout + result.stderr and "error" in result.stderr

    for text in ["api-key:S", "{api-key:S}", "api-key S: 1", "api-key: {S: S}", "hf-token: !S a"]:
        (tmp_path / "a.yaml").write_text(text.replace("S", SECRET))
        check("plan", model, "--json", "--config", tmp_path / "a.yaml")
    for args in [
        ["--api-key S"],
        ["--hf_token:S"],
        ["--api-key", "--S"],
        ["--api-key=a", "S"],
        ["--hf-token", "a", "S"],
    ]:
        check("plan", model, "--json", *(word.replace("S", SECRET) for word in args), status=2)
    check("bench", "serve", "--header", f"Authorization: Bearer {SECRET}", status=2)
    url = hub.env["HF_ENDPOINT"].replace("//", f"//me:{SECRET}@")
    check("plan", f"{url}/org/tiny", "--json")
    check("plan", "org/tiny", "--json", "--hf-token", f"{SECRET} é")
    check("plan", "org/tiny", "--json", HF_ENDPOINT=url.replace("@", "/@"))
    check("plan", "org/tiny", "--json", HTTP_PROXY=url.replace("@", "/@"))
    check("serve", model, "--log-format", "json", "--port", 0, "--allowed-hosts", url)
    hub.before = lambda request: request.reply(400, f"{SECRET} is wrong".encode())
    check("plan", "org/tiny", "--json", HF_ENDPOINT=url)
    check("bench", "serve", "--base-url", hub.url, OPENAI_API_KEY=f"{SECRET}\n")
    check("bench", "serve", "--base-url", url.replace("http", "ftp"))
    check("chat", vision_model, "--image", f"{url}/a.png?signature={SECRET}", "--quick", "hi")


@contextmanager
def logging_to_a_small_pipe(model):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with (
        open(reader, "rb", 0) as log,
        subprocess.Popen([BINARY, "serve", model, "--port", "0"], stderr=writer) as process,
    ):
        os.close(writer)
        try:
            port = next(int(found[1]) for line in log if (found := re.search(rb"serving at .*:(\d+)/", line)))
            yield process, log, http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        finally:
            process.kill()


@pytest.mark.parametrize("reader", ["late", "never", "gone"])
def test_a_log_that_nobody_reads_blocks_no_request(model, reader):
    with logging_to_a_small_pipe(model) as (process, log, connection):
        if reader == "gone":
            log.close()
        for _ in range(200):
            connection.request("GET", "/version")
            assert connection.getresponse().read()
        process.terminate()
        if reader == "late":
            lines = log.read().splitlines()
            assert len(lines) == 201 and lines[-1].startswith(b"finishing")
        assert process.wait(20) == 0


def test_sigterm_waits_for_a_slow_reader_and_for_no_idle_client(model):
    body = {"input": [[10 + n % 100] for n in range(2048)]}
    with Server(model, "--runner", "pooling") as server, socket.create_connection(("127.0.0.1", server.port)) as idle:
        idle.sendall(b"POST /v1/embeddings HT")
        reply = server.send("/v1/embeddings", body)
        server.process.terminate()
        until(lambda: server.send("/health").status == 503)
        time.sleep(2.5)
        assert server.process.poll() is None and server.send("/health").status == 503
        assert len(json.load(reply)["data"]) == 2048
        assert server.process.wait(20) == 0


@pytest.mark.serial
def test_sigterm_answers_the_first_request_of_a_connection_that_it_has_accepted(model):
    with Server(model) as server:
        new, used = (http.client.HTTPConnection("127.0.0.1", server.port, timeout=20) for _ in range(2))
        # Connections are accepted in order, so the reply on the second shows that the first has been.
        new.connect()
        used.request("GET", "/health")
        used.getresponse().read()
        server.process.terminate()
        assert used.sock.recv(1) == b""
        new.request("GET", "/health")
        assert new.getresponse().status == 503
        assert server.process.wait(20) == 0
