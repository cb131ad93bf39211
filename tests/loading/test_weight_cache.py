"""Whatever is wrong with the cache costs a rebuild, and never an error or another answer."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import tiny
from helpers.harness import BINARY, Server, cpu_levels, run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(folder, *flags, env=None):
    """Whether the start was a cache hit, and the server's logprobs."""
    with Server(folder, "-q", "int4", *flags, env=env) as server:
        return "from the cache" in server.log(), server.scores(tiny.TOKENS)


def test_all_that_shapes_the_weights_is_in_the_key(tmp_path, cache):
    folder = tiny.write(tmp_path / "model")
    first_hit, first = start(folder)
    second_hit, second = start(folder)
    assert (first_hit, second_hit, second) == (False, True, first)
    assert not any(start(folder, *flags)[0] for flags in [("-q", "int8"), ("-tp", 2), ("--no-cache",)])
    # The same file, size and modification time.
    path = folder / "model.safetensors"
    before = path.stat()
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.write(data[:-9000] + bytes(9000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(folder) == start(folder, "--no-cache") != (False, first)


def test_the_cpu_level_is_in_the_key(model, cache):
    levels = cpu_levels()
    if len(levels) == 1:
        pytest.skip("this CPU has only the reference kernels")
    hits = [start(model, env={"TOKENMILL_CPU_LEVEL": level})[0] for level in [levels[0], "reference"] * 2]
    assert hits == [False, False, True, True]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: b"x" + data[1:], lambda data: data[:-9] + b"y" * 9],
    ids=["empty", "torn", "header", "weights"],
)
def test_a_damaged_entry_is_rebuilt(model, cache, damage):
    _, expected = start(model)
    [entry] = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(model), start(model)] == [(False, expected), (True, expected)]


def test_a_writer_that_is_killed_half_way_leaves_nothing_in_the_way(model, cache):
    _, expected = start(model)
    [entry] = cache.iterdir()
    partial = entry.rename(entry.with_suffix(".draft"))
    os.truncate(partial, 100_000)
    os.utime(partial, (0, 0))
    assert [start(model), start(model)] == [(False, expected), (True, expected)] and not partial.exists()


def test_a_limit_on_file_sizes_costs_only_the_entry(model, cache):
    command = ["sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", BINARY, "complete", model, "a", "-q", "int4"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and "ulimit -f" in result.stderr and not list(cache.glob("*"))


@pytest.fixture(scope="module")
def large_enough(tmp_path_factory):
    """Smaller weights are cached only if they are quantized on load."""
    config = tiny.CONFIG | {"hidden_size": 384, "intermediate_size": 4096}
    return tiny.write(tmp_path_factory.mktemp("large_enough"), config)


@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["truncated", "overwritten"])
def test_weights_as_stored_are_cached_and_outlive_their_entry(large_enough, cache, mode):
    tokens = tiny.TOKENS[:8]
    with Server(large_enough) as server:
        expected = server.scores(tokens)
    [entry] = cache.iterdir()
    with Server(large_enough, "--no-enable-prefix-caching") as server, ThreadPoolExecutor(1) as pool:
        assert "from the cache" in server.log()
        answers = pool.map(server.scores, [tokens] * 5)
        with entry.open(mode) as file:
            file.write(b"x" * (1 << 20))
        assert [*answers, server.scores(tokens)] == [expected] * 6


def test_a_bad_tokenizer_is_named_whether_or_not_the_weights_are_cached(tmp_path, cache):
    folder = tiny.write(tmp_path / "model")
    start(folder)
    (folder / "tokenizer.json").write_text("{}")
    for flags in [[], ["--no-cache"]]:
        command = [BINARY, "complete", folder, "a", "-q", "int4", *flags]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert result.returncode != 0 and "tokenizer.json cannot be read" in result.stderr


def test_a_cache_that_cannot_be_written(model, cache):
    cache.write_text("a file, where a folder should be")
    assert start(model) == start(model) == start(model, "--no-cache")


def test_processes_at_once(model, cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(start, [model] * 4))
    assert all(start(model) == (True, scores) for _, scores in results) and len(list(cache.iterdir())) == 1


def test_the_size_is_bounded_and_only_entries_are_deleted(model, cache):
    cache.mkdir()
    (cache / "notes.weights").write_text("mine")
    (cache / f"{'0' * 32}killed.draft").write_text("left by a writer that was killed")
    for method in ["int4", "int8", "fp8"]:
        start(model, "-q", method, env={"TOKENMILL_CACHE_SIZE": "700KiB"})
    listed = run("cache", "list").stdout
    assert "(fp8," in listed and "(int8," in listed and "(int4," not in listed
    run("cache", "clear")
    assert [path.name for path in cache.iterdir()] == ["notes.weights"]
