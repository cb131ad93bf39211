"""Metrics, health, limits, TLS, logs and shutdown."""

import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trustme

from helpers import tiny
from helpers.harness import Server, refusal, run, until

# It runs until its reader goes away.
ENDLESS = {"prompt": "a", "n": 4000, "max_tokens": 500, "ignore_eos": True, "stream": True}


def test_metrics_count_what_happened(model):
    name = 'a "quoted\\" name'
    with Server(model, "--served-model-name", name) as server:
        for _ in range(2):
            server.post("/v1/completions", prompt=tiny.TOKENS, max_tokens=5, ignore_eos=True)
        expected = {"prompt_tokens_total": 140, "generation_tokens_total": 10, "prefix_cache_hits_total": 64}
        expected |= {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 8}
        expected |= {"request_prompt_tokens_sum": 140, "e2e_request_latency_seconds_count": 2, "cache_config_info": 1}
        assert {key: server.metric(key, model_name=name) for key in expected} == expected
        assert server.metric("request_success_total", finished_reason="length") == 2
        with server.send("/v1/completions", ENDLESS):
            until(
                lambda: all(map(server.metric, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]))
            )
        until(
            lambda: not any(map(server.metric, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]))
        )
        assert server.metric("request_success_total", finished_reason="abort") > 0


def test_a_full_queue_answers_429(model):
    with Server(model, "--max-num-queued-reqs", 1) as server:
        with server.send("/v1/completions", ENDLESS):
            reply = server.send("/v1/completions", {"prompt": "a"})
            assert (reply.status, reply.getheader("retry-after")) == (429, "1")
            assert server.send("/health").status == 200
        until(lambda: server.send("/v1/completions", {"prompt": "a"}).status == 200)


@pytest.mark.serial
def test_an_urgent_request_passes_the_queue(model, server):
    with Server(model, "--scheduling-policy", "priority", "--max-num-seqs", 2) as priority_server:
        with priority_server.send("/v1/completions", ENDLESS):
            priority_server.post("/v1/completions", prompt="a", priority=-1)
            assert priority_server.metric("num_requests_waiting") > 3000
    reply = server.send("/v1/completions", {"prompt": "a", "priority": -1})
    assert reply.getheader("x-tokenmill-ignored-fields") == "priority"


@pytest.mark.serial
def test_slow_clients_are_dropped(model):
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
    with Server(model, "--client-timeout", 0.3, "--max-body-size", 1000) as server:

        def reply_to(sent):
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
                connection.sendall(sent)
                return connection.makefile("rb").read()

        assert reply_to(b"") == reply_to(head) == b""
        assert reply_to(head + b"content-length: 9\r\n\r\n{").startswith(b"HTTP/1.1 408 ")
        with server.send("/v1/completions", ENDLESS):
            until(lambda: server.metric("request_success_total", finished_reason="abort") > 0)
        assert "--max-body-size" in server.refused("/v1/completions", {"prompt": "a" * 1000}, 413)["message"]


@pytest.mark.serial
def test_health_fails_while_a_step_is_overdue(model):
    with Server(model, "--stall-timeout", 1e-6) as server:
        assert server.send("/health").status == 200
        with server.send("/v1/completions", ENDLESS):
            until(lambda: b"--stall-timeout" in server.send("/health").read())
        until(lambda: server.send("/health").status == 200)


@pytest.mark.serial
def test_sigterm_drains(model):
    with Server(model) as server:
        # Its reply is larger than any buffer, and its sequences are more than can run at once.
        stream = server.send("/v1/completions", ENDLESS | {"n": 600})
        server.process.terminate()
        until(lambda: server.send("/health").status == 503)
        server.refused("/v1/completions", {"prompt": "a"}, 503)
        events = stream.read()
        assert events.count(b'"finish_reason":"length"') == 600 and events.endswith(b"data: [DONE]\n\n")
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("flags", "sent"), [(["--shutdown-timeout", 0.1], signal.SIGTERM), ([], signal.SIGINT)])
def test_open_requests_cannot_keep_it_alive(model, flags, sent):
    with Server(model, *flags) as server, server.send("/v1/completions", ENDLESS):
        server.process.send_signal(sent)
        assert server.process.wait(10) == 0


def test_the_log_is_json_with_ids_and_no_secrets(model):
    with Server(model, "--log-format", "json", "--api-key", "sesame", "--enable-log-requests") as server:
        headers = {"Authorization": "Bearer sesame", "X-Request-Id": 'mine"1'}
        reply = server.send("/v1/completions?key=sesame", {"prompt": "my diary"}, headers)
        assert reply.getheader("x-request-id") == 'mine"1' and json.load(reply)["id"] == 'cmpl-mine"1'
        assert server.send("/v1/completions", {"prompt": ["my diary", 1.5]}, headers).status == 400
        assert len(server.send("/version").getheader("x-request-id")) == 32
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert [line["status"] for line in lines if line.get("request_id") == 'mine"1'] == [200, 400]
    assert "sesame" not in server.log() and "diary" not in server.log()


def test_only_named_pages_may_call(model, server):
    def allowed(server, origin):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request(
            "OPTIONS", "/v1/completions", headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
        )
        return connection.getresponse().getheader("access-control-allow-origin")

    with Server(model, "--allowed-origins", '["https://a.example"]', "--api-key", "key") as opened:
        assert allowed(opened, "https://a.example") == "https://a.example"
        assert allowed(opened, "https://b.example") is allowed(server, "https://a.example") is None


def test_tls(model, tmp_path):
    def health(server, context):
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        connection.request("GET", "/health")
        return connection.getresponse().status

    authority = trustme.CA()
    context = ssl.create_default_context()
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    flags = ["--ssl-certfile", tmp_path / "cert", "--ssl-keyfile", tmp_path / "key"]
    with Server(model, *flags) as server:
        assert health(server, context) == 200
        bench = ["bench", "serve", "--base-url", f"https://127.0.0.1:{server.port}", "--num-prompts", 1]
        bench += ["--input-len", 2, "--output-len", 1]
        assert "certificate" in refusal(*bench)
        run(*bench, "--insecure")
    with Server(model, *flags, "--ssl-ca-certs", tmp_path / "ca", "--ssl-cert-reqs", 2) as server:
        with pytest.raises(OSError):
            health(server, context)
        authority.issue_cert("client.example").configure_cert(context)
        assert health(server, context) == 200
    assert "--ssl-keyfile" in refusal("serve", model, *flags[:2])


def test_an_idle_server_never_wakes(server):
    def switches():
        tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
        return [line for task in tasks for line in (task / "status").read_text().splitlines() if "ctxt" in line]

    def rests():
        before = switches()
        time.sleep(2)
        return switches() == before

    until(rests)


def test_schemathesis_finds_no_server_error(tmp_path, model):
    with Server(model, "--served-model-name", "tiny", "--max-model-len", 96, "--disable-access-log") as server:
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
        args = ["run", f"{server.url}/openapi.json", "--checks", checks, "--seed", "1", "--max-examples", "30"]
        result = subprocess.run(
            [Path(sys.executable).with_name("schemathesis"), *args], cwd=tmp_path, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout + result.stderr
