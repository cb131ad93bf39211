//! OLMo 2 (arXiv:2501.00656): norms after attention and the MLP, and QK-norm across all heads.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::graph::{Builder, Layer, Value};
use crate::nn::{self, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(
        &config.with_defaults(json!({"vocab_size": 50304, "rms_norm_eps": 1e-5})),
    )?;
    c.mlp.has_bias = false;
    c.build(layer)
}

fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let keys = c.attention.heads.key_column(0);
    let values = c.attention.heads.value_column(0);
    let qk_norms = vec![
        (0..keys, c.norm.at(self_attn.at("q_norm"), keys)),
        (
            keys..values,
            c.norm.at(self_attn.at("k_norm"), values - keys),
        ),
    ];
    let qkv = Qkv::separate(&self_attn, x.width, &c.attention).project(b, &x.into());
    // These read other ranks' heads too, so the builder adds an all-gather.
    b.norm_columns(qk_norms, qkv);
    let h = b.attention(c.attention.op(&self_attn), qkv)?;
    let h = b.linear(c.o_proj(&self_attn), h, x.width);
    b.add(c.norm.apply(layer.at("post_attention_layernorm"), h), x);

    let mlp = layer.at("mlp");
    let h = nn::gate_up(b, &mlp, &x.into(), &c.mlp);
    let h = b.linear(c.mlp.down_proj(&mlp), h, x.width);
    Ok(b.add(c.norm.apply(layer.at("post_feedforward_layernorm"), h), x))
}
