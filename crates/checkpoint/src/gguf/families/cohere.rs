//! Cohere's Command in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;

pub const COMMAND_R: GgufFamily = GgufFamily {
    add_to_config,
    ..GgufFamily::new("command-r", "cohere")
};

pub const COHERE2: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        config["sliding_window"] = keys.size("attention.sliding_window")?.into();
        shared::add_sliding_layers(config, keys, 4)?;
        add_to_config(config, keys)
    },
    ..GgufFamily::new("cohere2", "cohere2")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["logit_scale"] = keys.nonzero("logit_scale")?.unwrap_or(1.0).into();
    config["use_qk_norm"] = keys.has("attn_q_norm.weight").into();
    Ok(())
}

pub const COHERE2_MOE: GgufFamily = GgufFamily {
    add_to_config: add_moe,
    ..GgufFamily::new("cohere2moe", "cohere2_moe")
};

fn add_moe(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_experts(config, keys);
    config["prefix_dense_intermediate_size"] = keys.rows("ffn_up.weight").into();
    config["intermediate_size"] = config["moe_intermediate_size"].clone();
    config["num_shared_experts"] = shared::num_shared_experts(config, keys, "intermediate_size");
    config["norm_topk_prob"] = keys.get("expert_weights_norm")?.unwrap_or(false).into();
    if keys.nonzero("expert_gating_func")? != Some(shared::SOFTMAX) {
        keys.expect("expert_gating_func", shared::SIGMOID)?;
        config["expert_selection_fn"] = "sigmoid".into();
    }
    config["sliding_window"] = keys.size("attention.sliding_window")?.into();
    shared::add_sliding_layers_after_full(config, keys)?;
    add_to_config(config, keys)
}
