//! Gemma 1 to 3 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

pub const SANDWICH_NORMS: Names = &[("ffn_norm", "pre_feedforward_layernorm")];

pub const GEMMA: GgufFamily = GgufFamily {
    adds_one_to_norms: true,
    ..GgufFamily::new("gemma", "gemma")
};

pub const GEMMA2: GgufFamily = GgufFamily {
    layer_names: &[SANDWICH_NORMS],
    adds_one_to_norms: true,
    add_to_config: |config, keys| {
        if config.get("sliding_window").is_none() {
            config["sliding_window"] = 4096.into();
        }
        add_attention_scale(config, keys, 46)?;
        shared::add_sliding_layers(config, keys, 2)
    },
    ..GgufFamily::new("gemma2", "gemma2")
};

/// The first two are Ollama's spellings.
const GEMMA3_BASES: [(&str, &str); 3] = [
    ("rope.global.freq_base", "rope_theta"),
    ("rope.local.freq_base", "rope_local_base_freq"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];

pub const GEMMA3: GgufFamily = GgufFamily {
    name: "gemma3",
    model_type: "gemma3_text",
    add_to_config: |config, keys| {
        for (key, hf_key) in GEMMA3_BASES {
            if let Some(base) = keys.nonzero(key)? {
                config[hf_key] = base.into();
            }
        }
        add_attention_scale(config, keys, 62)?;
        shared::add_sliding_layers(config, keys, 6)
    },
    ..GEMMA2
};

/// GGUF has no key for this. It differs from the head size only in the 27B models, which are
/// recognized by their depth.
fn add_attention_scale(config: &mut Value, keys: &ArchMetadata, depth_of_27b: usize) -> Result<()> {
    config["query_pre_attn_scalar"] = if keys.num_layers == depth_of_27b {
        (keys.size("embedding_length")? / keys.size("attention.head_count")?).into()
    } else {
        config["head_dim"].clone()
    };
    Ok(())
}
