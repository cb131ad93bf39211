//! Stable LM (arXiv:2402.17834): Llama with LayerNorm and partial RoPE.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::layers;
use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::NormConfig;
use crate::nn::{QkNorm, QkNormScope};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 50304, "hidden_size": 2560, "intermediate_size": 6912,
        "num_key_value_heads": 32, "max_position_embeddings": 4096, "partial_rotary_factor": 0.25,
    })))?;
    c.norm = NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-5)?);
    c.set_biases(false);
    c.attention.qkv_bias = config.or("use_qkv_bias", false)?;
    if config.or("qk_layernorm", false)? {
        c.attention.qk_norm = Some(QkNorm {
            config: NormConfig {
                has_bias: false,
                ..c.norm
            },
            scope: QkNormScope::HeadWithOwnModule,
            names: ["q_layernorm", "k_layernorm"],
        });
    }
    if config.or("use_parallel_residual", false)? {
        c.build(layers::parallel)
    } else {
        c.build(llama::layer)
    }
}
