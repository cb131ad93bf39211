"""Families that slice, scale, stack or rename their linear modules. This needs tests/reference/requirements.txt."""

import transformers
from safetensors.torch import load_file, save_file

from helpers import tiny
from helpers.hf_models import SHAPE, randomized

TEXT = SHAPE | {"head_dim": 32, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}
# Every token goes to every expert, so that rounding cannot change the routing.
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
MLA |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
INDEXER = {"index_n_heads": 2, "index_head_dim": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 4}
# The settings of the language model and, if it has a wrapper, of the vision encoder.
LAYOUTS = {
    "gpt_neox": ({"head_dim": 16}, None),
    "falcon_h1": (
        {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
        | {"ssm_multipliers": [0.5, 1.4, 0.8, 1.2, 0.7], "mlp_multipliers": [0.6, 1.4], "key_multiplier": 0.5},
        None,
    ),
    "jamba": (
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "head_dim": 16}
        | {"mamba_dt_rank": 32, "use_mamba_kernels": False},
        None,
    ),
    "granitemoe": (EXPERTS | {"head_dim": 16, "attention_multiplier": 0.2, "residual_multiplier": 0.7}, None),
    "llama4_text": (EXPERTS | {"intermediate_size_mlp": 96, "interleave_moe_layer_step": 2}, None),
    "deepseek_v4": (
        ROUTED
        | INDEXER
        | {"num_key_value_heads": 1, "q_lora_rank": 32, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 16}
        | {"compress_ratios": [0, 4], "num_hash_layers": 0, "sliding_window": 20},
        None,
    ),
    "glm5_next": (
        ROUTED
        | MLA
        | INDEXER
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
        | {"linear_attn_config": {"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4}},
        TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "projection_intermediate_size": 16},
    ),
    "kimi_k25": (
        ROUTED | MLA | {"model_type": "deepseek_v3", "qk_rope_head_dim": 8, "head_dim": 8},
        TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "pos_emb_height": 4, "pos_emb_width": 4},
    ),
    "minimax_m3_vl": (
        EXPERTS
        | {"dense_intermediate_size": 96, "shared_intermediate_size": 32, "moe_layer_freq": [0, 1]}
        | {"rotary_dim": 16, "partial_rotary_factor": 0.5},
        TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16},
    ),
    "qwen3_vl_moe": (
        {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}},
        TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
}


def save_layout(family, folder):
    text, vision = LAYOUTS[family]
    settings, auto = TEXT | text, transformers.AutoModelForCausalLM
    if vision:
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": False}
        settings |= {"projector_hidden_size": 16, "projection_hidden_size": 16}
        auto = transformers.AutoModelForImageTextToText
    model = randomized(auto.from_config(transformers.AutoConfig.for_model(family, **settings)))
    model.save_pretrained(tiny.write(folder, tensors={}))
    save_file(as_released(family, load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return model


def as_released(family, tensors):
    """Where save_pretrained() writes something else."""
    if family == "kimi_k25":
        return {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in tensors.items()}
    if family == "qwen3_vl_moe":
        return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}
    return tensors
