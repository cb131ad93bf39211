"""Prefixes on disk, and /reset_prefix_cache."""

import json
import os
import shutil
import signal
import stat

import pytest

from helpers import adapters, tiny, tiny_vision
from helpers.harness import Server, plan, refusal, run, until

DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
# Ten blocks and a part.
PROMPT = (tiny.TOKENS * 5)[:330]
FIELDS = {"max_tokens": 4, "temperature": 0, "logprobs": 2}


def complete(server, prompt=PROMPT, key=None, **fields):
    """The cached tokens, and the choices."""
    headers = {"Authorization": f"Bearer {key}"} if key else None
    reply = json.load(server.send("/v1/completions", FIELDS | {"prompt": prompt} | fields, headers))
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def reset(server, query=""):
    assert server.post(f"/reset_prefix_cache{query}") == {"success": True}


def entries(folder):
    """The most recently used first, which is the order of a prompt's blocks."""
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_restart_restores_the_same_bits_from_private_files(model, server, tmp_path, signum):
    cache = tmp_path / "new/cache"
    expected = complete(server)[1]
    with Server(model, "--kv-cache-dir", cache) as first:
        assert complete(first) == (0, expected)
        first.process.send_signal(signum)
        assert first.process.wait(60) == 0
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [cache, *cache.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert all(path.read_bytes().startswith(b"tokenmill-kv-1") for path in entries(cache))

    with Server(model, "--kv-cache-dir", cache) as second:
        assert complete(second) == complete(second) == (320, expected)
        assert second.metric("external_prefix_cache_queries_total") == 330 + 10
        assert second.metric("external_prefix_cache_hits_total") == second.metric("prefix_cache_hits_total") == 320
        assert second.metric("prompt_tokens_cached_total") == 2 * 320
    assert "warning" not in first.log() + second.log()


def test_a_batch_leaves_its_prefixes_to_these_weights_alone(model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    line = {"custom_id": "a", "url": "/v1/completions", "body": FIELDS | {"prompt": PROMPT[:33]}}
    (tmp_path / "in").write_text(json.dumps(line))

    def cached_tokens():
        run("run-batch", own, "-i", tmp_path / "in", "-o", tmp_path / "out", "--kv-cache-dir", tmp_path)
        usage = json.loads((tmp_path / "out").read_text())["response"]["body"]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(), cached_tokens()] == [0, 32]
    tiny.write(own, tensors={name: -tensor for name, tensor in tiny.weights().items()})
    assert cached_tokens() == 0


def test_a_bad_file_costs_a_recompute_and_is_replaced(model, tmp_path):
    with Server(model, "--kv-cache-dir", tmp_path, env=DEV_MODE) as server:
        expected = complete(server)[1]
        reset(server)
        good = entries(tmp_path)[3].read_bytes()
        other_block = entries(tmp_path)[4].read_bytes()
        flipped = good[:-1] + bytes([good[-1] ^ 1])
        for bad in [flipped, good[:100], b"", good + b"x", other_block, good.replace(b"kv-1", b"kv-2", 1)]:
            entries(tmp_path)[3].write_bytes(bad)
            assert complete(server) == (96, expected)
            reset(server)
            assert entries(tmp_path)[3].read_bytes() == good

        pipe = entries(tmp_path)[3]
        pipe.unlink()
        os.mkfifo(pipe)
        assert complete(server) == (96, expected)
        reset(server)
        assert pipe.is_fifo()

        shutil.rmtree(tmp_path / "tokenmill-kv")
        assert complete(server) == (0, expected)
        reset(server)
        assert complete(server) == (320, expected)
    assert server.log().count("warning") == 1 and "is damaged" in server.log()


def test_the_limit_evicts_the_ends_of_old_prompts_and_no_other_file(model, tmp_path):
    (tmp_path / "tokenmill-kv").mkdir()
    foreign = [tmp_path / f"{'0' * 64}.kv.txt", tmp_path / "tokenmill-kv/notes.txt"]
    for path in foreign:
        path.write_bytes(bytes(1 << 20))
    # A file takes 12 KiB, so this is room for 16.
    with Server(model, "--kv-cache-dir", tmp_path, "--kv-cache-dir-size", "192KiB", env=DEV_MODE) as server:
        for salt in "abc":
            complete(server, cache_salt=salt)
            reset(server)
            assert len(entries(tmp_path)) <= 16
        assert complete(server, cache_salt="c")[0] == 320
        assert 0 < complete(server, cache_salt="b")[0] < 320
        assert complete(server, cache_salt="a")[0] == 0
        reset(server, "?reset_external=true")
        assert not entries(tmp_path)
    assert all(path.exists() for path in foreign)


def test_a_prompt_larger_than_the_limit_keeps_its_start(model, tmp_path):
    with Server(model, "--kv-cache-dir", tmp_path, "--kv-cache-dir-size", "72KiB", env=DEV_MODE) as server:
        complete(server)
        reset(server)
        assert complete(server)[0] >= 128


def test_servers_share_a_folder_and_prefixes_follow_their_keys(model, tmp_path):
    flags = [model, "--kv-cache-dir", tmp_path, "--api-key"]
    with Server(*flags, "a", "b") as first, Server(*flags, "c", "a") as second:
        expected = complete(first, key="a")[1]
        until(lambda: len(list(tmp_path.rglob("*.kv"))) == 10)
        assert complete(second, key="c") == (0, expected)
        assert complete(second, key="a") == (320, expected)


def test_an_adapter_that_loads_later_finds_the_prefixes_of_its_content(model, tmp_path):
    for seed, name in enumerate("ab"):
        adapters.write(tmp_path / name, seed)
    flags = [model, "--kv-cache-dir", tmp_path, "-tp", 2]
    with Server(*flags, "--lora-modules", f"a={tmp_path / 'a'}") as server:
        expected = complete(server, model="a")[1]
    with Server(*flags, "--enable-lora", env=adapters.UPDATING) as server:
        adapters.load(server, "a", tmp_path / "b")
        adapters.load(server, "b", tmp_path / "a")
        assert complete(server, model="a")[0] == complete(server)[0] == 0
        assert complete(server, model="b") == (320, expected)


def test_images_are_part_of_the_key(vision_model, tmp_path):
    def chat(server, image):
        messages = tiny_vision.messages(image, text="a" * 70)
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=4, temperature=0, logprobs=True)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    image = tiny_vision.random_image(90, 60)
    with Server(vision_model, "--kv-cache-dir", tmp_path, env=DEV_MODE) as server:
        expected = chat(server, image)[1]
        reset(server)
        cached_tokens, choices = chat(server, image)
        assert cached_tokens >= 64 and choices == expected
        assert chat(server, image.rotate(180))[0] == 0


