//! Step 3.5 and Step 3.7 in GGUF.

use ops::Result;
use serde_json::{Value, json};

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::rope;

const LAYER_NAMES: Names = &[
    ("attn_gate", "self_attn.g_proj"),
    ("ffn_gate_inp", "moe.gate"),
    ("exp_probs_b.bias", "moe.router_bias"),
    ("ffn_gate_exps", "moe.experts.#.gate_proj"),
    ("ffn_up_exps", "moe.experts.#.up_proj"),
    ("ffn_down_exps", "moe.experts.#.down_proj"),
    ("ffn_gate_shexp", "share_expert.gate_proj"),
    ("ffn_up_shexp", "share_expert.up_proj"),
    ("ffn_down_shexp", "share_expert.down_proj"),
];

pub const STEP35: GgufFamily = GgufFamily {
    layer_names: &[LAYER_NAMES],
    adds_one_to_norms: true,
    add_to_config,
    ..GgufFamily::new("step35", "step3p5")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sliding_layers(config, keys, 1)?;
    let [sliding, full] = shared::by_layer_type(keys, "attention.head_count")?;
    config["num_attention_heads"] = full;
    config["num_sliding_attention_heads"] = sliding;
    config["use_head_wise_attn_gate"] = keys.has("attn_gate.weight").into();

    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_experts(config, keys);
    config["moe_num_experts"] = config["num_local_experts"].take();
    config["share_expert_dim"] = shared::shared_expert_size(keys).into();
    config["norm_expert_weight"] = keys.get::<bool>("expert_weights_norm")?.into();
    config["moe_router_scaling_factor"] = keys.nonzero("expert_weights_scale")?.into();
    config["swiglu_limits"] = keys.raw("swiglu_clamp_exp").cloned().into();
    config["swiglu_limits_shared"] = keys.raw("swiglu_clamp_shexp").cloned().into();
    add_ropes(config, keys)
}

/// Full attention rotates half of a head, and only it has divisors, which are padded to a whole one.
fn add_ropes(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let head_dim = keys.size("attention.key_length")?;
    keys.expect("rope.dimension_count", head_dim as f64)?;
    rope::add_sliding(config, keys)?;
    config["rope_parameters"]["full_attention"] = json!({"partial_rotary_factor": 0.5});
    if let Some(divisors) = config["rope_frequency_divisors"].as_array_mut() {
        let unscaled = vec![1.0; divisors.len().min(head_dim / 2)];
        divisors.truncate(head_dim / 4);
        config["rope_parameters"]["sliding_attention"]["rope_frequency_divisors"] = unscaled.into();
    }
    Ok(())
}
