//! MiniCPM5-MoE: Qwen3-Next's gated attention, without QK-norm, and DeepSeek-V3's experts.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::{deepseek_v3, qwen3_5};
use crate::Architecture;
use crate::graph::{Builder, Layer, Value};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 130560, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 28, "num_key_value_heads": 2, "head_dim": 128,
        "max_position_embeddings": 524288, "rope_theta": 5e6, "first_k_dense_replace": 1,
        "n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 16,
        "moe_intermediate_size": 512, "routed_scaling_factor": 3.66, "n_group": 1, "topk_group": 1,
    }));
    let mut c = LlamaConfig::read(config)?;
    // The router is DeepSeek-V3's whatever `topk_method` says. Released configs say "greedy".
    deepseek_v3::read_experts(config, &mut c)?;
    let is_gated = config.or("use_gated_attention", true)?;
    Ok(Architecture {
        logit_scale: config.positive("logit_scale")?.map(|scale| scale as f32),
        ..c.build(if is_gated { gated_layer } else { llama::layer })?
    })
}

fn gated_layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let h = qwen3_5::gated_attention(b, &self_attn, &h, c, None)?;
    b.linear_add(c.o_proj(&self_attn), h, x);
    Ok(llama::mlp_block(b, layer, x, c))
}
