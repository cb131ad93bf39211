//! GPT-2 (Radford et al., 2019), with learned positions and weights stored as `Conv1D`, and
//! StarCoder (arXiv:2305.06161), which has multi-query attention and the usual weights.

use checkpoint::Config;
use ops::{Heads, Result, Role};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon, even_heads, with_aliases};
use crate::graph::{Builder, Ids, Module, NormConfig};
use crate::nn::{AttentionConfig, MlpConfig, Qkv};
use crate::{Architecture, Context};

/// The usual keys, which transformers takes for GPT-2's.
pub const ALIASES: [(&str, &str); 4] = [
    ("hidden_size", "n_embd"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
];

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Gpt2,
    BigCode,
}

pub fn read(config: &Config) -> Result<Architecture> {
    build(config, Variant::Gpt2)
}

pub fn read_bigcode(config: &Config) -> Result<Architecture> {
    build(config, Variant::BigCode)
}

fn build(config: &Config, variant: Variant) -> Result<Architecture> {
    let config = with_aliases(config, &ALIASES);
    let config = &config.with_defaults(json!({"n_layer": 12, "n_embd": 768, "n_head": 12}));
    for key in ["rope_scaling", "rope_parameters"] {
        if config.raw(key).is_some() {
            return Err(config.invalid(key, "absent: GPT-2 has learned positions"));
        }
    }
    let mut heads = even_heads(config, "n_head")?;
    let hidden_size = heads.query * heads.dim;
    let num_positions = config.or("n_positions", 1024)?;
    if variant == Variant::BigCode && config.or("multi_query", true)? {
        heads = Heads { kv: 1, ..heads };
    }
    let mut attention = AttentionConfig {
        qkv_bias: true,
        ..AttentionConfig::new(heads)
    };
    if !config.or("scale_attn_weights", true)? {
        attention.scale = 1.0;
    }
    let scales_by_depth =
        variant == Variant::Gpt2 && config.or("scale_attn_by_inverse_layer_idx", false)?;
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let mlp = MlpConfig::plain(
        config.or("n_inner", 4 * hidden_size)?,
        activation(config, "activation_function", "gelu_new")?,
        ["c_fc", "c_proj"],
    );

    let mut b = Builder::decoder(hidden_size);
    // GGUF has them as any other model's.
    if variant == Variant::Gpt2 && config.or("weights_are_transposed", true)? {
        b = b.with_projection_role(Role::Transposed);
    }
    let wpe = Module::model()
        .linear("wpe")
        .with_role(Role::Exact)
        .weight(num_positions, hidden_size);
    let positions = b.embed(wpe, Ids::Positions { offset: 0 }, 1.0);
    let x = b.add(positions, b.input());
    let x = b.layers("h", count(config, "n_layer")?, x, |b, layer, x| {
        let attn = layer.at("attn");
        let mut attention = attention.clone();
        if scales_by_depth {
            attention.scale /= (layer.index + 1) as f32;
        }
        let qkv = match variant {
            Variant::Gpt2 => Qkv::fused(attn.at("c_attn"), hidden_size, &attention),
            Variant::BigCode => Qkv::fused_by_heads(attn.at("c_attn"), hidden_size, &attention),
        };
        let h = attention.attend(b, &attn, qkv, &norm.apply(layer.at("ln_1"), x), None)?;
        b.linear_add(attn.linear("c_proj").with_bias(true), h, x);
        Ok(mlp.add(b, &layer.at("mlp"), &norm.apply(layer.at("ln_2"), x), x))
    })?;
    let graph = b.finish(norm.apply(Module::model().at("ln_f"), x));

    let context = Context::learned(num_positions, "n_positions");
    let vocab_size = config.or("vocab_size", 50257)?;
    let is_tied = config.or("tie_word_embeddings", true)?;
    Ok(Architecture {
        prefixes: &["transformer.", ""],
        embedding: &["wte"],
        ..Architecture::new(graph, vocab_size, context, is_tied)
    })
}
