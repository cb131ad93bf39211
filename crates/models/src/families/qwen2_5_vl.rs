//! Qwen2.5-VL (arXiv:2502.13923): its own vision encoder, and a Qwen2 with M-RoPE.

use std::sync::Arc;

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, qwen2};
use crate::encoders::qwen_vl;
use crate::{Architecture, rope};

pub fn with_text_defaults(config: &Config) -> Config {
    config.with_defaults(json!({
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80,
    }))
}

pub fn read(config: &Config) -> Result<Architecture> {
    let text_config = with_text_defaults(&config.section("text_config")?.unwrap_or(config.clone()));
    let mut c = qwen2::read_config(&text_config)?;
    c.tie_word_embeddings |= config.or("tie_word_embeddings", false)?;
    if let Some(rope) = &mut c.attention.rope {
        rope::read_mrope_section(&text_config, Arc::make_mut(rope))?;
    }
    let image_token_id = config
        .get("image_token_id")?
        .or(text_config.get("image_token_id")?)
        .unwrap_or(151_655);
    let vision_config = config.section("vision_config")?.unwrap_or_default();
    Ok(Architecture {
        prefixes: &[
            "model.",
            "model.language_model.",
            "language_model.model.",
            "language_model.",
        ],
        vision: Some(qwen_vl::read(
            &vision_config,
            image_token_id,
            c.hidden_size,
        )?),
        ..c.build(llama::layer)?
    })
}
