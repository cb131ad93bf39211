//! Converts GGUF's RoPE keys and tensors to transformers' config keys.

use ops::Result;
use serde_json::{Value, json};

use super::metadata::ArchMetadata;
use super::tensors::misfit;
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
/// The converter stops a pair from rotating by dividing its frequency by 1e30.
const STOPPED: f64 = 1e29;
const MAX_FACTORS: usize = 4096;

pub fn base(keys: &ArchMetadata) -> Result<f64> {
    Ok(keys.nonzero("rope.freq_base")?.unwrap_or(DEFAULT_BASE))
}

/// It is 0 in a model without positions.
pub fn rotary_dim(keys: &ArchMetadata, head_dim: usize) -> Result<usize> {
    let key = "rope.dimension_count";
    keys.raw(key).map_or(Ok(head_dim), |_| keys.count(key))
}

pub fn add_to_config(config: &mut Value, keys: &ArchMetadata, head_dim: usize) -> Result<()> {
    let tensors = keys.tensors;
    let base = base(keys)?;
    // Ollama's Gemma 3 files omit the key, and mean that family's default.
    if keys.architecture != "gemma3" {
        config["rope_theta"] = base.into();
    }
    let rotary_dim = rotary_dim(keys, head_dim)?;
    if rotary_dim != head_dim {
        config["partial_rotary_factor"] = partial_rotary_factor(rotary_dim, head_dim).into();
    }
    config["rope_frequency_divisors"] = read_factors(tensors, "rope_freqs.weight")?.into();

    add_scaling(config, keys, tensors)
}

/// For a family whose layers with a sliding window have a RoPE of their own, with no scaling.
pub fn add_sliding(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let base = keys.nonzero("rope.freq_base_swa")?.unwrap_or(base(keys)?);
    config["rope_parameters"]["sliding_attention"] =
        json!({"rope_theta": base, "rope_magnitude": 1});
    Ok(())
}

/// The settings in which transformers looks for more than the base.
pub fn parameters(config: &mut Value) -> &mut Value {
    let is_scaled = config.get("rope_scaling").is_some();
    &mut config[if is_scaled {
        "rope_scaling"
    } else {
        "rope_parameters"
    }]
}

/// Mistral's scale on queries, which grows with each original context.
pub fn add_query_scale(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let Some(beta) = keys.nonzero("attention.temperature_scale")? else {
        return Ok(());
    };
    let original = keys.nonzero("rope.scaling.original_context_length")?;
    let period = original.unwrap_or(keys.size("context_length")? as f64);
    keys.expect("attention.temperature_length", period)?;
    let parameters = parameters(config);
    parameters["llama_4_scaling_beta"] = beta.into();
    parameters["original_max_position_embeddings"] = (period as u64).into();
    Ok(())
}

/// For a family whose full attention rotates only its first pairs, and whose sliding windows have a
/// RoPE of their own.
pub fn add_proportional(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    keys.expect(
        "rope.dimension_count",
        keys.size("attention.key_length")? as f64,
    )?;
    let divisors = config["rope_frequency_divisors"].take();
    let divisors = divisors.as_array().map_or(&[][..], Vec::as_slice);
    let rotating = divisors
        .iter()
        .take_while(|&divisor| *divisor == 1.0)
        .count();
    let is_stopped = |divisor: &Value| divisor.as_f64() > Some(STOPPED);
    if let Some(tensor) = keys.tensor("rope_freqs.weight")
        && !divisors[rotating..].iter().all(is_stopped)
    {
        return Err(misfit(tensor));
    }
    // The 0.25 keeps the product from rounding down.
    let share = match divisors.len() {
        0 => 1.0,
        pairs => ((rotating as f64 + 0.25) / pairs as f64).min(1.0),
    };
    config["rope_parameters"] = json!({
        "sliding_attention": {"rope_theta": keys.nonzero("rope.freq_base_swa")?.unwrap_or(DEFAULT_BASE)},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": share},
    });
    Ok(())
}

/// For a family in which transformers scales RoPE unless the config has settings for it.
pub fn drop_default_scaling(config: &mut Value) {
    config["rope_parameters"] = json!({});
}

pub fn partial_rotary_factor(rotary_dim: usize, head_dim: usize) -> f64 {
    // The 0.5 keeps `factor * head_dim` from rounding down to `rotary_dim - 1`.
    (rotary_dim as f64 + 0.5) / head_dim as f64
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
