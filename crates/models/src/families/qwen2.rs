use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, set_windows};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut model = base(config)?;
    model.blocks.biases = [true, false, false];
    Ok(model)
}

/// What the Qwen families share.
pub fn base(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }));
    let mut model = llama::read(config)?;
    if config.or("use_sliding_window", false)? {
        let first = config.or("max_window_layers", 28u32)? as usize;
        set_windows(&mut model, config, |layer| layer >= first)?;
    }
    Ok(model)
}
