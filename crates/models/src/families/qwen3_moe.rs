//! Qwen3-MoE (arXiv:2505.09388): Qwen3 with a mixture of experts in some or all layers.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, mixtral, qwen2};
use crate::Architecture;
use crate::nn::{MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }));
    // Here a sliding window, if it is on, covers every layer.
    config.set("max_window_layers", json!(0));
    let mut c = qwen2::read_shared_config(&config)?;
    c.attention.qk_norm = Some(c.norm);

    let count_key = match config.raw("num_local_experts") {
        Some(_) => "num_local_experts",
        None => "num_experts",
    };
    let keys = MoeKeys {
        num_experts: count_key,
        top_k: "num_experts_per_tok",
        intermediate_size: "moe_intermediate_size",
    };
    let mut moe = MoeConfig::read(&config, keys, c.mlp.activation)?;
    moe.norm_topk_prob = config.or("norm_topk_prob", false)?;
    let mlp_only_layers: Vec<u32> = config.one_or_many("mlp_only_layers")?;
    let sparse_step: usize = config.or("decoder_sparse_step", 1)?;

    c.build(|b, layer, x, c| {
        llama::attention_block(b, layer, x, c)?;
        if (layer.index + 1) % sparse_step == 0 && !mlp_only_layers.contains(&(layer.index as u32))
        {
            Ok(mixtral::moe_block(b, layer, x, c, &moe))
        } else {
            Ok(llama::mlp_block(b, layer, x, c))
        }
    })
}
