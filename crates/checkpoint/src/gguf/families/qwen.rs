//! Qwen2 and Qwen3 in GGUF, with experts or without, and the text side of their VL models.

use super::{GgufFamily, shared};
use crate::gguf::names::Names;

pub const SHARED_EXPERT: Names = &[
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
];

pub const QWEN2: GgufFamily = GgufFamily::new("qwen2", "qwen2");
pub const QWEN3: GgufFamily = GgufFamily::new("qwen3", "qwen3");

pub const QWEN2_MOE: GgufFamily = GgufFamily {
    layer_names: &[SHARED_EXPERT],
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        config["shared_expert_intermediate_size"] = shared::shared_expert_size(keys).into();
        config["qkv_bias"] = keys.has("attn_q.bias").into();
        config["norm_topk_prob"] = false.into();
        Ok(())
    },
    ..GgufFamily::new("qwen2moe", "qwen2_moe")
};

pub const QWEN3_MOE: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        Ok(())
    },
    ..GgufFamily::new("qwen3moe", "qwen3_moe")
};

pub const QWEN2_VL: GgufFamily = GgufFamily {
    add_to_config: |_, keys| shared::expect_text_rope(keys),
    ..GgufFamily::new("qwen2vl", "qwen2")
};

pub const QWEN3_VL: GgufFamily = GgufFamily {
    add_to_config: |_, keys| shared::expect_text_rope(keys),
    ..GgufFamily::new("qwen3vl", "qwen3")
};

pub const QWEN3_VL_MOE: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        shared::expect_text_rope(keys)
    },
    ..GgufFamily::new("qwen3vlmoe", "qwen3_moe")
};
