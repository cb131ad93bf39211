"""A stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"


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
        hub = self.server
        hub.requests.append(self)
        if hub.before(self) is not None:
            return None
        name = re.sub(r"^/storage/|^.*/resolve/\w+/", "", self.path)
        listings = ["/api/models/org/tiny/revision/main", "/api/models/org/tiny/revision/refs%2Fpr%2F1"]
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if self.path in listings + [f"/api/datasets/{name}/revision/main" for name in hub.datasets]:
            siblings = [{"rfilename": name} for name in [*hub.files, "../escape.safetensors"]]
            return self.reply(200, json.dumps({"sha": hub.commit, "siblings": siblings}).encode())
        if name not in hub.files:
            return self.reply(404)
        body = hub.files[name]
        if re.match(f"/(org/tiny|datasets/.*)/resolve/{hub.commit}/", self.path):
            # As on the Hub, a small file has Git's hash.
            is_small = name.endswith(".json")
            digest = hashlib.sha1(b"blob %d\0" % len(body) + body) if is_small else hashlib.sha256(body)
            etag = f'"{digest.hexdigest()}"'
            return self.reply(302, Location=f"/storage/{name}", X_Linked_Etag=etag, X_Linked_Size=len(body))
        first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last) + 1 if last else None]
        if hub.damaged and not last and name == "model.safetensors":
            part = part[:-1] + bytes([part[-1] ^ 1])
        allowed = max(hub.allowance - hub.sent, 0)
        # Counted first, as a test may reset the count as soon as its client has exited.
        if self.command == "GET":
            hub.sent += min(len(part), allowed)
        return self.reply(206 if self.headers["Range"] else 200, part, allowed)

    do_HEAD = do_GET


@contextmanager
def serving(model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in model.iterdir()}
        server.size = sum(map(len, server.files.values()))
        server.commit = COMMIT
        server.datasets = []
        server.token = None
        server.damaged = False
        server.sent = 0
        server.allowance = 1 << 40
        # `before` sees each request, and may reply in the Hub's place.
        server.requests = []
        server.before = lambda request: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path)}
        server.env |= dict.fromkeys(["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"], "")
        server.env |= dict.fromkeys([name for name in os.environ if name.lower().endswith("_proxy")], "")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
