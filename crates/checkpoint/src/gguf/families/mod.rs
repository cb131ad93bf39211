//! GGUF's architectures, and what llama.cpp's converter does to each.

mod granite_hybrid;
mod lfm2;

use ops::{Result, error};
use serde_json::{Value, json};

use super::config::ArchMetadata;
use crate::Config;
use crate::tensor::Tensor;

pub struct GgufFamily {
    pub name: &'static str,
    pub model_type: &'static str,
    /// GGUF's names within a layer and transformers', where they differ from Llama's.
    pub layer_names: &'static [(&'static str, &'static str)],
    /// The final norm, likewise.
    pub final_norm: (&'static str, &'static str),
    /// Whether the rows of q and k are reordered for interleaved RoPE.
    pub permutes_qk: bool,
    /// Adds the keys that only this architecture has.
    pub add_to_config: fn(&mut Value, &ArchMetadata, &[Tensor]) -> Result<()>,
}

const GEMMA_NAMES: &[(&str, &str)] = &[("ffn_norm", "pre_feedforward_layernorm")];

const FAMILIES: [GgufFamily; 9] = [
    GgufFamily {
        permutes_qk: true,
        ..GgufFamily::new("llama", "llama")
    },
    GgufFamily::new("qwen2", "qwen2"),
    GgufFamily::new("qwen3", "qwen3"),
    GgufFamily::new("qwen3moe", "qwen3_moe"),
    GgufFamily {
        layer_names: GEMMA_NAMES,
        ..GgufFamily::new("gemma2", "gemma2")
    },
    GgufFamily {
        layer_names: GEMMA_NAMES,
        ..GgufFamily::new("gemma3", "gemma3_text")
    },
    GgufFamily {
        layer_names: &[("ffn_up", "mlp.gate_up_proj")],
        ..GgufFamily::new("phi3", "phi3")
    },
    granite_hybrid::FAMILY,
    lfm2::FAMILY,
];

impl GgufFamily {
    const fn new(name: &'static str, model_type: &'static str) -> Self {
        Self {
            name,
            model_type,
            layer_names: &[],
            final_norm: ("output_norm", "norm"),
            permutes_qk: false,
            add_to_config: |_, _, _| Ok(()),
        }
    }

    pub fn of(metadata: &Config) -> Result<Self> {
        let architecture: String = metadata.require("general.architecture")?;
        let known = FAMILIES
            .into_iter()
            .find(|family| family.name == architecture);
        known.ok_or_else(|| {
            error!(
                "unknown-architecture",
                "the GGUF architecture {architecture:.80?} is not supported. Use the model's \
                 safetensors version, or one of: {}",
                FAMILIES.map(|family| family.name).join(", ")
            )
        })
    }
}

/// A hybrid model gives each layer's KV heads, and 0 for a recurrent layer.
fn add_layer_types(config: &mut Value, keys: &ArchMetadata, recurrent: &str) -> Result<()> {
    let key = "attention.head_count_kv";
    let invalid = || keys.invalid(key, "a count for each layer, the same for all that attend");
    let counts: Vec<u32> = keys.get(key)?.ok_or_else(invalid)?;
    let kv_heads = counts.iter().copied().max().unwrap_or(0);
    if counts.len() != keys.size("block_count")?
        || counts.iter().any(|&count| count != 0 && count != kv_heads)
    {
        return Err(invalid());
    }
    let layer_type = |&count: &u32| {
        if count == 0 {
            recurrent
        } else {
            "full_attention"
        }
    };
    config["layer_types"] = counts.iter().map(layer_type).collect();
    config["num_key_value_heads"] = json!(kv_heads.max(1));
    Ok(())
}
