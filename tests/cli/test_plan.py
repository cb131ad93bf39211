"""The memory plan, against what a server then takes."""

import json
import sys
import time

import pytest

from helpers import tiny
from helpers.harness import Server, plan, refusal, run

#: 125 MB at 16 bits, and 8 KiB of KV cache a token.
MEDIUM = tiny.CONFIG | {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8, "vocab_size": 8000}
MEDIUM |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 32768}


@pytest.fixture
def medium(tmp_path):
    return [tiny.write(tmp_path, MEDIUM, {}), "--load-format", "dummy"]


def test_a_length_that_was_not_asked_for_shrinks(medium):
    report = plan(*medium, "--memory-limit", "300MiB")
    assert report["fits"] and 0 < report["max_model_len"] < 32768 and report["peak_bytes"] <= 300 << 20
    assert not plan(*medium, "--memory-limit", "300MiB", "--max-model-len", report["max_model_len"] + 1)["fits"]
    with Server(*medium, "--memory-limit", "300MiB", "--max-model-len", "auto") as server:
        assert json.load(server.send("/v1/models"))["data"][0]["max_model_len"] == report["max_model_len"]
        assert "the context is cut" in server.log()


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        (
            "--memory-limit 400MiB --max-model-len 32768",
            "--max-model-len --kv-cache-dtype --quantization --memory-limit",
        ),
        (
            "--kv-cache-memory-bytes 1MiB --max-model-len 200",
            "--max-model-len --kv-cache-dtype --kv-cache-memory-bytes",
        ),
        ("--memory-limit 120MiB --max-model-len 32768", "--quantization --max-model-len"),
    ],
)
def test_a_length_that_was_asked_for_is_refused_with_changes_that_fit(medium, flags, offered):
    message = refusal("serve", *medium, *flags.split(), "--port", 0)
    remedies = plan(*medium, *flags.split())["remedies"]
    assert set(offered.split()) <= set(" ".join(remedies).split())
    for remedy in remedies:
        assert remedy in message and plan(*medium, *flags.split(), *remedy.split())["fits"]


def test_rope_scaling_from_flags_lengthens_the_context(model):
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in refusal("plan", model, "--max-model-len", "1K")
    assert "warning" in run("plan", model, "--max-model-len", "1K", env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}).stderr
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for flags in [("--rope-scaling", json.dumps(yarn)), ("--hf-overrides", json.dumps({"rope_parameters": yarn}))]:
        report = plan(model, *flags)
        assert report["max_model_len"] == 2048 and "yarn" in report["max_model_len_source"]


@pytest.mark.parametrize("method", ["int8", "int6", "int5", "int4", "int3", "int2"])
def test_the_widest_quantization_that_fits_is_offered(medium, method):
    flags = [*medium, "--max-model-len", 64, "--kv-cache-memory-bytes", "4MiB"]
    limit = plan(*flags, "-q", method, "--memory-limit", "1GiB")["peak_bytes"] + (1 << 18)
    flags += ["--memory-limit", limit]
    assert [remedy for remedy in plan(*flags)["remedies"] if remedy.count("--") == 1 and "int" in remedy] == [
        f"--quantization {method}"
    ]
    assert ("loses much" in refusal("serve", *flags, "--port", 0)) == (method in ("int3", "int2"))


