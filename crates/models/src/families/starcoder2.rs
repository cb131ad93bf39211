//! StarCoder 2 (arXiv:2402.19173): Mistral with LayerNorm, biases, and an MLP with no gate.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::NormConfig;
use crate::nn::MlpNames;

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 49152, "hidden_size": 3072, "intermediate_size": 12288,
        "num_hidden_layers": 30, "num_attention_heads": 24, "num_key_value_heads": 2,
        "hidden_act": "gelu_pytorch_tanh", "max_position_embeddings": 4096,
        "tie_word_embeddings": true,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| true)?;
    c.norm = NormConfig::layer_norm(epsilon(config, "norm_epsilon", 1e-5)?);
    c.mlp.names = MlpNames::Plain(["c_fc", "c_proj"]);
    c.set_biases(config.or("use_bias", true)?);
    c.build(llama::layer)
}
