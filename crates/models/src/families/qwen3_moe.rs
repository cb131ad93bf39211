//! Qwen3-MoE (arXiv:2505.09388): Qwen3 with a mixture of experts in some or all layers.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::qwen2;
use crate::Architecture;
use crate::nn::{MoeConfig, MoeKeys, QkNorm, SharedExpert};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }));
    // Here a sliding window, if it is on, covers every layer.
    config.set("max_window_layers", json!(0));
    let mut c = qwen2::read_shared_config(&config)?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    read_experts(&config, &mut c, 0)?;
    c.build(llama::layer)
}

/// The experts of all Qwens, beside a gated shared one unless its size is 0.
pub fn read_experts(config: &Config, c: &mut LlamaConfig, shared_size: usize) -> Result<()> {
    let shared = SharedExpert::new(&["shared_expert"], c.mlp, shared_size);
    let moe = MoeConfig {
        norm_topk_prob: config.or("norm_topk_prob", false)?,
        shared: shared.map(|shared| SharedExpert {
            is_gated: true,
            ..shared
        }),
        ..MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?
    };
    let mlp_only_layers: Vec<u32> = config.one_or_many("mlp_only_layers")?;
    let sparse_step: usize = config.or("decoder_sparse_step", 1)?;
    c.read_sparse_layers(config, moe, |layer| {
        (layer + 1) % sparse_step == 0 && !mlp_only_layers.contains(&(layer as u32))
    })
}
