//! Phi-1.5 to Phi-4 in GGUF.

use super::{GgufFamily, shared};

pub const PHI2: GgufFamily = GgufFamily {
    names: &[("output_norm", "model.final_layernorm")],
    layer_names: &[&[
        ("attn_output", "self_attn.dense"),
        ("ffn_up", "mlp.fc1"),
        ("ffn_down", "mlp.fc2"),
    ]],
    add_to_config: |config, keys| {
        // The converter assumes four times the hidden size.
        config["intermediate_size"] = keys.rows("ffn_up.weight").into();
        shared::default_to_full_rope(config);
        Ok(())
    },
    ..GgufFamily::new("phi2", "phi")
};

pub const PHI3: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("attn_qkv", "self_attn.qkv_proj"),
        ("ffn_up", "mlp.gate_up_proj"),
    ]],
    ..GgufFamily::new("phi3", "phi3")
};
