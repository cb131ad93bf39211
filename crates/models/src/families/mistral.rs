//! Mistral (Jiang et al., arXiv:2310.06825): Llama with sliding-window attention.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(llama::layer)
}

pub fn read_config(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| true)?;
    Ok(c)
}
