//! Ling 3 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek2, kimi_linear, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names;
use crate::gguf::names::Names;
use crate::tensor::StoredAs;

/// Its gates have full rank.
const GATES: Names = &[
    ("ssm_f_a", "self_attn.f_proj"),
    ("ssm_g_a", "self_attn.g_proj"),
    ("attn_gate", "self_attn.g_proj"),
];

pub const BAILING_MOE3: GgufFamily = GgufFamily {
    layer_names: &[GATES, deepseek2::MLA, kimi_linear::DELTA_ATTENTION],
    add_to_config,
    restore: |_, mut tensor| {
        if names::module(&tensor.name) == "ssm_a" {
            tensor.stored_as = StoredAs::Exp;
        }
        Ok(vec![tensor])
    },
    ..GgufFamily::new("bailingmoe3", "bailing_hybrid")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    kimi_linear::add_hybrid(config, keys)?;
    config["kda_safe_gate"] = keys.get::<bool>("kda.safe_gate")?.into();
    config["kda_lower_bound"] = keys.get::<f64>("kda.gate_lower_bound")?.into();
    let shared_size = keys.rows("ffn_up_shexp.weight");
    config["n_shared_experts"] = u8::from(shared_size.is_some()).into();
    config["moe_shared_expert_intermediate_size"] = shared_size.into();
    config["swiglu_limits"] = keys.by_layer("swiglu_clamp_exp")?.into();
    config["swiglu_limits_shared"] = keys.by_layer("swiglu_clamp_shexp")?.into();
    shared::expect_text_rope(keys)
}
