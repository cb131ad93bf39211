"""Small configs of the families with recurrent layers, MLA or sparse attention, and transformers' models of them."""

import json

import torch
import transformers

from helpers import tiny
from helpers.hf_models import SHAPE, randomized

MLA = {"num_key_value_heads": 4, "kv_lora_rank": 36, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
MLA |= {"q_lora_rank": 40, "mlp_layer_types": ["dense", "sparse"]}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
# With few heads, many keys would tie at a score of 0.
INDEXER = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 24}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 12}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24}
QWEN4 = DELTA | {"hc_lowrank": 12}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}

# By `model_type`: the class, and the settings beyond SHAPE.
FAMILIES = {
    "bailing_hybrid": (
        "BailingHybridForCausalLM",
        MLA | EXPERTS | {"num_experts": 4, "n_group": 1, "topk_group": 1, "layer_group_size": 2},
    ),
    "deepseek_v32": ("DeepseekV32ForCausalLM", MLA | GROUPED | INDEXER | {"head_dim": 8}),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        EXPERTS
        | INDEXER
        | {"n_routed_experts": 4, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 32}
        | {"qk_rope_head_dim": 8, "q_lora_rank": 40, "o_groups": 2, "o_lora_rank": 16, "num_hash_layers": 1}
        | {"compress_ratios": [4, 128], "sliding_window": 8, "index_topk": 6},
    ),
    "glm_moe_dsa": (
        "GlmMoeDsaForCausalLM",
        MLA | GROUPED | INDEXER | {"head_dim": 8, "indexer_types": ["full", "shared"]},
    ),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        MLA
        | GROUPED
        | INDEXER
        | {"qk_rope_head_dim": 0, "index_kpool": 3, "linear_num_heads": 2, "linear_head_dim": 16}
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16, "head_dim": 16},
    ),
    "jamba": ("JambaForCausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4}),
    "lfm3": ("Lfm3ForCausalLM", {"sliding_window": 20, "num_hidden_layers": 5}),
    "mimo_v2_flash": ("MiMoV2FlashForCausalLM", GROUPED | {"v_head_dim": 16, "sliding_window": 20}),
    "minimax_m3_vl_text": (
        "MiniMaxM3VLForCausalLM",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 24}
        | {"layer_types": 2 * ["indexed_attention"], "index_n_heads": 2, "index_head_dim": 24}
        | {"index_block_size": 5, "index_topk_blocks": 5},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 16},
    ),
    "qwen3_next": ("Qwen3NextForCausalLM", DELTA | QWEN_EXPERTS),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", DELTA | QWEN_EXPERTS),
    "qwen4_text": ("Qwen4ForCausalLM", QWEN4),
    "qwen4_moe_text": ("Qwen4MoeForCausalLM", QWEN4 | QWEN_EXPERTS),
    "step3p7": (
        "Step3p7ForConditionalGeneration",
        EXPERTS | {"moe_num_experts": 4, "share_expert_dim": 24, "moe_layer_freq": [1, 0], "sliding_window": 20},
    ),
}
TOWERS = {
    "glm5_next": TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "projection_intermediate_size": 16},
    "step3p7": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16},
}


def write_config(folder, family, **changes):
    """The config has only these keys, so that every other one takes its default."""
    architecture, settings = FAMILIES[family]
    config = SHAPE | settings | changes
    if family in TOWERS:
        config = {"text_config": config, "vision_config": TOWERS[family]}
    (folder / "config.json").write_text(json.dumps({"model_type": family, "architectures": [architecture]} | config))


def save(folder, family, **changes):
    """Saves a random model with the config of `write_config`, and returns it."""
    write_config(tiny.write(folder, tensors={}), family, **changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, FAMILIES[family][0])
    model = randomized(model_class._from_config(config, dtype=torch.float32, experts_implementation="eager"))
    model.save_pretrained(folder)
    write_config(folder, family, **changes)
    return model
