"""Many rough clients, and too few KV blocks. SOAK_SECONDS=1200 makes it the long run."""

import json
import os
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import Server, until

SECONDS, CLIENTS, PATH = float(os.environ.get("SOAK_SECONDS", "15")), 256, "/v1/completions"
MALFORMED = [b"{", b"[]", b'{"prompt": 1}', b'{"prompt": "a", "n": -1}', b'{"prompt": "a", "guided_regex": "("}']


def requests():
    draw, bodies = random.Random(1), []
    for index in range(200):
        length, most = draw.choice([(3, 8), (40, 30), (20, 300), (400, 100)])
        prompt = [index % 3 + 9] * (length // 2) + draw.choices(range(3, 259), k=length // 2)
        body = {"prompt": prompt, "max_tokens": most, "temperature": 0, "priority": index % 2}
        bodies.append(body | ({"guided_regex": r"(\w{1,9} ){20}"} if index % 10 == 0 else {"ignore_eos": True}))
    return bodies


def raw(server, body, pause=0.0):
    """Sends a request in two halves, and returns its connection."""
    data = json.dumps(body).encode()
    data = b"POST %s HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s" % (PATH.encode(), len(data), data)
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(data[: len(data) // 2])
    time.sleep(pause)
    connection.sendall(data[len(data) // 2 :])
    return connection


def streamed(reader):
    events = [line[6:] for line in reader.read().splitlines() if line.startswith(b"data: ")]
    assert events.pop() == b"[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def client(server, known, seed, deadline):
    draw, done = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        (body, text), kind = draw.choice(known), draw.choice(["whole", "stream", "slow", "dropped", "malformed"])
        if kind == "whole":
            assert server.post(PATH, **body)["choices"][0]["text"] == text
        elif kind == "stream":
            assert streamed(server.send(PATH, body | {"stream": True})) == text
        elif kind == "slow":
            with raw(server, body | {"stream": True}, draw.random()) as connection:
                time.sleep(draw.random())
                assert streamed(connection.makefile("rb")) == text
        elif kind == "dropped":
            with raw(server, body | {"stream": draw.random() < 0.5, "n": 3}):
                time.sleep(draw.random() ** 3)
        else:
            server.refused(PATH, draw.choice(MALFORMED))
        done[kind] += 1
    return done


def test_soak(model):
    flags = ["--kv-cache-memory-bytes", "1MiB", "--scheduling-policy", "priority"]
    with Server(model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        known = [(body, server.post(PATH, **body)["choices"][0]["text"]) for body in requests()]
        deadline, memory = time.monotonic() + SECONDS, []
        clients = [pool.submit(client, server, known, seed, deadline) for seed in range(CLIENTS)]
        for _ in range(10):
            time.sleep(SECONDS / 10)
            memory.append(server.memory("VmRSS") >> 20)
            assert server.send("/health").status == 200
        done = sum((each.result() for each in clients), Counter())
        until(
            lambda: not any(map(server.metric, ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]))
        )
        preemptions = server.metric("num_preemptions_total")
    print(f"{done}, {preemptions:.0f} preemptions, resident MiB {memory}")
    assert len(done) == 5 and preemptions > 0 and "status=5" not in server.log()
    assert max(memory[5:]) <= max(memory[:5]) + 8
