"""The real vllm-router in front of two replicas."""

import http.client
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from helpers.harness import until
from helpers.router import routed

# The router adds these to each request. vLLM has no use for them either.
ADDED_FOR_SGLANG = {"no_stop_trim", "separate_reasoning", "stream_reasoning", "return_hidden_states"}


def under_load(router, disturb):
    """Each stream's start and end, and whether it came whole."""
    is_over = threading.Event()
    outcomes = []

    def client(seed):
        rng = random.Random(seed)
        while not is_over.is_set():
            body = {
                "model": "tiny",
                "prompt": rng.randbytes(9).hex(),
                "max_tokens": 300,
                "ignore_eos": True,
                "stream": True,
            }
            reply = router.send("/v1/completions", body, {"Content-Type": "application/json"})
            began = time.monotonic()
            events = b""
            with suppress(http.client.HTTPException, OSError):
                events = reply.read()
            outcomes.append(
                (began, time.monotonic(), events.count(b'"finish_reason":"length"') == 1 and b"[DONE]" in events)
            )

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client, seed) for seed in range(16)]
        try:
            until(lambda: len(outcomes) > 40)
            disturb()
            disturbed = time.monotonic()
            before = len(outcomes)
            until(lambda: len(outcomes) > before + 80)
        finally:
            is_over.set()
    for future in clients:
        future.result()
    return disturbed, outcomes


def test_killing_a_replica_loses_only_its_open_streams(model):
    with routed(model, "round_robin") as (router, replicas):

        def kill():
            until(lambda: replicas[0].metric("num_requests_running") > 3)
            replicas[0].process.kill()

        killed, outcomes = under_load(router, kill)
    lost = [(began, ended) for began, ended, is_whole in outcomes if not is_whole]
    assert 0 < len(lost) <= 16 and all(began < killed + 0.5 for began, _ in lost)


@pytest.mark.parametrize("policy", ["cache_aware", "power_of_two"])
def test_draining_a_replica_loses_nothing(model, policy):
    with routed(model, policy) as (router, replicas):

        def drain():
            until(lambda: replicas[0].metric("num_requests_running") > 0)
            replicas[0].process.terminate()

        _, outcomes = under_load(router, drain)
        assert replicas[0].process.wait(30) == 0
    assert all(is_whole for *_, is_whole in outcomes)


def hits(model, policy, **options):
    """The prefix cache hits of seven conversations that take turns."""
    with routed(model, policy, **options) as (router, replicas):
        for turn in range(3):
            for conversation in range(7):
                messages = [{"role": "user", "content": random.Random(conversation).randbytes(100).hex() + "?" * turn}]
                body = {"model": "tiny", "messages": messages, "max_tokens": 2}
                reply = router.send("/v1/chat/completions", body, {"Content-Type": "application/json"})
                assert reply.status == 200 and json.load(reply)["choices"]
                assert set(reply.getheader("x-tokenmill-ignored-fields").split(", ")) <= ADDED_FOR_SGLANG
        return sum(replica.metric("prefix_cache_hits_total") for replica in replicas)


def test_the_cache_aware_policy_finds_more_prefixes(model):
    assert hits(model, "cache_aware") > 1.5 * hits(model, "round_robin")


def test_the_router_can_name_the_replicas_of_one_server(model):
    options = {"count": 1, "flags": ["-dp", 2], "router_flags": ["--intra-node-data-parallel-size", "2"]}
    assert hits(model, "cache_aware", **options) > 1.5 * hits(model, "round_robin", **options)
