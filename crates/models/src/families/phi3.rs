//! Phi-3 (Abdin et al., arXiv:2404.14219): Llama with fused projections.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::graph::{Builder, Layer, Value};
use crate::nn::{MlpNames, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| true)?;
    c.mlp.names = MlpNames::GATE_UP;
    c.build(layer)
}

fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let attention = c.attention_of(layer);
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let qkv = Qkv::fused(self_attn.at("qkv_proj"), x.width, &attention).project(b, &h);
    let h = b.attention(attention.op(&self_attn), qkv)?;
    b.linear_add(c.o_proj(&self_attn), h, x);
    Ok(llama::mlp_block(b, layer, x, c))
}
