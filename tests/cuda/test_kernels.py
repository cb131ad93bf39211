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
        assert all(said.count("ok  ") == 37 for said in pool.map(compiled, ["sm_80", "sm_86", "sm_89", "sm_90a"]))


def test_every_kernel_is_right_under_the_sanitizers():
    def checked(names):
        flags = [f"--kernel={name}" for name in names]
        return run("doctor", "--no-bench", *flags, env=environment(1, sanitized=True)).stdout.count("ok  ")

    groups = [
        ["f16", "common", "fp8", "Q2_K", "Q3_K", "Q4_K"],
        ["int", "codebook", "binary", "Q6_K", "IQ4_XS", "delta", "Mamba", "convolution", "indexer"],
    ]
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(checked, groups)) == 91


@pytest.mark.parametrize(
    ("kernel", "plant", "status", "words"),
    [
        ("int4 by 128", "0xc300c300=>0xc301c300", 1, "FAIL  int4 by 128 zeros, skinny GEMM"),
        ("codebook by 16", "0x7362 : 0x5140=>0x5140 : 0x7362", 1, "FAIL  codebook by 16, skinny GEMM"),
        ("Q3_K", "<HIGH_WORDS, LOW_WORDS>=><HIGH_WORDS, 0>", 1, "FAIL  Q3_K, skinny GEMM"),
        ("Q2_K", "field * INTEGER_BITS=>0", 1, "FAIL  Q2_K, skinny GEMM"),
        ("int8 by row", "cp_async_wait<STAGES - 2>=>cp_async_wait<STAGES - 1>", 70, "never awaited"),
        ("int8 by row", "__syncthreads();\n        prefetch(=>prefetch(", 1, "FAIL  int8 by row, tiled GEMM"),
        ("int8 by row", "min_u32(output, matrix->outputs - 1)=>output", 1, "heap-buffer-overflow"),
        ("bf16 heads of 72", "position >= query.end=>position > query.end", 1, "FAIL  attention"),
        ("bf16 heads of 72", "i / CHUNKS % 32 < last.end=>i < 1000000", 1, "FAIL  attention"),
        ("latents of 48", "params.mla_rope_dim : 0=>2 * pairs : 0", 1, "FAIL  attention"),
        ("bf16 heads of 72", "* LOG2_E - row_max) : 0=>- row_max) : 0", 1, "FAIL  attention"),
        ("bf16 heads of 72", "key / block_size] * block_size=>0] * block_size", 1, "FAIL  attention"),
        ("rule, heads of 22", "state.matrix[i] *= decays=>decays", 1, "FAIL  delta rule"),
        ("Kimi", "DECAYS_BY_CHANNEL ? 4 * i + lane : 0=>0", 1, "FAIL  Kimi delta attention"),
        ("Mamba2, heads of 40", "convolved[done % 2]=>convolved[0]", 1, "FAIL  Mamba2"),
        ("Mamba, states", "STATE_SIZE + 4 * i + lane=>4 * i + lane", 1, "FAIL  Mamba"),
        ("causal convolution", "tap * DILATION=>tap", 1, "FAIL  causal convolution"),
        ("short convolution", "window_after(begin)=>initial", 1, "FAIL  short convolution"),
        ("keys of 22", "ties += sum.total >> 16;=>", 1, "FAIL  indexer"),
        ("keys of 22", "-normed[i + pairs]=>normed[i + pairs]", 1, "FAIL  indexer"),
        ("common", "params.accumulates ? load_value(params.out=>0 ? load_value(params.out", 1, "FAIL  head operations"),
        ("common", "params.scored_experts > 1=>true", 1, "FAIL  latent MoE"),
        ("int8 by row", "if (params.topk_group == params.n_group)=>if (true)", 1, "FAIL  int8 by row"),
        ("common", "total_weight(logits) * row.top_p=>total_weight(logits)", 1, "FAIL  random sampling"),
        ("common", "params.from_rows[index]=>index", 1, "FAIL  column operations"),
        ("common", "value + norm.bias[index]=>value", 1, "FAIL  column operations"),
        ("common", "x < 0 ? 0 : x * x=>x < 0 ? 0 : x", 1, "FAIL  latent MoE"),
        ("common", "params.logits, blockIdx.x, expert=>params.logits, 0, expert", 1, "FAIL  latent MoE"),
    ],
)
def test_a_planted_bug_is_found(kernel, plant, status, words):
    env = environment(1, sanitized="overflow" in words, plant=plant)
    done = run("doctor", "--no-bench", "--kernel", kernel, status=status, env=env)
    assert words in done.stdout + done.stderr


def test_the_doctor_times_the_kernels():
    said = run("doctor", "--kernel", "common", "--bench-width", 128, env=environment(1)).stdout
    assert "Stand-in, sm_89" in said and "int4 by row zeros, 64 rows" in said and "32 streams" in said
