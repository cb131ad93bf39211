"""The kernels' real source: through NVRTC, and on the twin."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.harness import run
from helpers.stand_in_gpus import environment


def test_every_kernel_compiles_with_no_spills():
    def compiled(architecture):
        return run("doctor", "--compile-for", architecture, env={"VIRTUAL_ENV": sys.prefix}).stdout

    with ThreadPoolExecutor(2) as pool:
        assert all(said.count("ok  ") == 23 for said in pool.map(compiled, ["sm_80", "sm_86", "sm_89", "sm_90a"]))


def test_every_kernel_is_right_under_the_sanitizers():
    def checked(names):
        flags = [f"--kernel={name}" for name in names]
        return run("doctor", "--no-bench", *flags, env=environment(1, sanitized=True)).stdout.count("ok  ")

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(checked, [["f16", "common", "fp8"], ["int", "codebook", "delta"]])) == 62


@pytest.mark.parametrize(
    ("kernel", "plant", "status", "words"),
    [
        ("int4 by 128", "0xc300c300=>0xc301c300", 1, "FAIL  int4 by 128 zeros, few rows"),
        ("codebook by 16", "0x7362 : 0x5140=>0x5140 : 0x7362", 1, "FAIL  codebook by 16, few rows"),
        ("int8 by row", "await_copies<STAGES - 2>=>await_copies<STAGES - 1>", 70, "never awaited"),
        ("int8 by row", "__syncthreads();\n        fetch(=>fetch(", 1, "FAIL  int8 by row, tiles"),
        ("int8 by row", "least(output, matrix->outputs - 1)=>output", 1, "heap-buffer-overflow"),
        ("bf16 heads of 72", "position >= query.end=>position > query.end", 1, "FAIL  attention"),
        ("bf16 heads of 72", "at / PIECES % 32 < last.end=>at < 1000000", 1, "FAIL  attention"),
        ("latents of 48", "LATENT ? 2 * pairs : 0=>LATENT ? 2 * pairs + 2 : 0", 1, "FAIL  attention"),
        ("bf16 heads of 72", "* LOG2_E - peak) : 0=>- peak) : 0", 1, "FAIL  attention"),
        ("heads of 22", "matrix[at] * fade + change=>matrix[at] + change", 1, "FAIL  delta rule"),
        ("int8 by row", "if (job.kept == job.groups) return=>return", 1, "FAIL  int8 by row"),
        ("common", "mass_of(logits) * rule.top_p=>mass_of(logits)", 1, "FAIL  draws"),
    ],
)
def test_a_planted_bug_is_found(kernel, plant, status, words):
    env = environment(1, sanitized="overflow" in words, plant=plant)
    done = run("doctor", "--no-bench", "--kernel", kernel, status=status, env=env)
    assert words in done.stdout + done.stderr


def test_the_doctor_times_the_kernels():
    said = run("doctor", "--kernel", "common", "--bench-width", 128, env=environment(1)).stdout
    assert "Stand-in, sm_89" in said and "int4 by row zeros, 64 rows" in said and "32 streams" in said
