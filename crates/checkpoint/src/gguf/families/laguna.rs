//! Laguna in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::rope;

pub const LAGUNA: GgufFamily = GgufFamily {
    layer_names: &[&[("attn_gate", "self_attn.g_proj")]],
    add_to_config,
    ..GgufFamily::new("laguna", "laguna")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    keys.expect("expert_gating_func", shared::SIGMOID)?;
    keys.expect("expert_group_count", 1.0)?;
    shared::add_grouped_experts(config, keys)?;
    config["moe_routed_scaling_factor"] = config["routed_scaling_factor"].take();
    config["shared_expert_intermediate_size"] = shared::shared_expert_size(keys).into();
    config["num_attention_heads_per_layer"] = keys.raw("attention.head_count").cloned().into();
    let is_per_head = keys.rows("attn_gate.weight").map(|rows| rows as u64)
        <= config["num_attention_heads"].as_u64();
    config["gating"] = if is_per_head {
        "per-head"
    } else {
        "per-element"
    }
    .into();

    shared::add_sliding_layers_after_full(config, keys)?;
    rope::add_sliding(config, keys)?;
    let mut sliding = config["rope_parameters"]["sliding_attention"].take();
    if let Some(rotary_dim) = keys.get("rope.dimension_count_swa")? {
        let head_dim = keys.size("attention.key_length")?;
        sliding["partial_rotary_factor"] = rope::partial_rotary_factor(rotary_dim, head_dim).into();
    }
    config["swa_rope_parameters"] = sliding;
    Ok(())
}
