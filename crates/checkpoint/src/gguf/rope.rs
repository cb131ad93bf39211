//! GGUF's rope keys and tensors, in transformers' spelling.

use ops::Result;
use serde_json::{Value, json};

use super::config::Keys;
use crate::tensor::Tensor;

/// Keys that only change their names. GGUF's follow `rope.scaling.`.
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

pub fn add(config: &mut Value, keys: &Keys, tensors: &[Tensor], head_dim: usize) -> Result<()> {
    let factors = |name: &str| {
        let tensor = tensors.iter().find(|tensor| tensor.name == name);
        tensor
            .map(|tensor| tensor.floats(0..tensor.len().min(4096)))
            .transpose()
    };
    let base = keys.nonzero("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    // Ollama's Gemma 3 files have no such key, and mean that family's own base.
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
    let rotated: usize = keys.get("rope.dimension_count")?.unwrap_or(head_dim);
    if rotated != head_dim {
        // The half keeps the product from being rounded down to one less.
        config["partial_rotary_factor"] = ((rotated as f64 + 0.5) / head_dim as f64).into();
    }
    config["rope_frequency_divisors"] = factors("rope_freqs.weight")?.into();

    let mut scaling = json!({});
    for (key, new) in SCALING_KEYS {
        if let Some(value) = keys
            .raw(&format!("rope.scaling.{key}"))
            .filter(|value| value.as_f64() != Some(0.0))
        {
            scaling[new] = value.clone();
        }
    }
    // Older files give a factor and no type.
    let kind = keys
        .get::<String>("rope.scaling.type")?
        .unwrap_or("linear".into());
    let factor_key = if keys.raw("rope.scaling.factor").is_some() {
        "rope.scaling.factor"
    } else {
        "rope.scale_linear"
    };
    let factor = keys
        .nonzero(factor_key)?
        .filter(|_| kind != "none")
        .unwrap_or(1.0);
    let magnitude = keys.nonzero("rope.scaling.attn_factor")?;

    if let Some(short) = factors("rope_factors_short.weight")?
        && let Some(long) = factors("rope_factors_long.weight")?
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
    if !["none", "linear", "yarn"].contains(&kind.as_str()) {
        return Err(keys.invalid(
            "rope.scaling.type",
            "none, linear or yarn, in a file without longrope's factors",
        ));
    }
    // This comes on top of YaRN's own factor, and also applies with no scaling.
    config["rope_magnitude"] = magnitude.into();
    if factor != 1.0 {
        scaling["rope_type"] = kind.into();
        scaling["factor"] = factor.into();
        config["rope_scaling"] = scaling;
    }
    Ok(())
}
