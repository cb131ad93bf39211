//! Converts GGUF's RoPE keys and tensors to transformers' config keys.

use ops::Result;
use serde_json::{Value, json};

use super::config::ArchMetadata;
use crate::tensor::Tensor;

/// GGUF's keys after `rope.scaling.`, and their names in transformers.
const SCALING_KEYS: [(&str, &str); 5] = [
    (
        "original_context_length",
        "original_max_position_embeddings",
    ),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_truncate", "truncate"),
];
const DEFAULT_BASE: f64 = 10_000.0;
const MAX_FACTORS: usize = 4096;

pub fn add_to_config(
    config: &mut Value,
    keys: &ArchMetadata,
    tensors: &[Tensor],
    head_dim: usize,
) -> Result<()> {
    let base = keys.nonzero("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    // Ollama's Gemma 3 files omit the key, and mean that family's default.
    if keys.architecture != "gemma3" {
        config["rope_theta"] = base.into();
    }
    if keys.architecture == "gemma2"
        && keys
            .nonzero("rope.freq_base_swa")?
            .is_some_and(|local| local != base)
    {
        return Err(keys.invalid(
            "rope.freq_base_swa",
            &format!("{base}: Gemma 2 has one rope for all layers"),
        ));
    }
    let rotary_dim: usize = keys.get("rope.dimension_count")?.unwrap_or(head_dim);
    if rotary_dim != head_dim {
        // The 0.5 keeps `factor * head_dim` from rounding down to `rotary_dim - 1`.
        config["partial_rotary_factor"] = ((rotary_dim as f64 + 0.5) / head_dim as f64).into();
    }
    config["rope_frequency_divisors"] = read_factors(tensors, "rope_freqs.weight")?.into();

    add_scaling(config, keys, tensors)
}

fn read_factors(tensors: &[Tensor], name: &str) -> Result<Option<Vec<f32>>> {
    match tensors.iter().find(|tensor| tensor.name == name) {
        Some(tensor) => tensor.floats(0..tensor.len().min(MAX_FACTORS)).map(Some),
        None => Ok(None),
    }
}

fn add_scaling(config: &mut Value, keys: &ArchMetadata, tensors: &[Tensor]) -> Result<()> {
    let mut scaling = json!({});
    for (key, hf_key) in SCALING_KEYS {
        if let Some(value) = keys
            .raw(&format!("rope.scaling.{key}"))
            .filter(|value| value.as_f64() != Some(0.0))
        {
            scaling[hf_key] = value.clone();
        }
    }
    // Older files give a factor and no type.
    let rope_type = keys
        .get::<String>("rope.scaling.type")?
        .unwrap_or("linear".into());
    let factor_key = if keys.raw("rope.scaling.factor").is_some() {
        "rope.scaling.factor"
    } else {
        "rope.scale_linear"
    };
    let factor = keys
        .nonzero(factor_key)?
        .filter(|_| rope_type != "none")
        .unwrap_or(1.0);
    let magnitude = keys.nonzero("rope.scaling.attn_factor")?;

    if let Some(short) = read_factors(tensors, "rope_factors_short.weight")?
        && let Some(long) = read_factors(tensors, "rope_factors_long.weight")?
    {
        if factor != 1.0 {
            return Err(keys.invalid(factor_key, "1 in a file with longrope's factors"));
        }
        scaling["rope_type"] = "longrope".into();
        scaling["short_factor"] = short.into();
        scaling["long_factor"] = long.into();
        scaling["attention_factor"] = magnitude.unwrap_or(1.0).into();
        config["rope_scaling"] = scaling;
        return Ok(());
    }
    if !["none", "linear", "yarn"].contains(&rope_type.as_str()) {
        return Err(keys.invalid(
            "rope.scaling.type",
            "none, linear or yarn, in a file without longrope's factors",
        ));
    }
    // This comes on top of YaRN's own factor, and also applies with no scaling.
    config["rope_magnitude"] = magnitude.into();
    if factor != 1.0 {
        scaling["rope_type"] = rope_type.into();
        scaling["factor"] = factor.into();
        config["rope_scaling"] = scaling;
    }
    Ok(())
}
