"""Downloads, from a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import refusal, run

COMMIT = "c0ffee" * 6 + "c0de"
COMPLETE = ["complete", "org/tiny", "Once", "--temperature", 0, "--max-tokens", 8]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", sent=None, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
        return len(body[:sent]) if self.command == "GET" else 0

    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[1]
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if self.path in ("/api/models/org/tiny/revision/main", "/api/models/org/tiny/revision/refs%2Fpr%2F1"):
            siblings = [{"rfilename": name} for name in [*hub.files, "../escape.safetensors"]]
            return self.reply(200, json.dumps({"sha": hub.commit, "siblings": siblings}).encode())
        if name not in hub.files:
            return self.reply(404)
        body = hub.files[name]
        if self.path.startswith(f"/org/tiny/resolve/{hub.commit}/"):
            etag = f'"{hashlib.sha256(body).hexdigest()}"'
            return self.reply(302, Location=f"/storage/{name}", X_Linked_Etag=etag, X_Linked_Size=len(body))
        first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last) + 1 if last else None]
        if hub.damaged and not last and name == "model.safetensors":
            part = part[:-1] + bytes([part[-1] ^ 1])
        hub.sent += self.reply(206 if self.headers["Range"] else 200, part, max(hub.allowance - hub.sent, 0))

    do_HEAD = do_GET


@pytest.fixture
def hub(model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in model.iterdir()}
        server.size = sum(map(len, server.files.values()))
        server.commit = COMMIT
        server.token, server.damaged, server.sent, server.allowance = None, False, 0, 1 << 40
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        server.env |= dict.fromkeys(["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"], "")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_fills_the_standard_cache_and_is_not_repeated(hub, model, tmp_path):
    expected = run(*COMPLETE[:1], model, *COMPLETE[2:]).stdout
    assert "HF_HUB_OFFLINE" in refusal(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert run(*COMPLETE, env=hub.env).stdout == expected
    repo = tmp_path / "hub/models--org--tiny"
    assert (repo / "refs/main").read_text() == COMMIT
    assert (repo / "snapshots" / COMMIT / "model.safetensors").resolve().parent == repo.resolve() / "blobs"
    hub.allowance = 0
    assert run(*COMPLETE, env=hub.env).stdout == expected
    assert run(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected
    hub.token = "changed"
    assert "using the cached copy" in run(*COMPLETE, env=hub.env).stderr


def test_an_interrupted_download_resumes(hub):
    hub.allowance = hub.size * 3 // 4
    assert "cannot get org/tiny" in refusal(*COMPLETE, env=hub.env)
    hub.allowance = hub.size * 11 // 10
    run(*COMPLETE, env=hub.env)


def test_a_failed_update_leaves_the_old_copy_in_use(hub):
    expected = run(*COMPLETE, env=hub.env).stdout
    hub.commit, hub.damaged, hub.files["model.safetensors"] = "1" * 40, True, hub.files["model.safetensors"] + b" "
    refusal(*COMPLETE, env=hub.env)
    assert run(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_a_damaged_download_is_discarded(hub):
    hub.damaged = True
    assert "arrived damaged" in refusal(*COMPLETE, env=hub.env)
    hub.damaged = False
    run(*COMPLETE, env=hub.env)


def test_a_plan_and_a_refusal_read_only_headers(hub):
    assert "It fits" in run("plan", "org/tiny", env=hub.env).stdout
    assert "does not fit" in refusal(*COMPLETE, "--memory-limit", "1MiB", env=hub.env)
    assert hub.sent < hub.size / 20


def test_tokens_and_revisions(hub):
    hub.token = "secret"
    assert "HF_TOKEN" in refusal(*COMPLETE, env=hub.env)
    env = hub.env | {"HF_TOKEN": "secret"}
    assert "at revision v9" in refusal(*COMPLETE, "--revision", "v9", env=env)
    assert "secret" not in run(*COMPLETE, "--revision", "refs/pr/1", env=env).stderr
