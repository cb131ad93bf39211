//! SmolLM3: Llama with no positions (NoPE) in every fourth layer.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};

use crate::{Architecture, config_keys};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "rope_theta": 2e6, "tie_word_embeddings": true,
    }));
    let mut c = LlamaConfig::read(config)?;
    let nope_layers = config_keys::nope_layers(config, c.num_layers)?;
    let has_windows = config.or("use_sliding_window", false)?;
    c.read_sliding_windows(config, |layer| has_windows && nope_layers[layer])?;
    c.nope_layers = nope_layers;
    c.build(llama::layer)
}
