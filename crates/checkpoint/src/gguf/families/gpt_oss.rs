//! gpt-oss in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::rope;

pub const GPT_OSS: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("attn_sinks.weight", "self_attn.sinks"),
        ("ffn_gate_inp", "mlp.router"),
    ]],
    add_to_config,
    ..GgufFamily::new("gpt-oss", "gpt_oss")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["intermediate_size"] = keys.size("expert_feed_forward_length")?.into();
    // This also keeps transformers' default YaRN from a file with no scaling. Files from before
    // there was a key for it are of models that do not truncate.
    let truncate = keys.get("rope.scaling.yarn_truncate")?.unwrap_or(false);
    rope::parameters(config)["truncate"] = truncate.into();
    shared::add_sliding_layers(config, keys, 2)
}
