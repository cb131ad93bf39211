"""Options, defaults and released layouts of the families in helpers/hybrids.py, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import hybrids, tiny
from helpers.harness import Server, plan, refusal
from helpers.hf_models import hf_scores

NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
NGRAMS |= {"eos_token_id": tiny.TOKENS[9]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "clamped experts, and all of RoPE": (
        "bailing_hybrid",
        {"expert_swiglu_limit_list": [0, 0.5], "share_expert_swiglu_limit_list": [0, 0.3]}
        | {"partial_rotary_factor": 0.5},
    ),
    "keys that mean nothing here": (
        "deepseek_v32",
        {"mlp_bias": True, "rope_interleave": False, "n_shared_experts": 0, "index_topk": 100},
    ),
    "no shared MLP": ("granitemoehybrid", {"shared_intermediate_size": 0}),
    "no biases": ("jamba", {"attention_bias": True}),
    "default layers and RoPE": ("lfm3", {"rms_norm_eps": 0.01}),
    "partial RoPE unless scaled": (
        "mimo_v2_flash",
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 99}}},
    ),
    "no rotary_dim": ("minimax_m3_vl_text", {"rotary_dim": 64, "index_topk_blocks": 16}),
    "limited time steps": ("nemotron_h", {"time_step_limit": [0.1, 0.3]}),
    "no experts": ("qwen3_next", {"num_experts": 0}),
    "experts in every layer": ("qwen3_5_moe_text", {"mlp_only_layers": [0]}),
    "default indexer": ("qwen4_text", {}),
}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def assert_serves(folder, model, tolerance=0.01):
    with Server(folder, "--max-num-batched-tokens", 27, "-tp", 2) as server:
        assert tiny.error(server.scores(tiny.TOKENS), hf_scores(model)) < tolerance
        assert "warning" not in server.log()


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_transformers_logprobs(name, tmp_path):
    family, settings = VARIANTS[name]
    assert_serves(tmp_path, hybrids.save(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bailing_hybrid", "gated_attention_proj_granularity_type", "element_wise"),
        ("qwen3_next", "hidden_act", "gelu"),
        ("qwen3_next", "attn_output_gate", False),
        ("step3p7", "moe_router_activation", "softmax"),
    ],
)
def test_what_is_not_implemented_is_refused(family, key, value, tmp_path):
    hybrids.write_config(tiny.write(tmp_path, tensors={}), family, **{key: value})
    assert f"{key} is {json.dumps(value)}, but must be" in refusal("plan", tmp_path)


def fp8(weight):
    """Random codes and block scales in place of a matrix or a stack, and the weight that they stand for."""
    *stack, rows, columns = weight.shape
    codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-5, -2, (*stack, -(-rows // 32), -(-columns // 32)))
    expanded = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)[..., :rows, :columns]
    return codes, scales, codes.float() * expanded


def fp4(weight, scales):
    """The same for FP4, with these scales for the groups of each row."""
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    values = E2M1[codes.long()] * scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    return codes[:, ::2] | codes[:, 1::2] << 4, values


def requantize(folder, model, convert):
    """Stores the tensors that `convert(name, weight)` gives, and returns a model with the weights that it gives."""
    path = folder / "model.safetensors"
    stored = {}
    plain = {}
    for name, weight in load_file(path).items():
        tensors, plain[name] = convert(name, weight) or ({name: weight}, weight)
        stored |= tensors
    assert stored.keys() != plain.keys()
    save_file(plain, path)
    dequantized = type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    path.unlink()
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, path)
    return dequantized


@pytest.mark.parametrize("experts", ["mxfp4", "nvfp4"])
def test_deepseek_v4_has_fp4_experts_beside_fp8(experts, tmp_path):
    def convert(name, weight):
        module = name.removesuffix(".weight")
        if ".experts." in name and experts == "mxfp4":
            scales = 2.0 ** torch.randint(-6, -3, (len(weight), weight.shape[1] // 32))
            codes, values = fp4(weight, scales)
            return {name: codes.view(torch.int8), f"{module}.scale": scales.to(torch.float8_e8m0fnu)}, values
        if ".experts." in name:
            scales = (1 + torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
            codes, values = fp4(weight, scales.float() * 0.03)
            return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(0.03)}, values
        if module.endswith(("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3")):
            codes, scales, values = fp8(weight)
            return {name: codes, f"{module}.scale": scales.to(torch.float8_e8m0fnu)}, values
        return None

    # No rounding can change which experts or keys are chosen.
    settings = {"index_topk": 100, "num_hash_layers": 2}
    model = requantize(tmp_path, hybrids.save(tmp_path, "deepseek_v4", **settings), convert)
    tensors = load_file(tmp_path / "model.safetensors")
    released = {name.removeprefix("model."): tensor.clone() for name, tensor in tensors.items()}
    save_file(released, tmp_path / "model.safetensors")
    quantization = FP8 | {"scale_fmt": "ue8m0"}
    if experts == "nvfp4":
        quantization |= {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "ignore": ["*.attn.*"]}
    hybrids.write_config(tmp_path, "deepseek_v4", **settings, expert_dtype="fp4", quantization_config=quantization)
    # FP4 weights get int8 activations.
    assert_serves(tmp_path, model, 0.02)

    # The config alone says that the experts have 4 bits.
    (tmp_path / "model.safetensors").unlink()
    in_fp4 = plan(tmp_path)["ranks"][0]["weights_bytes"]
    hybrids.write_config(tmp_path, "deepseek_v4", **settings, quantization_config=FP8)
    assert in_fp4 < plan(tmp_path)["ranks"][0]["weights_bytes"]


@pytest.mark.parametrize("is_fused", [False, True])
def test_mimo_was_quantized_in_a_shard_for_each_kv_head(is_fused, tmp_path):
    model = hybrids.save(tmp_path, "mimo_v2_flash")
    tensors = load_file(tmp_path / "model.safetensors")
    for layer in range(2):
        prefix = f"model.layers.{layer}.self_attn"
        names = [f"{prefix}.{letter}_proj.weight" for letter in ("qkv" if is_fused else "k")]
        shards = [model.get_parameter(name).data.unflatten(0, (2, -1)) for name in names]
        codes, scales, values = fp8(torch.cat(shards, 1))
        for name, shard, part in zip(names, shards, values.split([shard.shape[1] for shard in shards], 1)):
            shard.copy_(part)
            del tensors[name]
        weight = f"{prefix}.qkv_proj.weight" if is_fused else names[0]
        tensors |= {weight: codes.flatten(0, 1), f"{weight}_scale_inv": scales.flatten(0, 1)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    v2_5 = {"model_type": "mimo_v2", "architectures": ["MiMoV2ForCausalLM"], "attention_projection_layout": "fused_qkv"}
    hybrids.write_config(tmp_path, "mimo_v2_flash", quantization_config=FP8, **(v2_5 if is_fused else {}))
    assert_serves(tmp_path, model)


def test_steps_experts_are_stacks_of_fp8(tmp_path):
    def convert(name, weight):
        if ".moe." not in name or weight.dim() != 3:
            return None
        codes, scales, values = fp8(weight)
        return {name: codes, f"{name}_scale_inv": scales}, values

    model = requantize(tmp_path, hybrids.save(tmp_path, "step3p7"), convert)
    hybrids.write_config(tmp_path, "step3p7", quantization_config=FP8)
    assert_serves(tmp_path, model)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_qwens_experts_are_stacks_of_fp8(is_transposed, tmp_path):
    settings = {"moe_intermediate_size": 96}
    model = hybrids.save(tmp_path, "qwen3_5_moe_text", **settings)
    tensors = {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight
        if ".experts." in name:
            codes, scales, values = fp8(weight)
            weight.copy_(values)
            for key, tensor in {name: codes, f"{name}_scale_inv": scales}.items():
                tensors[key] = tensor.mT.contiguous() if is_transposed else tensor
    save_file(tensors, tmp_path / "model.safetensors")
    hybrids.write_config(tmp_path, "qwen3_5_moe_text", **settings, quantization_config=FP8)
    assert_serves(tmp_path, model)


def test_the_shards_of_an_fp8_table_of_ngrams_share_a_scale(tmp_path):
    def convert(name, weight):
        table, is_shard, _ = name.partition(".shard_")
        codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
        return is_shard and ({name: codes, f"{table}.weight_scale": torch.tensor([0.1])}, codes.float() * 0.1)

    model = requantize(tmp_path, hybrids.save(tmp_path, "qwen4_moe_text", **NGRAMS), convert)
    hybrids.write_config(tmp_path, "qwen4_moe_text", **NGRAMS, quantization_config={"quant_method": "fp8"})
    assert_serves(tmp_path, model)


def test_mxfp8_has_exponents_for_scales(tmp_path):
    def convert(name, weight):
        if not name.endswith("self_attn.o_proj.weight"):
            return None
        codes = torch.randn(weight.shape).to(torch.float8_e4m3fn)
        exponents = torch.randint(122, 125, (len(weight), weight.shape[1] // 32))
        values = codes.float() * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
        return {name: codes, f"{name}_scale_inv": exponents.to(torch.uint8)}, values

    model = requantize(tmp_path, hybrids.save(tmp_path, "qwen3_next"), convert)
    hybrids.write_config(tmp_path, "qwen3_next", quantization_config={"quant_method": "mxfp8"})
    assert_serves(tmp_path, model)


def test_lings_own_class_has_mla_after_its_last_whole_group(tmp_path):
    settings = {"num_hidden_layers": 3, "mlp_layer_types": 3 * ["dense"]}
    layer_types = ["linear_attention", "full_attention", "full_attention"]
    model = hybrids.save(tmp_path, "bailing_hybrid", **settings, layer_types=layer_types)
    hybrids.write_config(tmp_path, "bailing_hybrid", **settings, architectures=["BailingMoeV3ForCausalLM"])
    assert_serves(tmp_path, model)
