"""The real failures on what ../shared has, and a real model's memory. `.ci/run` runs these where that folder exists."""

import subprocess
import sys

import pytest

from helpers.harness import BINARY, ROOT, Server, plan, refusal, run
from helpers.vllm_commands import GEMMA_FLAGS

CONFIGS = ROOT.parent / "shared/configs"
QUANTIZED = ROOT.parent / "shared/checkpoints/quantized"


def test_smoothquant():
    flags = "--num_prompts 8 --input_len {} --output_len 32 --max_model_len {} --dtype bfloat16"
    for name, warns in [("torchao-smoothquant-bin", False), ("torchao-smoothquant-declared-but-plain", True)]:
        result = run("bench", "throughput", "--model", QUANTIZED / name, *flags.format(480, 512).split())
        assert ("never applied" in result.stderr) == warns
    flags = [*flags.format(1024, 1056).split(), "--load-format", "dummy"]
    assert "prompt tokens:  8192" in run("bench", "throughput", "--model", CONFIGS / "llama-3.2-1b", *flags).stdout


def test_gemma():
    with Server("--model", QUANTIZED / "fp8-dynamic-gemma2", *GEMMA_FLAGS) as server:
        assert len(server.scores([5, 6, 7])) == 2
    assert plan(CONFIGS / "gemma-2-27b-fp8", *GEMMA_FLAGS, "--device", "cuda", "--device-memory", "24GB,24GB")["fits"]


def test_awq():
    flags = "-tp 2 --max-model-len 512 --kv-cache-memory-bytes 200KiB --port 0".split()
    assert "--max-model-len 384" in refusal("serve", QUANTIZED / "awq-gemm-4bit", *flags)
    flags = "-tp 2 --device cuda --device-memory 12GiB,11.3GiB --max-model-len 57344".split()
    ranks = plan(CONFIGS / "qwen2.5-14b-awq", *flags)["ranks"]
    assert len(ranks) == 2
    for rank in ranks:
        assert rank["kv_bytes_per_token"] == 98304 and rank["weights_bytes"] / 2**30 == pytest.approx(4.7, abs=0.05)


def test_bitsandbytes_vision():
    flags = "--dtype bfloat16 --load_format bitsandbytes --quantization bitsandbytes --cpu-offload-gb 10"
    serve = f"{BINARY} serve {{model}} --port {{port}} {flags}"
    judge = [sys.executable, ROOT.parent / "shared/tools/check_checkpoints.py", "--serve", serve]
    subprocess.run([*judge, QUANTIZED.parent / "architectures/qwen2_5_vl_bnb_nf4"], check=True)
    gpu = [CONFIGS / "qwen2.5-vl-32b-bnb", "--device", "cuda", "--device-memory", "24GiB"]
    offloaded = plan(*gpu, *flags.split())
    assert offloaded["fits"] and offloaded["longest_that_fits"] > plan(*gpu)["longest_that_fits"] + 35_000


@pytest.mark.parametrize("flags", [[], ["-q", "int8"], ["-q", "int4"]])
def test_the_peak_of_a_real_model_is_within_a_tenth_of_its_plan(flags):
    flags = [
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        *flags,
        "--kv-cache-memory-bytes",
        "128MiB",
        "--max-model-len",
        2048,
    ]
    with Server(*flags) as server:
        prompts = [[first] * 60 for first in range(64)]
        server.post("/v1/completions", prompt=prompts, max_tokens=8, ignore_eos=True, logprobs=2, top_p=0.9)
        peak = server.peak_bytes()
    assert 0.9 <= peak / plan(*flags)["peak_bytes"] <= 1
