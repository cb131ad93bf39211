//! Falcon-H1 in GGUF. The converter has put the multipliers into the weights.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, granite, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const MLP: Names = &[
    ("ffn_norm", "pre_ff_layernorm.weight"),
    ("ffn_norm.weight", "pre_ff_layernorm.weight"),
    ("ffn_gate", "feed_forward.gate_proj"),
    ("ffn_up", "feed_forward.up_proj"),
    ("ffn_down", "feed_forward.down_proj"),
];

pub const FALCON_H1: GgufFamily = GgufFamily {
    names: &[("output_norm", "model.final_layernorm")],
    layer_names: &[granite::MAMBA, MLP],
    add_to_config,
    ..GgufFamily::new("falcon-h1", "falcon_h1")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &granite::MAMBA_SIZES)?;
    config["mamba_d_ssm"] = keys.size("ssm.inner_size")?.into();
    config["mamba_conv_bias"] = keys.has("ssm_conv1d.bias").into();
    config["mamba_rms_norm"] = keys.has("ssm_norm.weight").into();
    config["mamba_norm_before_gate"] = false.into();
    config["multipliers_are_in_weights"] = true.into();
    Ok(())
}
