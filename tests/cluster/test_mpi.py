"""One model under the real mpirun. The binary must have been built with the feature mpi."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from helpers import adapters, tiny, tiny_vision
from helpers.completions import complete_batch
from helpers.harness import BINARY, Server, until
from helpers.stand_in_gpus import environment

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]
if os.geteuid() == 0:
    MPIRUN.append("--allow-run-as-root")
HOST = socket.gethostname()


def mpirun_argv(*ranks):
    """Takes a list of arguments for each rank."""
    commands = [["-n", "1", BINARY, "serve", "--port", "0", *map(str, args), ":"] for args in ranks]
    return MPIRUN + sum(commands, [])[:-1]


def mpi_server(*ranks, env=None):
    server = Server(env=env)
    server.argv = mpirun_argv(*ranks)
    return server


def pids(server):
    children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
    rank = {pid: Path(f"/proc/{pid}/environ").read_bytes().split(b"OMPI_COMM_WORLD_RANK=")[1][:1] for pid in children}
    return [int(pid) for pid in sorted(children, key=rank.get)]


def errors(log):
    return [line for line in log.splitlines() if line.startswith("error: ") and line != "error: the engine stopped"]


@pytest.mark.parametrize(("count", "flags"), [(2, "-tp 2"), (2, "-pp 2"), (4, "-tp 2 -pp 2")])
def test_the_bits_are_those_of_one_process_and_a_drain_ends_all(model, server, count, flags):
    with mpi_server(*[[model, *flags.split(), "--max-num-batched-tokens", 40]] * count) as ranks:
        assert complete_batch(ranks) == complete_batch(server)
        os.kill(pids(ranks)[0], signal.SIGTERM)
        assert ranks.process.wait(10) == 0 and ranks.log().count("loaded ") == 1


def test_prefixes_come_back_from_disk(model, server, tmp_path):
    fields = {"prompt": tiny.TOKENS, "max_tokens": 4, "temperature": 0, "logprobs": 2}
    expected = server.post("/v1/completions", **fields)["choices"]
    for num_restored in [0, 64]:
        with mpi_server(*[[model, "-pp", 2, "--kv-cache-dir", tmp_path]] * 2) as ranks:
            assert ranks.post("/v1/completions", **fields)["choices"] == expected
            assert ranks.metric("external_prefix_cache_hits_total") == num_restored
            os.kill(pids(ranks)[0], signal.SIGTERM)
            assert ranks.process.wait(10) == 0


def test_images(vision_model, vision_server):
    image = tiny_vision.random_image(90, 60)
    with mpi_server(*[[vision_model, "-tp", 2]] * 2) as ranks:
        assert tiny_vision.served_scores(ranks, image) == tiny_vision.served_scores(vision_server, image)


def test_the_smallest_memory_decides(model):
    with mpi_server([model, "-pp", 2], [model, "-pp", 2, "--kv-cache-memory-bytes", "16KiB"]) as ranks:
        assert ranks.openai().models.list().data[0].max_model_len == 128
        assert len(complete_batch(ranks)) == 12 and ranks.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("flag", ["-tp", "-pp"])
@pytest.mark.parametrize(("signum", "words"), [(signal.SIGKILL, "it "), (signal.SIGSTOP, "it has not answered")])
def test_a_rank_that_dies_or_hangs_ends_all(model, flag, signum, words):
    with mpi_server(*[[model, flag, 2]] * 2) as ranks:
        body = {"prompt": "a", "n": 900, "max_tokens": 500, "ignore_eos": True, "stream": True}
        all_pids = pids(ranks)
        stream = ranks.send("/v1/completions", body)
        stream.readline()
        os.kill(all_pids[1], signum)
        began = time.monotonic()
        assert b'"error"' in stream.read()[-300:] and ranks.process.wait(10) != 0
        until(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in all_pids))
        assert time.monotonic() - began < 10
    [error] = errors(ranks.log())
    assert error.startswith(f"error: rank 1 on {HOST}: {words}")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_the_first_rank_is_missed_too(model, signum):
    with mpi_server(*[[model, "-pp", 2]] * 2) as ranks:
        os.kill(pids(ranks)[0], signum)
        assert ranks.process.wait(10) != 0
    [error] = errors(ranks.log())
    assert error.startswith(f"error: rank 0 on {HOST}: ")


def test_a_start_that_fails_says_why_once(model, tmp_path):
    other = tiny.write(
        tmp_path / "other",
        tensors={name: -tensor if "1.mlp.down" in name else tensor for name, tensor in tiny.weights().items()},
    )
    cut = tiny.write(tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    for second, words in [
        ([other], "its checkpoint is"),
        ([cut], "is cut short"),
        ([model, "-q", "int8"], "its --quantization"),
        ([model, "--memory-limit", "1MiB"], "does not fit"),
    ]:
        result = subprocess.run(
            mpirun_argv([model, "-tp", 2], [*second, "-tp", 2]), capture_output=True, text=True, timeout=10
        )
        [error] = errors(result.stderr)
        assert result.returncode == 1 and error.startswith(f"error: rank 1 on {HOST}: ") and words in error
    result = subprocess.run(mpirun_argv([model], [model]), capture_output=True, text=True, timeout=10)
    assert "has started 2 processes" in errors(result.stderr)[0] and len(errors(result.stderr)) == 1


def test_adapters_and_a_length_that_was_asked_for_must_agree(model, tmp_path):
    for seed in [1, 2]:
        adapters.write(tmp_path / str(seed), seed)
    for first, second, words in [
        (*(["--enable-lora", "--lora-modules", f"a={tmp_path}/{seed}"] for seed in [1, 2]), "--lora-modules"),
        (["--max-model-len", 500], ["--kv-cache-memory-bytes", "16KiB"], "rank 1 has planned for 128"),
    ]:
        argv = mpirun_argv([model, "-pp", 2, *first], [model, "-pp", 2, *second])
        [error] = errors(subprocess.run(argv, capture_output=True, text=True, timeout=10).stderr)
        assert words in error


def test_an_adapter_that_rank_0_loads_reaches_the_others(model, tmp_path):
    merged = adapters.write(tmp_path / "a", 1)
    with mpi_server(*[[model, "-pp", 2, "--enable-lora"]] * 2, env=adapters.UPDATING) as ranks:
        adapters.load(ranks, "a", tmp_path / "a")
        assert tiny.error(ranks.scores(tiny.TOKENS, model="a"), tiny.scores(merged)) < 0.02


def test_a_rank_whose_work_is_stuck_ends_all(model):
    libc = ctypes.CDLL(None)
    seize = 0x4206
    interrupt = 0x4207
    all_threads = 0x40000000
    with mpi_server(*[[model, "-pp", 2, "--stall-timeout", 1]] * 2) as ranks:
        time.sleep(1.5)
        assert len(complete_batch(ranks)) == 12, "waiting for work is no stall"
        # A tracer stops the working thread alone, so the rank still answers the others.
        worker = pids(ranks)[1]
        assert libc.ptrace(seize, worker, None, None) == libc.ptrace(interrupt, worker, None, None) == 0
        began = time.monotonic()
        reply = ranks.send("/v1/completions", {"prompt": "a"})
        while os.WIFSTOPPED(os.waitpid(worker, all_threads)[1]):
            pass
        assert reply.status >= 500 and ranks.process.wait(10) != 0 and time.monotonic() - began < 10
    assert errors(ranks.log())[0].startswith(f"error: rank 1 on {HOST}: it has ")


def test_stages_take_a_stand_in_gpu_each(model):
    words = [model, "-pp", 2, "--device", "cuda", "--kv-cache-memory-bytes", "1MiB"]
    with mpi_server(words, words, env=environment()) as ranks:
        assert tiny.error(ranks.scores(tiny.TOKENS), tiny.scores(tiny.weights())) < 0.02
    one_gpu = os.environ | environment(gpus=1)
    result = subprocess.run(mpirun_argv(words, words), capture_output=True, text=True, timeout=10, env=one_gpu)
    assert "the same GPU as rank 0" in errors(result.stderr)[0]
