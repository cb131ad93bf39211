//! Llama 4 in GGUF. Its chunks and its scale on queries have no keys, and take the released values.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const LAYER_NAMES: Names = &[
    ("ffn_gate", "feed_forward.gate_proj"),
    ("ffn_up", "feed_forward.up_proj"),
    ("ffn_down", "feed_forward.down_proj"),
    ("ffn_gate_inp", "feed_forward.router"),
    ("ffn_gate_exps", "feed_forward.experts.#.gate_proj"),
    ("ffn_up_exps", "feed_forward.experts.#.up_proj"),
    ("ffn_down_exps", "feed_forward.experts.#.down_proj"),
    ("ffn_gate_shexp", "feed_forward.shared_expert.gate_proj"),
    ("ffn_up_shexp", "feed_forward.shared_expert.up_proj"),
    ("ffn_down_shexp", "feed_forward.shared_expert.down_proj"),
];

pub const LLAMA4: GgufFamily = GgufFamily {
    layer_names: &[LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("llama4", "llama4_text")
};

/// Maverick has no QK-norm, and is recognized by its experts.
const EXPERTS_OF_MAVERICK: usize = 128;

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let key = "attention.sliding_window";
    if keys.raw(key).is_some() {
        return Err(keys.invalid(key, "absent: only chunked attention is supported here"));
    }
    shared::add_experts(config, keys);
    config["intermediate_size_mlp"] = config["intermediate_size"].take();
    config["intermediate_size"] = config["moe_intermediate_size"].take();
    config["no_rope_layers"] = keys.flags("attention.rope_pattern")?.into();
    config["use_qk_norm"] = (keys.size("expert_count")? != EXPERTS_OF_MAVERICK).into();
    Ok(())
}
