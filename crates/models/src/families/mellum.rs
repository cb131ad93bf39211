//! JetBrains' Mellum 2: Qwen3-MoE with sliding windows, which have a RoPE of their own.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::nn::{MoeConfig, MoeKeys, QkNorm};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 98304, "hidden_size": 2304, "intermediate_size": 7168,
        "num_hidden_layers": 28, "num_key_value_heads": 4, "head_dim": 128,
        "max_position_embeddings": 131072, "rope_theta": 5e5, "sliding_window": 1024,
        "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 896,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| false)?;
    c.read_sliding_rope(config, 10_000.0)?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    let mut moe = MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?;
    moe.norm_topk_prob = config.or("norm_topk_prob", true)?;
    c.read_sparse_layers(config, moe, |_| true)?;
    c.build(llama::layer)
}
