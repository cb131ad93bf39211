"""Command lines on which vLLM has failed for real users."""

import json

import pytest

from helpers import formats, tiny
from helpers.harness import Server, plan, refusal, run
from helpers.vllm_commands import GEMMA_FLAGS

SMOOTHQUANT = {"quant_method": "torchao", "quant_type": {"default": {"_type": "SmoothQuantConfig", "base": "Int8"}}}


def shape(folder, kind, hidden, inner, layers, heads, kv, vocabulary, length, **more):
    config = {"model_type": kind, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv, "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": length} | more))
    return folder


def test_a_quantization_that_was_declared_and_never_applied(tmp_path):
    tiny.write(tmp_path, tiny.CONFIG | {"quantization_config": SMOOTHQUANT})
    flags = "--num_prompts 8 --input_len 448 --output_len 32 --max_model_len 480 --dtype bfloat16"
    result = run("bench", "throughput", "--model", tmp_path, *flags.split())
    assert "Total num output tokens:  256" in result.stdout
    assert (
        "warning: config.json declares torchao SmoothQuantConfig quantization, but it was never applied"
        in result.stderr
    )


def test_a_benchmark_on_several_ranks_runs_twice(model, tmp_path):
    def was_cached(**env):
        flags = "-tp 2 -q int8 --num-prompts 4 --input-len 64 --output-len 8"
        env |= {"TOKENMILL_CACHE_DIR": str(tmp_path)}
        return "from the cache" in run("bench", "throughput", "--model", model, *flags.split(), env=env).stderr

    assert [was_cached(), was_cached(), was_cached(VLLM_DISABLE_COMPILE_CACHE="1")] == [False, True, False]


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_fp8_gemma_without_kv_scales_starts(tmp_path, cache):
    def more_norms(tensors):
        names = [
            f"model.layers.{layer}.{side}_feedforward_layernorm.weight" for layer in "01" for side in ("pre", "post")
        ]
        return dict.fromkeys(names, tensors["model.norm.weight"])

    formats.write(tmp_path, [formats.fp8], edit=more_norms)
    config = {
        "model_type": "gemma2",
        "architectures": None,
        "head_dim": 16,
        "quantization_config": {"quant_method": "fp8"},
    }
    tiny.write(tmp_path, tiny.CONFIG | config, {})
    with Server("--model", tmp_path, *GEMMA_FLAGS, "--kv-cache-dtype", cache) as server:
        assert server.post("/v1/completions", prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_fp8_gemma_27b_fits_two_24_gb_gpus(tmp_path):
    shape(
        tmp_path,
        "gemma2",
        4608,
        36864,
        46,
        32,
        16,
        256000,
        8192,
        head_dim=128,
        quantization_config={"quant_method": "fp8"},
    )
    report = plan("--model", tmp_path, *GEMMA_FLAGS, "--device", "cuda", "--device-memory", "24GB")
    assert report["fits"] and report["max_model_len"] == 8192 and report["peak_bytes"] <= 24e9


def test_awq_14b_on_two_12_gb_gpus(tmp_path):
    shape(tmp_path, "qwen2", 5120, 13824, 48, 40, 8, 152064, 131072, quantization_config={"quant_method": "awq"})
    flags = [tmp_path, *"-tp 2 --device cuda --device-memory 12GiB,11.3GiB --max-model-len 57344".split()]
    report = plan(*flags)
    assert not report["fits"] and "no rope scaling" in report["max_model_len_source"]
    assert len(report["ranks"]) == 2
    for rank in report["ranks"]:
        assert (rank["kv_bytes_per_token"], rank["kv_cache_bytes"]) == (98304, 5.25 * 2**30)
        assert rank["weights_bytes"] / 2**30 == pytest.approx(4.7, abs=0.05)
    assert len(report["remedies"]) >= 4 and all(plan(*flags, *remedy.split())["fits"] for remedy in report["remedies"])


def test_awq_that_does_not_fit_is_refused_before_a_weight_is_read(tmp_path):
    # Reading this tensor would fail in another way.
    name = "model.layers.0.self_attn.q_proj.scales"
    quantization = {"quant_method": "awq", "group_size": 64}
    formats.write(tmp_path, [formats.awq], quantization, lambda tensors: {name: tensors[name] * float("inf")})
    flags = [tmp_path, "-tp", 2, "--max-model-len", 448, "--kv-cache-memory-bytes", "40KiB", "--port", 0]
    message = refusal("serve", *flags)
    assert "--max-model-len 320" in message and name not in message
