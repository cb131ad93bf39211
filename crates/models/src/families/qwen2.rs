//! Qwen2 (arXiv:2407.10671): Llama with biases on queries, keys and values.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(llama::layer)
}

pub fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = read_shared_config(config)?;
    c.attention.qkv_bias = true;
    c.o_bias = false;
    c.mlp.has_bias = false;
    Ok(c)
}

/// What Qwen2 and Qwen3 have in common.
pub fn read_shared_config(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    if config.or("use_sliding_window", false)? {
        let first_sliding = config.or("max_window_layers", 28u32)? as usize;
        c.read_sliding_windows(config, |layer| layer >= first_sliding)?;
    }
    Ok(c)
}
