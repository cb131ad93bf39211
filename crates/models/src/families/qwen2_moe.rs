//! Qwen2-MoE (arXiv:2407.10671): Qwen2 with experts beside a gated shared one.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::qwen3_moe;
use crate::Architecture;
use crate::config_keys::count_or;

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
        "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.set_biases(false);
    c.attention.qkv_bias = config.or("qkv_bias", true)?;
    if config.or("use_sliding_window", false)? {
        let end = count_or(config, "max_window_layers", 28)?;
        c.read_sliding_windows(config, |layer| layer % 2 == 0 && layer < end)?;
    }
    let key = "shared_expert_intermediate_size";
    let has_shared = config.raw(key).is_none_or(|size| size != 0);
    let shared_size = if has_shared { config.or(key, 5632)? } else { 0 };
    qwen3_moe::read_experts(config, &mut c, shared_size)?;

    let mut model = c.build(llama::layer)?;
    if !has_shared {
        let gate = |layer| format!("layers.{layer}.mlp.shared_expert_gate.");
        model.unused_tensors.extend((0..c.num_layers).map(gate));
    }
    Ok(model)
}
