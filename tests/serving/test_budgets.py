"""Input pays for itself: no request can end the server, take it past its memory or outlive its client."""

import json
import os
import random
import select
import signal
import socket
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from helpers import costly, tiny, tiny_vision
from helpers.costly import CHAT, COMPLETIONS, chat_body, constrained, start_request, workers
from helpers.harness import Server, plan, run, until

pytestmark = pytest.mark.serial

LIMIT = 64 << 20
FLAGS = ["--memory-limit", LIMIT, "--max-num-batched-tokens", 256]
LONG = tiny.CONFIG | {"max_position_embeddings": 262_144}


@pytest.fixture(scope="module")
def limited_server(model):
    with Server(model, *FLAGS) as running:
        yield running
        assert running.peak_bytes() <= LIMIT


def answers(server):
    return server.post(COMPLETIONS, **constrained(choice=["yes"]))["choices"][0]["text"] == "yes"


def statuses(server, path, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return set(pool.map(lambda body: costly.status_within(server, path, body, 120), bodies))


@pytest.mark.parametrize("name", costly.BODIES)
def test_a_costly_request_is_answered_or_refused(limited_server, name):
    assert costly.status_within(limited_server, *costly.BODIES[name], 120) in (200, 400, 413)
    assert answers(limited_server) and limited_server.peak_bytes() <= LIMIT


def test_a_refusal_for_memory_names_the_fix(limited_server):
    assert "--memory-limit" in limited_server.refused(*costly.BODIES["many values"], 413)["message"]


@pytest.mark.parametrize("name", ["wide schema", "costly masks"])
def test_grammar_work_holds_up_no_other_and_ends_with_its_client(server, name):
    with closing(start_request(server, *costly.BODIES[name])):
        until(lambda: workers(server))
        (worker,) = workers(server)
        # Stopped, it stands for work that never ends.
        os.kill(worker, signal.SIGSTOP)
        assert answers(server)
        os.kill(worker, signal.SIGCONT)
    until(lambda: not workers(server))


def test_a_sequence_that_awaits_its_mask_holds_up_no_other(server):
    stream = server.send(COMPLETIONS, constrained(regex="[ab]+") | {"stream": True, "max_tokens": 500, "n": 256})
    stream.readline()
    (worker,) = workers(server)
    os.kill(worker, signal.SIGSTOP)
    assert answers(server)
    os.kill(worker, signal.SIGKILL)
    assert b"grammar could not go on" in stream.read()


def test_grammars_work_again_after_their_zygote_is_killed(model):
    with Server(model) as server:
        assert answers(server)
        (zygote,) = costly.children(server.process.pid)
        os.kill(zygote, signal.SIGKILL)
        until(lambda: "State:\tZ" in Path(f"/proc/{zygote}/status").read_text())
        assert answers(server)


def test_a_template_that_multiplies_its_input_is_stopped(model, tmp_path):
    square = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    (tmp_path / "template").write_text(square)
    with Server(model, *FLAGS, "--chat-template", tmp_path / "template") as server:
        assert "the chat template cannot" in server.refused(CHAT, chat_body(*["a" * 500] * 1000))["message"]
        assert server.post("/tokenize", messages=chat_body(*"a" * 200)["messages"])["count"] == 200 * 200
        assert server.peak_bytes() <= LIMIT


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_texts_that_cannot_fit_wait_their_turn_and_are_not_tokenized_whole(limited_server, path):
    text = costly.words(1_000_000)
    body = {"prompt": text} if path == COMPLETIONS else chat_body(text)
    assert statuses(limited_server, path, [body] * 24) == {400}
    message = limited_server.refused(path, body)["message"]
    assert message.startswith("This model's maximum context length is 512 tokens.") and "more than 4608" in message


def test_a_long_text_that_is_to_be_cut_is_read_to_its_end(limited_server):
    reply = limited_server.post(COMPLETIONS, prompt=costly.words(99_999) + "end", truncate_prompt_tokens=3, echo=True)
    assert reply["choices"][0]["text"].startswith("end")


def test_replies_that_nobody_reads_stay_within_the_limit(limited_server):
    body = {"prompt": "a", "n": 60, "max_tokens": 100, "ignore_eos": True, "logprobs": 20}
    with ExitStack() as connections:
        for stream in [True, False] * 2:
            connections.enter_context(
                closing(start_request(limited_server, COMPLETIONS, body | {"stream": stream}))
            ).getresponse()
        until(lambda: not limited_server.metric("num_requests_running"))
        assert answers(limited_server) and limited_server.peak_bytes() <= LIMIT


def test_connections_stay_within_the_limit(limited_server):
    with ExitStack() as connections:
        for _ in range(900):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", limited_server.port)))
            connection.setblocking(False)
            connection.send(b"POST / HTTP/1.1\r\nx: " + b"a" * 60_000)
    assert answers(limited_server) and limited_server.peak_bytes() <= LIMIT


def test_clients_that_find_the_memory_taken_are_told_to_retry(limited_server):
    body = json.dumps({"prompt": "a", "max_tokens": 1, "user": "a" * 80_000})
    with ExitStack() as connections, ThreadPoolExecutor(200) as pool:

        def keeping_alive(_):
            reply = connections.enter_context(
                closing(start_request(limited_server, COMPLETIONS, body.encode()))
            ).getresponse()
            reply.read()
            return reply.status

        assert 200 in (found := set(pool.map(keeping_alive, range(600)))) and found <= {200, 429}
    assert answers(limited_server) and limited_server.peak_bytes() <= LIMIT


def test_a_body_cannot_save_up_time_to_trickle(model):
    with Server(model, "--client-timeout", 1) as server, socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /tokenize HTTP/1.0\r\ncontent-length: 9000000\r\n\r\n" + b" " * 8_000_000)
        until(lambda: select.select([client], [], [], 0.3)[0] or not client.send(b" "))
        assert b" 408 " in client.recv(99)


def test_images_stay_within_the_limit(vision_model):
    def image_request(side):
        return {"messages": tiny_vision.messages(Image.new("RGB", (side, side))), "max_tokens": 1}

    with Server(vision_model, "--memory-limit", 2 * LIMIT) as server:
        assert "--memory-limit" in server.refused(CHAT, image_request(6000))["message"]
        assert statuses(server, CHAT, [image_request(2500)] * 8) == {200}
        assert server.peak_bytes() <= 2 * LIMIT


def test_a_context_that_takes_the_whole_limit_leaves_room_for_grammars(tmp_path):
    flags = [tiny.write(tmp_path, LONG | {"vocab_size": 100_000}), "--memory-limit", "200MiB"]
    assert plan(*flags)["max_model_len"] < LONG["max_position_embeddings"]
    with Server(*flags) as server:
        assert answers(server)


def test_a_unigram_tokenizer_is_within_the_plan(tmp_path):
    flags = [tiny.write(tmp_path, tiny.CONFIG | {"vocab_size": 60_000}), "--kv-cache-memory-bytes", "1MiB"]
    rng = random.Random(0)
    pieces = {"".join(rng.choices(string.ascii_lowercase, k=rng.randrange(2, 8))) for _ in range(70_000)}
    Tokenizer(Unigram([(piece, -1.0) for piece in sorted(pieces)[:60_000]], 0)).save(str(tmp_path / "tokenizer.json"))
    with Server(*flags) as server:
        assert server.peak_bytes() <= plan(*flags)["peak_bytes"]


def test_a_batch_waits_for_memory_and_fails_no_line(model, tmp_path):
    body = {"prompt": "a" * 400, "max_tokens": 1, "n": 8, "prompt_logprobs": 10}
    lines = [json.dumps({"custom_id": str(n), "url": COMPLETIONS, "body": body}) for n in range(12)]
    (tmp_path / "in").write_text("\n".join(lines))
    run("run-batch", model, *FLAGS, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert [json.loads(line)["error"] for line in (tmp_path / "out").read_text().splitlines()] == [None] * 12


def test_logprobs_are_counted_as_they_come(tmp_path):
    with Server(tiny.write(tmp_path, LONG)) as server:
        fields = {"messages": chat_body("a")["messages"], "logprobs": True, "top_logprobs": 20}
        assert server.post(CHAT, **fields, stop=list("aeiou"), seed=1)["choices"][0]["logprobs"]["content"]
        assert "3000000 logprobs" in server.refused(CHAT, fields | {"ignore_eos": True})["message"]


def test_the_cache_leaves_part_of_a_limit_to_requests(tmp_path):
    flags = [tiny.write(tmp_path, LONG), "--memory-limit", "1GiB"]
    report = plan(*flags)
    assert 200 << 20 < report["request_bytes"] <= (1 << 30) - report["peak_bytes"] + report["reserve_bytes"]
    assert plan(*flags, "--kv-cache-memory-bytes", "900MiB")["request_bytes"] < 124 << 20


def test_each_key_has_its_own_prefixes(model):
    with Server(model, "--api-key", "one", "two") as server:

        def cached(headers, **fields):
            reply = server.send(COMPLETIONS, {"prompt": tiny.TOKENS, "max_tokens": 1} | fields, headers)
            return json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

        one = {"Authorization": "Bearer one"}
        two = {"Authorization": "Bearer two"}
        assert [cached(one), cached({"x-api-key": "one"}), cached(two, cache_salt="0 "), cached(two)] == [0, 64, 0, 0]
        assert cached(two) == 64
