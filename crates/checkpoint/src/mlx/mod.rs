//! Checkpoints that mlx-lm or mlx-vlm has converted, quantized or not. They rename and rearrange
//! some tensors, which is undone here. `formats/mlx.rs` reads their quantized weights.

mod names;
mod tensors;

use ops::Result;
use serde_json::{Map, Value, json};

use crate::Config;
use crate::containers::Contents;

/// MLX's settings, with those of single modules gathered under transformers' names for them.
pub fn quantization_config(config: &Config) -> Result<Option<Config>> {
    let has = |section: &str, key: &str| {
        config
            .raw(section)
            .is_some_and(|own| own.get(key).is_some())
    };
    let key = if has("quantization", "bits") {
        "quantization"
    } else if has("quantization_config", "mode") && !has("quantization_config", "quant_method") {
        "quantization_config"
    } else {
        return Ok(None);
    };
    let mut settings = config.section(key)?.unwrap_or_default();
    let model_type = config.or("model_type", String::new())?;
    let mut modules = Map::new();
    for (path, value) in settings.entries().clone() {
        let is_module = match value {
            Value::Bool(_) => path.contains('.') || path == "lm_head",
            _ => value.is_object(),
        };
        if !is_module {
            continue;
        }
        settings.set(&path, Value::Null);
        let name = names::original(&model_type, &format!("{path}."));
        let name = name.trim_end_matches('.').into();
        match value {
            Value::Bool(true) => None,
            Value::Bool(false) => modules.insert(name, json!({"bits": 16})),
            own => modules.insert(name, own),
        };
    }
    settings.set("quantized_layers", modules.into());
    settings.set("quant_method", "mlx".into());
    Ok(Some(settings))
}

/// Whether MLX wrote the tensors. Other tools drop its mark when they save them again.
pub fn has_written(contents: &Contents) -> bool {
    let is_marked = contents
        .metadata
        .get("format")
        .is_some_and(|format| format == "mlx");
    let mut all = contents.tensors.iter();
    is_marked
        || all.any(|(name, tensor)| names::is_own(name) || tensors::has_taps_second(name, tensor))
}

/// Gives the tensors transformers' names and layouts. Returns the config for them, which describes
/// what cannot be undone.
pub fn restore(contents: &mut Contents, config: &Config) -> Result<Config> {
    let model_type = config.or("model_type", String::new())?;
    let is_text_only = !config.mentions("text_config");
    let changes = tensors::restore(&model_type, is_text_only, &mut contents.tensors)?;
    let has = |part: &str| contents.tensors.keys().any(|name| name.contains(part));
    let mut config = config.clone();
    if has(".k_b_proj.") {
        set_for_text(&mut config, "kv_b_proj_is_split", true.into())?;
    }
    match model_type.as_str() {
        "falcon_h1" if changes.turned_convolutions => drop_folded_multipliers(&mut config)?,
        "ernie4_5_moe" => config.set("use_expert_bias", has("e_score_correction_bias").into()),
        // mlx-lm drops the vision encoder. Qwen2-VL has the same language model, and runs as text.
        "qwen2_5_vl" if !has("visual.") => {
            config.set("model_type", "qwen2_vl".into());
            config.set("architectures", Value::Null);
        }
        _ => {}
    }
    Ok(config)
}

fn set_for_text(config: &mut Config, key: &str, value: Value) -> Result<()> {
    if let Some(mut text_config) = config.section("text_config")? {
        text_config.set(key, value.clone());
        config.set("text_config", text_config.entries().clone().into());
    }
    config.set(key, value);
    Ok(())
}

/// mlx-lm multiplies Falcon-H1's weights by their multipliers, except the keys' own, and that of
/// attention's input for the values.
fn drop_folded_multipliers(config: &mut Config) -> Result<()> {
    let multiplier = |name: &str| config.positive(&format!("{name}_multiplier"));
    let attention_in = multiplier("attention_in")?.unwrap_or(1.0);
    let lm_head = if config.or("tie_word_embeddings", false)? {
        multiplier("lm_head")?.unwrap_or(1.0) / multiplier("embedding")?.unwrap_or(1.0)
    } else {
        1.0
    };
    for name in ["attention_in", "embedding", "ssm_in", "ssm_out"] {
        config.set(&format!("{name}_multiplier"), 1.0.into());
    }
    config.set("attention_out_multiplier", attention_in.into());
    config.set("lm_head_multiplier", lm_head.into());
    config.set("mlp_multipliers", json!(vec![1.0; 2]));
    config.set("ssm_multipliers", json!(vec![1.0; 5]));
    Ok(())
}
