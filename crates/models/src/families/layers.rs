//! Layers that several families share, and that order their norms otherwise than Llama's.

use ops::Result;

use super::llama::LlamaConfig;
use crate::graph::{Builder, Layer, NormConfig, Value};
use crate::nn;

pub const GEMMA_NORMS: [&str; 4] = [
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
];

/// A norm before and after attention, and before and after the MLP, with `names` in that order.
pub fn sandwich(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    names: [&str; 4],
    post_norm: NormConfig,
) -> Result<Value> {
    let [pre_attention, post_attention, pre_mlp, post_mlp] = names.map(|name| layer.at(name));
    let h = c.self_attn(b, layer, &c.norm.apply(pre_attention, x))?;
    b.add(post_norm.apply(post_attention, h), x);
    let h = c.mlp(b, layer, &c.norm.apply(pre_mlp, x));
    Ok(b.add(post_norm.apply(post_mlp, h), x))
}

/// A norm after attention and after the MLP, and none before.
pub fn post_norm(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let h = c.self_attn(b, layer, &x.into())?;
    // transformers saves Olmo Hybrid's under the second name.
    let norm = layer.at_any(&["post_attention_layernorm", "feedforward_layer_norm"]);
    b.add(c.norm.apply(norm, h), x);
    let h = c.mlp(b, layer, &x.into());
    Ok(b.add(c.norm.apply(layer.at("post_feedforward_layernorm"), h), x))
}

/// Attention and the MLP side by side, on one norm.
pub fn parallel(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let attended = nn::attention(b, &self_attn, &h, &c.attention_of(layer))?;
    c.add_mlp(b, layer, &h, x);
    Ok(b.linear_add(c.o_proj(&self_attn), attended, x))
}