def test_any_number_of_ranks_up_to_the_heads(model, server):
    for ranks in range(2, 7):
        with Server(model, "-tp", ranks) as shared:
            assert shared.scores(tiny.TOKENS) == server.scores(tiny.TOKENS)
    assert "6 attention heads" in refusal("plan", model, "-tp", 7)


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ({"model_type": "apertus", "hidden_act": "xielu"}, "xIELU"),
        ({"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_a_layer_with_no_gpu_kernel_is_refused_by_name(config, layer, tmp_path):
    model = [tiny.write(tmp_path, tiny.CONFIG | config | {"architectures": []}, {}), "--load-format", "dummy"]
    assert plan(*model, "--device", "cpu")["fits"]
    assert layer in refusal("plan", *model, "--device", "cuda", "--device-memory", "8GiB")


def test_an_int8_cache_is_counted_with_its_scales(medium):
    def token_bytes(dtype):
        return plan(*medium, "--kv-cache-dtype", dtype)["ranks"][0]["kv_bytes_per_token"]

    keys_and_values = 2 * 8 * 4
    assert token_bytes("auto") == token_bytes("bfloat16") == keys_and_values * 64 * 2
    assert token_bytes("int8_per_token_head") == keys_and_values * (64 + 4)


def test_an_int8_cache_is_refused_on_a_gpu_and_for_mla(medium, tmp_path):
    int8 = ["--kv-cache-dtype", "int8_per_token_head"]
    assert "no GPU kernel" in refusal("plan", *medium, *int8, "--device", "cuda", "--device-memory", "8GiB")
    mla = {"model_type": "deepseek_v3", "architectures": [], "num_key_value_heads": 6, "first_k_dense_replace": 2}
    (tmp_path / "mla").mkdir()
    model = [tiny.write(tmp_path / "mla", tiny.CONFIG | mla, {}), "--load-format", "dummy"]
    assert "has MLA" in refusal("plan", *model, *int8)


def test_offload(medium):
    gpus = ["--device", "cuda", "--device-memory", "2GiB"]
    [whole], [part] = (plan(*medium, *gpus, "--cpu-offload-gb", size)["ranks"] for size in (0, 0.05))
    assert part["weights_bytes"] + part["offloaded_bytes"] == whole["weights_bytes"]
    assert 0.045 < part["offloaded_bytes"] / 2**30 <= 0.05
    assert "no effect" in run("plan", *medium, "--cpu-offload-gb", 1).stderr
    assert "NVIDIA's driver" in refusal("serve", *medium, *gpus, "--port", 0, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("flags", [[], ["-q", "int8"], ["-q", "int4", "-tp", 2]])
@pytest.mark.serial
def test_the_peak_is_within_the_plan_and_near_it(medium, flags):
    flags = [*medium, *flags, "--kv-cache-memory-bytes", "64MiB", "--max-model-len", 256]
    with Server(*flags) as server:
        server.post("/v1/completions", prompt=[[first] * 5 for first in range(600)], max_tokens=1)
        server.post("/v1/completions", prompt=[[first] * 33 for first in range(600)], max_tokens=1)
        peak = server.peak_bytes()
    # The allowance for requests is most of what a model this small leaves unused.
    assert 0 <= plan(*flags)["peak_bytes"] - peak <= 40 << 20


MOE = MEDIUM | {"model_type": "qwen3_moe", "architectures": [], "num_experts_per_tok": 2, "moe_intermediate_size": 768}
GPUS = ["--device", "cuda", "--device-memory", "2GiB"]


@pytest.mark.parametrize("flags", [[], ["-tp", 5, "-pp", 2]])
def test_each_expert_counts_as_it_is_stored(flags, tmp_path):
    def weights_bytes(*ignored):
        config = MOE | {"num_experts": 4, "quantization_config": {"quant_method": "fp8", "ignored_layers": ignored}}
        report = plan(tiny.write(tmp_path, config, {}), *GPUS, *flags)
        return sum(rank["weights_bytes"] for rank in report["ranks"])

    quantized = weights_bytes()
    added = weights_bytes("model.layers.6.mlp.experts.2") - quantized
    assert added > 0
    assert weights_bytes("experts.1") - quantized == MOE["num_hidden_layers"] * added


@pytest.mark.serial
def test_a_model_of_very_many_experts_is_planned_quickly(tmp_path):
    ignored = [f"model.layers.{layer}.mlp.experts.{expert}.down_proj" for layer in range(60) for expert in range(100)]
    config = MOE | {"num_hidden_layers": 60, "num_experts": 256, "num_attention_heads": 64, "head_dim": 64}
    config["quantization_config"] = {"quant_method": "fp8", "ignored_layers": ignored}
    folder = tiny.write(tmp_path, config, {})
    start = time.monotonic()
    report = plan(folder, "--device", "cuda", "--device-memory", "4GiB")
    assert time.monotonic() - start < 10
    assert not report["fits"] and any("--tensor-parallel-size" in remedy for remedy in report["remedies"])
