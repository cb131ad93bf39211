//! Cohere's Command R7B and Command A (arXiv:2504.00698): attention and the MLP in parallel on one
//! norm, and no positions (NoPE) in the layers with full attention.

use checkpoint::Config;
use ops::{NormKind, Result};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::{Builder, Layer, NormConfig, Value};
use crate::nn::{self, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528,
        "num_hidden_layers": 40, "num_attention_heads": 64, "max_position_embeddings": 8192,
        "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    let period = config.or("sliding_window_pattern", 4usize)?;
    c.read_sliding_windows(config, |layer| (layer + 1) % period != 0)?;
    c.norm = NormConfig {
        kind: NormKind::Layer,
        epsilon: epsilon(config, "layer_norm_eps", 1e-5)?,
        has_bias: false,
    };
    c.mlp.has_bias = false;
    let logit_scale = config.positive("logit_scale")?.unwrap_or(0.0625) as f32;
    Ok(Architecture {
        logit_scale: Some(logit_scale),
        ..c.build(layer)?
    })
}

fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let mlp = layer.at("mlp");
    let mut attention = c.attention_of(layer);
    let mut qkv = Qkv::separate(&self_attn, x.width, &attention);
    if attention.sliding_window.is_none() {
        attention.rope = None;
    }
    if let Some(rope) = &attention.rope {
        qkv.deinterleave_rope(rope.inv_freq.len());
    }

    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let qkv = qkv.project(b, &h);
    let attended = b.attention(attention.op(&self_attn), qkv)?;
    let gated = nn::gate_up(b, &mlp, &h, &c.mlp);
    b.linear_add(c.o_proj(&self_attn), attended, x);
    Ok(b.linear_add(c.mlp.down_proj(&mlp), gated, x))
}
