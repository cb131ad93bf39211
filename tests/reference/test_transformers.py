"""Families and their variants, against transformers itself. These need the packages in requirements.txt."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from helpers import tiny
from helpers.harness import Server, evaluate, refusal
from helpers.hf_models import SHAPE, hf_scores, randomized

GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
GATED_DELTA_NET |= {"linear_key_head_dim": 20, "linear_value_head_dim": 72}
MOE = {"num_experts": 5, "moe_intermediate_size": 40}
GEMMA = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 48}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 36, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "head_dim": 8}
MLA |= {"v_head_dim": 20, "first_k_dense_replace": 1, "n_routed_experts": 8, "moe_intermediate_size": 40}
MLA |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
MAMBA2 = {"mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 3, "ssm_state_size": 24, "time_step_min": 1e-9}
MAMBA2 |= {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 24, "num_hidden_layers": 4}
VARIANTS = {
    "recurrent": ("qwen3_5_text", GATED_DELTA_NET),
    "recurrent with experts": (
        "qwen3_5_moe_text",
        GATED_DELTA_NET | MOE | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    ),
    "shared keys": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 6, "layer_types": 3 * GEMMA["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 259, "use_double_wide_mlp": True},
    ),
    "tied values and experts": (
        "gemma4_text",
        GEMMA
        | MOE
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "sinks": ("gpt_oss", {"sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 2}),
    "latent": ("deepseek_v3", MLA | {"q_lora_rank": 40, "n_shared_experts": 2, "attention_bias": True}),
    "latent, plainly": (
        "deepseek_v3",
        MLA | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "parallel block": ("cohere2", {"sliding_window": 20, "sliding_window_pattern": 2, "attention_bias": True}),
    "norms across heads": ("olmo2", {"attention_bias": True}),
    "short convolution": (
        "lfm2",
        {"full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 4, "block_multiple_of": 8},
    ),
    "mamba2": ("nemotron_h", MAMBA2 | {"hybrid_override_pattern": "M-*E", "use_bias": True, "use_conv_bias": False}),
    "mamba2 with latent experts": (
        "nemotron_h",
        MAMBA2 | {"hybrid_override_pattern": "*MEM", "moe_latent_size": 36, "n_group": 2, "mlp_bias": True},
    ),
}


def save_variant(name, folder):
    family, settings = VARIANTS[name]
    model = randomized(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | settings))
    )
    model.save_pretrained(tiny.write(folder, tensors={}))
    return model


def assert_serves(folder, expected, *flags, **fields):
    with Server(folder, "--max-num-batched-tokens", 27, *flags) as server:
        assert tiny.error(server.scores(tiny.TOKENS, **fields), expected) < 0.01
        # Here only the last row is wanted of the last layers.
        body = {"max_tokens": 1, "logprobs": 0, "allowed_token_ids": tiny.TOKENS[-1:]}
        reply = server.post("/v1/completions", prompt=tiny.TOKENS[:-1], **body, **fields)
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected[-1:], abs=0.04)
        assert "warning" not in server.log()


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_transformers_logprobs(name, tmp_path):
    expected = hf_scores(save_variant(name, tmp_path))
    assert_serves(tmp_path, expected)
    assert_serves(tmp_path, expected, "-tp", 3)
    assert_serves(tmp_path, expected, "-pp", 2)
    if name == "shared keys":
        assert "at most 3: layers that share a KV cache" in refusal("plan", tmp_path, "-pp", 4)


def test_mxfp4_experts_are_what_transformers_unpacks(tmp_path):
    model = save_variant("sinks", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        model.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_serves(tmp_path, hf_scores(model))


def test_gemma_3_loads_from_within_its_wrapper(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=SHAPE | {"sliding_window": 20}, vision_config=tower, mm_tokens_per_image=4
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tiny.write(tmp_path, tensors={}))
    assert_serves(tmp_path, hf_scores(model))


@pytest.mark.parametrize(
    ("name", "modules"),
    [("recurrent", ["q_proj", "in_proj_qkv", "in_proj_b", "out_proj"]), ("latent", ["q_b_proj", "kv_a_proj_with_mqa"])],
)
def test_adapters_follow_rows_that_are_reordered(name, modules, tmp_path):
    model = save_variant(name, tmp_path / "base")
    matrices = {}
    for module, layer in model.named_modules():
        if module.rpartition(".")[2] in modules:
            down = torch.randn(4, layer.in_features) * 0.2
            up = torch.randn(layer.out_features, 4) * 0.2
            matrices |= {
                f"base_model.model.{module}.lora_{half}.weight": matrix for half, matrix in zip("AB", [down, up])
            }
            layer.weight.data += up @ down
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 4}')
    save_file(matrices, tmp_path / "adapter_model.safetensors")
    assert_serves(tmp_path / "base", hf_scores(model), "--lora-modules", f"tuned={tmp_path}", "-tp", 2, model="tuned")


def test_eval_carries_recurrent_states_from_step_to_step(tmp_path):
    model = save_variant("recurrent", tmp_path)
    text = "".join(np.random.default_rng(0).choice(list("abc"), 900))
    config = json.loads((tmp_path / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "page.txt").write_text(text)
    ours = evaluate(tmp_path, "--data", f"wikitext={tmp_path / 'page.txt'}")["samples"]["wikitext"][0]["logprob"]
    assert ours == pytest.approx(hf_scores(model, [tiny.BOS, *tiny.tokenizer().encode(text).ids]).sum(), rel=1e-4)
