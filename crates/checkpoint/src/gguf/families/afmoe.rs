//! Trinity in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;

pub const AFMOE: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("attn_gate", "self_attn.gate_proj"),
        ("ffn_norm", "pre_mlp_layernorm"),
        ("post_ffw_norm", "post_mlp_layernorm"),
        ("ffn_gate_inp", "mlp.router.gate"),
        ("exp_probs_b.bias", "mlp.expert_bias"),
    ]],
    add_to_config,
    ..GgufFamily::new("afmoe", "afmoe")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_grouped_experts(config, keys)?;
    config["num_shared_experts"] = config["n_shared_experts"].take();
    config["route_norm"] = keys.get::<bool>("expert_weights_norm")?.into();
    config["route_scale"] = config["routed_scaling_factor"].take();
    config["mup_enabled"] = true.into();
    config["sliding_window"] = keys.size("attention.sliding_window")?.into();
    shared::add_sliding_layers(config, keys, 4)
}
