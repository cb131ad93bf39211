"""A soak test: clients that stream, stall and disconnect on too few KV blocks, with or without costly requests.

As a benchmark, run in tests/, `python -m helpers.soak SECONDS` compares a small request's latency in the two.
"""

import copy
import json
import multiprocessing
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from helpers import costly, tiny
from helpers.harness import Server

PATH = "/v1/completions"
COSTLY_CLIENTS = 8
MEMORY_LIMIT = 256 << 20
FLAGS = ["--kv-cache-memory-bytes", "1MiB", "--scheduling-policy", "priority", "--memory-limit", MEMORY_LIMIT]
MALFORMED = [b"{", b"[]", b'{"prompt": 1}', b'{"prompt": "a", "n": -1}', b'{"prompt": "a", "guided_regex": "("}']


def requests():
    rng = random.Random(1)
    bodies = []
    for index in range(200):
        length, max_tokens = rng.choice([(3, 8), (40, 30), (20, 300), (400, 100)])
        prompt = [index % 3 + 9] * (length // 2) + rng.choices(range(3, 259), k=length // 2)
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "priority": index % 2}
        bodies.append(body | ({"guided_regex": r"(\w{1,9} ){20}"} if index % 10 == 0 else {"ignore_eos": True}))
    return bodies


def send_in_halves(server, body, pause=0.0):
    """Sends a request in two halves, and returns its connection."""
    data = json.dumps(body).encode()
    data = b"POST %s HTTP/1.0\r\ncontent-length: %d\r\n\r\n%s" % (PATH.encode(), len(data), data)
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(data[: len(data) // 2])
    time.sleep(pause)
    connection.sendall(data[len(data) // 2 :])
    return connection


def streamed_text(reader):
    events = [line[6:] for line in reader.read().splitlines() if line.startswith(b"data: ")]
    assert events.pop() == b"[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def client(server, known, deadline, seed):
    rng = random.Random(seed)
    done = Counter()
    while time.monotonic() < deadline:
        body, text = rng.choice(known)
        kind = rng.choice(["whole", "stream", "slow", "dropped", "malformed"])
        if kind == "whole":
            assert server.post(PATH, **body)["choices"][0]["text"] == text
        elif kind == "stream":
            assert streamed_text(server.send(PATH, body | {"stream": True})) == text
        elif kind == "slow":
            with send_in_halves(server, body | {"stream": True}, rng.random()) as connection:
                time.sleep(rng.random())
                assert streamed_text(connection.makefile("rb")) == text
        elif kind == "dropped":
            with send_in_halves(server, body | {"stream": rng.random() < 0.5, "n": 3}):
                time.sleep(rng.random() ** 3)
        else:
            server.refused(PATH, rng.choice(MALFORMED))
        done[kind] += 1
    return done


def costly_client(server, deadline, seed):
    rng = random.Random(seed)
    statuses = Counter()
    while time.monotonic() < deadline:
        path, body = rng.choice(list(costly.BODIES.values()))
        statuses[costly.status_within(server, path, body, rng.uniform(0.5, 3))] += 1
    return statuses


def small_client(server, deadline):
    latencies = []
    while (began := time.monotonic()) < deadline:
        server.post(PATH, prompt="Hello", max_tokens=1, priority=-1)
        latencies.append(time.monotonic() - began)
        time.sleep(0.01)
    return latencies


@dataclass
class Outcome:
    kinds: Counter = field(default_factory=Counter)
    costly_statuses: Counter = field(default_factory=Counter)
    latencies: list = field(default_factory=list)
    #: 100 samples of the memory of the server and its workers, in bytes.
    memory: list = field(default_factory=list)


def expected_answers(server):
    return [(body, server.post(PATH, **body)["choices"][0]["text"]) for body in requests()]


def in_threads(count, work):
    with ThreadPoolExecutor(count + 1) as pool:
        return sum(pool.map(work, range(count)), Counter())


def soak(server, known, seconds, clients, costly_clients):
    deadline = time.monotonic() + seconds
    outcome = Outcome()
    remote = copy.copy(server)
    del remote.process, remote.file
    # Each kind has a process, so that the small requests do not wait for the others' interpreter lock.
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        rough = pool.submit(in_threads, clients, partial(client, remote, known, deadline))
        heavy = pool.submit(in_threads, costly_clients, partial(costly_client, remote, deadline))
        small = pool.submit(small_client, remote, deadline)
        for _ in range(100):
            time.sleep(seconds / 100)
            outcome.memory.append(costly.tree_bytes(server))
        assert server.send("/health").status == 200
        outcome.kinds = rough.result()
        outcome.costly_statuses = heavy.result()
        outcome.latencies = small.result()
    assert "status=200" in server.log() and "status=5" not in server.log()
    return outcome


def main(seconds, clients=16):
    with tempfile.TemporaryDirectory() as folder, Server(tiny.write(Path(folder)), *FLAGS) as server:
        known = expected_answers(server)
        tails = []
        for costly_clients in (0, COSTLY_CLIENTS):
            outcome = soak(server, known, seconds, clients, costly_clients)
            percentiles = statistics.quantiles(outcome.latencies, n=100)
            tails.append(percentiles[98])
            print(
                f"{costly_clients} costly clients: {len(outcome.latencies)} small requests, "
                f"median {percentiles[49] * 1e3:.1f} ms, p99 {percentiles[98] * 1e3:.1f} ms; "
                f"{outcome.kinds.total()} rough ones; costly ones by status {dict(outcome.costly_statuses)}; "
                f"peak {max(*outcome.memory, server.peak_bytes()) >> 20} MiB of {MEMORY_LIMIT >> 20}"
            )
    print(f"p99 with them is {tails[1] / tails[0]:.2f} times that without")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
