"""Requests that are within every limit of size, and would still take much time, memory or stack."""

import contextlib
import http.client
import json
import random
from pathlib import Path

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def words(size, seed=0):
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices("abcdefghijklmnop", k=rng.randrange(2, 9))) for _ in range(5000)]
    return " ".join(rng.choices(vocabulary, k=size // 5))[:size]


def constrained(**grammar):
    return {"prompt": "a", "max_tokens": 40, "structured_outputs": grammar}


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def chat_body(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts], "max_tokens": 1}


WIDE = {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(15_000)}}
NESTED_CALL = {"role": "assistant", "tool_calls": [{"function": {"arguments": json.dumps({"a": [[]] * 500_000})}}]}
REQUESTS = {
    "chain of references": (COMPLETIONS, constrained(json=chain(25_000))),
    "wide schema": (COMPLETIONS, constrained(json=WIDE)),
    "nested groups": (COMPLETIONS, constrained(grammar="root ::= " + "(" * 200_000 + '"a"' + ")" * 200_000)),
    "costly masks": (COMPLETIONS, constrained(regex="b" * 30 + "a?" * 20_000)),
    "long prompt": (COMPLETIONS, {"prompt": words(2_000_000)}),
    "one long word": (COMPLETIONS, {"prompt": "a" * 2_000_000}),
    "long text to count": ("/tokenize", {"prompt": words(1_000_000), "return_token_strs": True}),
    "many messages": (CHAT, chat_body(*["a"] * 50_000)),
    "many values": (COMPLETIONS, {"prompt": "a", "metadata": [{"a": []}] * 500_000}),
    "values within a string": (CHAT, {"messages": [NESTED_CALL]}),
    "largest body": (CHAT, chat_body("a" * 30_000_000)),
    "many tokens to decode": ("/detokenize", {"tokens": [70] * 1_000_000}),
}
BODIES = {name: (path, json.dumps(body).encode()) for name, (path, body) in REQUESTS.items()}


def start_request(server, path, body, timeout=120):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return connection


def status_within(server, path, body, seconds):
    """The reply's status, or None if it takes longer than this."""
    with (
        contextlib.suppress(TimeoutError),
        contextlib.closing(start_request(server, path, body, seconds)) as connection,
    ):
        reply = connection.getresponse()
        reply.read()
        return reply.status


def children(pid):
    found = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            found += map(int, (thread / "children").read_text().split())
    return found


def workers(server):
    return [worker for zygote in children(server.process.pid) for worker in children(zygote)]


def tree_bytes(server):
    """The PSS of the server and its workers together, in which a shared page counts once."""
    total = 0
    for pid in [server.process.pid, *children(server.process.pid), *workers(server)]:
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
    return total
