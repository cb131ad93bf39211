//! LFM2 (arXiv:2511.23404): gated short convolutions in most layers, and GQA in the rest.

use checkpoint::Config;
use ops::{Activation, MAX_CONV_KERNEL_SIZE, Result};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::{epsilon, layer_types};
use crate::graph::{Attention, Builder, Input, Module, Value};
use crate::nn::{self, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
        "num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6,
        "tie_word_embeddings": true, "block_ffn_dim_multiplier": 1.0,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.norm.epsilon = epsilon(config, "norm_eps", 1e-5)?;
    c.tie_word_embeddings = config.or("tie_embedding", c.tie_word_embeddings)?;
    c.attention.qkv_bias = false;
    let intermediate_size = intermediate_size(config)?;
    let conv_bias = config.or("conv_bias", false)?;
    let conv_kernel_size = config.or("conv_L_cache", 3)?;
    if !(2..=MAX_CONV_KERNEL_SIZE).contains(&conv_kernel_size) {
        return Err(config.invalid("conv_L_cache", &format!("from 2 to {MAX_CONV_KERNEL_SIZE}")));
    }
    let full_attention = config.get::<Vec<u32>>("full_attn_idxs")?;
    let is_conv = layer_types(config, c.num_layers, "conv", |layer| {
        full_attention
            .as_ref()
            .is_some_and(|layers| !layers.contains(&(layer as u32)))
    })?;

    let mut b = Builder::decoder(c.hidden_size);
    let x = b.layers("layers", c.num_layers, b.input(), |b, layer, x| {
        let h = c.norm.apply(layer.at("operator_norm"), x);
        if is_conv[layer.index] {
            let conv = layer.at("conv");
            let h = nn::short_conv(b, &conv, &h, conv_kernel_size, conv_bias)?;
            b.linear_add(conv.linear("out_proj").with_bias(conv_bias), h, x);
        } else {
            let self_attn = layer.at("self_attn");
            let h = attention(b, &self_attn, &h, &c)?;
            b.linear_add(self_attn.linear("out_proj"), h, x);
        }

        let feed_forward = layer.at("feed_forward");
        let weight = |name| feed_forward.linear(name).weight(intermediate_size, x.width);
        let h = c.norm.apply(layer.at("ffn_norm"), x);
        let h = nn::glu(b, weight("w1"), weight("w3"), &h, Activation::Silu);
        Ok(b.linear_add(feed_forward.linear("w2"), h, x))
    })?;
    Ok(c.finish(b, "embedding_norm", x))
}

fn attention(b: &mut Builder, self_attn: &Module, x: &Input, c: &LlamaConfig) -> Result<Value> {
    let head_norm = |name| Some(c.norm.at(self_attn.at(name), c.attention.heads.dim));
    let qkv = Qkv::separate(self_attn, x.width(), &c.attention).project(b, x);
    let attention = Attention {
        q_norm: head_norm("q_layernorm"),
        k_norm: head_norm("k_layernorm"),
        ..c.attention.op(self_attn)
    };
    b.attention(attention, qkv)
}

/// The config may give the width of an MLP with no gate, which is then cut to two thirds.
fn intermediate_size(config: &Config) -> Result<usize> {
    let size: usize = config.or("block_ff_dim", config.require("intermediate_size")?)?;
    if !config.or("block_auto_adjust_ff_dim", true)? {
        return Ok(size);
    }
    let mut adjusted = 2 * size / 3;
    if let Some(multiplier) = config.positive("block_ffn_dim_multiplier")? {
        if multiplier > 64.0 {
            return Err(config.invalid("block_ffn_dim_multiplier", "at most 64"));
        }
        adjusted = ((multiplier * adjusted as f64) as usize)
            .next_multiple_of(config.or("block_multiple_of", 256)?);
    }
    if adjusted == 0 {
        return Err(config.invalid("block_ff_dim", "large enough to leave the MLP a width"));
    }
    Ok(adjusted)
}
