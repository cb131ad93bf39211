//! Gemma 3 (arXiv:2503.19786): Gemma 2's layer with QK-norm, and a second RoPE for sliding windows.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Result, Rope};
use serde_json::json;

use super::{gemma2, text_part};
use crate::{Architecture, Context, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

/// transformers gives this family's attention no soft cap, whatever the config says.
fn read_text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
    }));
    let period = config.or(
        "sliding_window_pattern",
        config.or("_sliding_window_pattern", 6)?,
    )?;
    let mut c = gemma2::read_config(config, period)?;
    c.attention.qk_norm = Some(c.norm);
    let local_rope = Arc::new(local_rope(config, c.attention.heads.dim)?);

    // Gemma 3's max_position_embeddings already counts its scaling.
    let length = config.require("max_position_embeddings")?;
    if length < c.context.length {
        let source = "max_position_embeddings, with rope scaling already applied".into();
        c.context = Context {
            length,
            source,
            is_hard: false,
        };
    }

    let model = c.build(|b, layer, x, c| {
        let mut attention = c.attention_of(layer);
        if attention.sliding_window.is_some() {
            attention.rope = Some(local_rope.clone());
        }
        gemma2::layer(b, layer, x, c, &attention)
    })?;
    gemma2::finish(config, model)
}

/// The older spelling, `rope_scaling`, does not apply to it.
fn local_rope(config: &Config, head_dim: usize) -> Result<Rope> {
    let parameters = config
        .raw("rope_parameters")
        .and_then(|all| all.get("sliding_attention"));
    let mut local = config.clone();
    local.set(
        "rope_theta",
        json!(config.positive("rope_local_base_freq")?.unwrap_or(10_000.0)),
    );
    local.set("rope_scaling", json!(null));
    local.set("rope_parameters", json!(parameters));
    let (rope, _) = rope::read(&local, head_dim, "sliding_attention")?;
    Ok(rope)
}
