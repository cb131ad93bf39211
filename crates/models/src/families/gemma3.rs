//! Gemma 3 (arXiv:2503.19786): Gemma 2's layer with QK-norm, and a second RoPE for sliding windows.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{gemma2, text_part};
use crate::nn::QkNorm;
use crate::{Architecture, Context};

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
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.read_sliding_rope(
        config,
        config.positive("rope_local_base_freq")?.unwrap_or(10_000.0),
    )?;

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

    gemma2::finish(config, c.build(gemma2::layer)?)
}
