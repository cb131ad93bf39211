//! The language models of multimodal checkpoints whose encoders do not run.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{Read, deepseek_v3, llama, mistral, qwen2, qwen2_5_vl, qwen3, qwen3_moe};
use crate::Architecture;

/// Parts of the names of encoders' and projectors' tensors.
const ENCODER_TENSORS: [&str; 6] = [
    "visual.",
    "vision",
    "audio",
    "projector",
    "image_newline",
    "patch_merge",
];

/// Reads a language model that may lie within a multimodal one.
pub fn text_part(config: &Config, read: Read) -> Result<Architecture> {
    let text_config = config.section("text_config")?;
    let mut model = read(text_config.as_ref().unwrap_or(config))?;
    model.prefixes = &[
        "model.",
        "model.language_model.",
        "language_model.model.",
        "language_model.",
        "",
    ];
    model.tie_word_embeddings |= config.or("tie_word_embeddings", false)?;
    model
        .unused_tensors
        .extend(ENCODER_TENSORS.map(String::from));
    model.is_text_part = text_config.is_some() || config.mentions("vision_config");
    Ok(model)
}

/// For a wrapper that takes several language models. The first of `choices` is its default.
fn chosen_text_part(config: &Config, choices: &[(&str, Read)]) -> Result<Architecture> {
    let Some(text_config) = config.section("text_config")? else {
        return Err(config.invalid("text_config", "an object"));
    };
    let model_type = text_config.or("model_type", String::from(choices[0].0))?;
    let Some(&(_, read)) = choices.iter().find(|(name, _)| *name == model_type) else {
        let names = Vec::from_iter(choices.iter().map(|&(name, _)| name));
        return Err(text_config.invalid("model_type", &names.join(" or ")));
    };
    text_part(config, read)
}

pub fn read_mistral3(config: &Config) -> Result<Architecture> {
    let choices: [(&str, Read); 4] = [
        ("mistral", mistral::read),
        ("ministral", mistral::read),
        ("ministral3", mistral::read_ministral3),
        ("mistral4", mistral::read_mistral4),
    ];
    chosen_text_part(config, &choices)
}

pub fn read_llava(config: &Config) -> Result<Architecture> {
    let choices: [(&str, Read); 3] = [
        ("llama", llama::read),
        ("mistral", mistral::read),
        ("qwen2", qwen2::read),
    ];
    chosen_text_part(config, &choices)
}

pub fn read_kimi_k25(config: &Config) -> Result<Architecture> {
    let read: Read = deepseek_v3::read;
    chosen_text_part(config, &[("kimi_k2", read), ("deepseek_v3", read)])
}

/// On text, all three of M-RoPE's positions are the same, and it is RoPE.
pub fn read_qwen2_vl(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        qwen2::read(&qwen2_5_vl::with_text_defaults(config))
    })
}

pub fn read_qwen3_vl(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let defaults = json!({"max_position_embeddings": 128000, "rope_theta": 5e5});
        qwen3::read(&config.with_defaults(defaults))
    })
}

pub fn read_qwen3_vl_moe(config: &Config) -> Result<Architecture> {
    // transformers saves an unused `true` under this key in `text_config`.
    let is_tied = config.get("tie_word_embeddings")?;
    let mut model = text_part(config, |config| {
        let mut config = config.with_defaults(json!({
            "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16,
            "max_position_embeddings": 128000, "rope_theta": 5e5, "num_experts": 60,
            "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
        }));
        // transformers does not read this key here.
        config.set("norm_topk_prob", json!(true));
        qwen3_moe::read(&config)
    })?;
    model.tie_word_embeddings = is_tied.unwrap_or(model.tie_word_embeddings);
    Ok(model)
}
