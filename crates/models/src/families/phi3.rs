//! Phi-3 (Abdin et al., arXiv:2404.14219): Llama with fused projections.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::graph::{Builder, Layer, Value};
use crate::nn::{self, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| true)?;
    c.build(layer)
}

fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let attention = c.attention_of(layer);
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let qkv = Qkv::fused(self_attn.at("qkv_proj"), x.width, &attention).project(b, &h);
    let h = b.attention(attention.op(&self_attn), qkv)?;
    b.linear_add(c.o_proj(&self_attn), h, x);

    let mlp = layer.at("mlp");
    let size = c.mlp.intermediate_size;
    let gate_up = c.mlp.linear(&mlp, "gate_up_proj").weight(2 * size, x.width);
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    let h = nn::glu(
        b,
        gate_up.rows(0..size),
        gate_up.rows(size..2 * size),
        &h,
        c.mlp.activation,
    );
    Ok(b.linear_add(c.mlp.down_proj(&mlp), h, x))
}
