//! ByteDance's Seed-OSS: Llama with a bias on `o_proj` that is set apart from the others.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 155136, "intermediate_size": 27648, "num_hidden_layers": 64,
        "num_attention_heads": 80, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 524288, "attention_bias": true,
    })))?;
    c.o_bias = config.or("attention_out_bias", false)?;
    c.build(llama::layer)
}
