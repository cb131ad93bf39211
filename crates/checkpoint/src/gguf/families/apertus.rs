//! Apertus in GGUF, which has its activation's parameters in keys.

use ops::Result;
use serde_json::Value;

use super::GgufFamily;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::rope;

pub const APERTUS: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("attn_norm", "attention_layernorm"),
        ("ffn_norm", "feedforward_layernorm"),
    ]],
    add_to_config,
    ..GgufFamily::new("apertus", "apertus")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    for name in ["alpha_p", "alpha_n", "beta", "eps"] {
        // The converter leaves the architecture's prefix off.
        config[format!("xielu_{name}")] =
            keys.metadata.raw(&format!("xielu.{name}")).cloned().into();
    }
    rope::drop_default_scaling(config);
    Ok(())
}