def test_a_reset_needs_dev_mode_and_the_key(model, server, tmp_path):
    assert "VLLM_SERVER_DEV_MODE=1" in server.refused("/reset_prefix_cache", b"", 404)["message"]
    with Server(model, "--api-key", "k", env=DEV_MODE) as guarded:
        complete(guarded, key="k")
        guarded.refused("/reset_prefix_cache", b"", 401)
        for query, status in [("?reset_external=maybe", 400), ("?everything=1", 400), ("?reset_external=True", 200)]:
            assert complete(guarded, key="k")[0] == 320
            assert guarded.send(f"/reset_prefix_cache{query}", b"", {"x-api-key": "k"}).status == status
        assert complete(guarded, key="k")[0] == 0


def test_a_tilde_that_no_shell_has_seen_is_the_home(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server(model, "--kv-cache-dir", "~/cache", env={"HOME": str(tmp_path / "home")}):
        assert os.listdir() == ["home"] and os.listdir("home/cache") == ["tokenmill-kv"]


def test_the_plan_counts_the_buffers_and_bad_flags_are_refused(model, tmp_path):
    flags = [model, "--kv-cache-dir", tmp_path / "cache"]
    assert plan(*flags)["peak_bytes"] - plan(model)["peak_bytes"] == 64 << 20
    assert "needs prefix caching" in refusal("serve", *flags, "--no-enable-prefix-caching")
    assert "raise it" in refusal("serve", *flags, "--kv-cache-dir-size", "4KiB")
    assert not (tmp_path / "cache").exists()
    (tmp_path / "cache").touch()
    assert "cannot keep prefixes in" in refusal("serve", *flags)
