//! BLOOM (arXiv:2211.05100): ALiBi, and a norm on the embeddings.

use checkpoint::Config;
use ops::{Activation, Result};
use serde_json::json;

use crate::config_keys::{count, epsilon, even_heads, spelling};
use crate::graph::{Builder, Input, Module, NormConfig, Value};
use crate::nn::{AttentionConfig, MlpConfig, Qkv};
use crate::{Architecture, Context};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({"hidden_size": 64, "n_layer": 2, "n_head": 8}));
    let heads = even_heads(config, spelling(config, &["num_attention_heads", "n_head"]))?;
    let num_layers = count(config, spelling(config, &["num_hidden_layers", "n_layer"]))?;
    let hidden_size = heads.query * heads.dim;
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let attention = AttentionConfig {
        qkv_bias: true,
        alibi: Some(1.0),
        ..AttentionConfig::new(heads)
    };
    let mlp = MlpConfig::plain(
        4 * hidden_size,
        Activation::GeluTanh,
        ["dense_h_to_4h", "dense_4h_to_h"],
    );
    let norms_residual = config.or("apply_residual_connection_post_layernorm", false)?;
    // A block's input, and the residual that it adds to.
    let begin = |b: &mut Builder, module: Module, x: Value| -> (Input, Value) {
        let normed = norm.apply(module, x);
        if !norms_residual {
            return (normed, x);
        }
        let x = b.norm(normed);
        (x.into(), x)
    };

    let mut b = Builder::decoder(hidden_size);
    let x = b.norm(norm.apply(Module::model().at("word_embeddings_layernorm"), b.input()));
    let x = b.layers("h", num_layers, x, |b, layer, x| {
        let module = layer.at("self_attention");
        let (h, x) = begin(b, layer.at("input_layernorm"), x);
        let qkv = Qkv::fused_by_heads(module.at("query_key_value"), hidden_size, &attention);
        let h = attention.attend(b, &module, qkv, &h, None)?;
        b.linear_add(module.linear("dense").with_bias(true), h, x);

        let (h, x) = begin(b, layer.at("post_attention_layernorm"), x);
        Ok(mlp.add(b, &layer.at("mlp"), &h, x))
    })?;
    let graph = b.finish(norm.apply(Module::model().at("ln_f"), x));

    let length_key = spelling(config, &["max_position_embeddings", "seq_length"]);
    let context = Context::trained(config, length_key, 2048)?;
    let vocab_size = config.or("vocab_size", 250_880)?;
    let is_tied = config.or("tie_word_embeddings", true)?;
    Ok(Architecture {
        prefixes: &["transformer.", ""],
        embedding: &["word_embeddings"],
        ..Architecture::new(graph, vocab_size, context, is_tied)
    })
}
