//! Nemotron-4 (arXiv:2402.16819) and Minitron: LayerNorm that adds 1 to its weights, partial RoPE,
//! and an MLP with no gate.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::{NormConfig, NormWeight};
use crate::nn::MlpNames;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 6144, "intermediate_size": 24576,
        "num_attention_heads": 48, "hidden_act": "relu2", "max_position_embeddings": 4096,
        "partial_rotary_factor": 0.5, "head_dim": config.get::<usize>("kv_channels")?,
    })))?;
    c.norm = NormConfig {
        weight: NormWeight::ZeroCentered,
        ..NormConfig::layer_norm(epsilon(config, "norm_eps", 1e-5)?)
    };
    c.mlp.names = MlpNames::UP_DOWN;
    c.build(llama::layer)
}
