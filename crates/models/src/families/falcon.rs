//! Falcon (arXiv:2311.16867): one fused projection for attention, which usually runs in parallel
//! with the MLP.

use checkpoint::Config;
use ops::{Heads, Result};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon, even_heads, with_null_as_false};
use crate::graph::{Builder, Module, NormConfig};
use crate::nn::{AttentionConfig, MlpConfig, Qkv};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = with_null_as_false(config, &["multi_query", "parallel_attn"]);
    let config = &config.with_defaults(json!({
        "hidden_size": 4544, "num_hidden_layers": 32, "num_attention_heads": 71,
        "max_position_embeddings": 2048,
    }));
    let is_new = config.or("new_decoder_architecture", false)?;
    let has_bias = config.or("bias", false)?;
    let heads = read_heads(config, is_new)?;
    let hidden_size = heads.query * heads.dim;
    let mut attention = AttentionConfig {
        qkv_bias: has_bias,
        ..AttentionConfig::new(heads)
    };
    let (rope, context) = rope::read(config, heads.dim, "full_attention")?;
    if config.or("alibi", false)? {
        attention.alibi = Some(attention.scale);
    } else {
        attention.rope = Some(rope.into());
    }
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let mlp = MlpConfig {
        has_bias,
        ..MlpConfig::plain(
            config.or("ffn_hidden_size", 4 * hidden_size)?,
            activation(config, "activation", "gelu")?,
            ["dense_h_to_4h", "dense_4h_to_h"],
        )
    };
    let is_parallel = config.or("parallel_attn", true)?;
    if is_new && !is_parallel {
        return Err(config.invalid("parallel_attn", "true with new_decoder_architecture"));
    }
    let key = "num_ln_in_parallel_attn";
    let has_two_norms = match config.get::<usize>(key)? {
        None => is_new,
        Some(1) => false,
        Some(2) => is_parallel,
        Some(_) => return Err(config.invalid(key, "1 or 2")),
    };
    let first_norm = if has_two_norms {
        "ln_attn"
    } else {
        "input_layernorm"
    };

    let num_layers = count(config, "num_hidden_layers")?;
    let mut b = Builder::decoder(hidden_size);
    let x = b.layers("h", num_layers, b.input(), |b, layer, x| {
        let module = layer.at("self_attention");
        let dense = module.linear("dense").with_bias(has_bias);
        let mut h = norm.apply(layer.at(first_norm), x);
        let qkv = Qkv::fused_by_heads(module.at("query_key_value"), hidden_size, &attention);
        let attended = attention.attend(b, &module, qkv, &h, None)?;
        if !is_parallel {
            b.linear_add(dense, attended, x);
            let h = norm.apply(layer.at("post_attention_layernorm"), x);
            return Ok(mlp.add(b, &layer.at("mlp"), &h, x));
        }
        if has_two_norms {
            h = norm.apply(layer.at("ln_mlp"), x);
        }
        mlp.add(b, &layer.at("mlp"), &h, x);
        Ok(b.linear_add(dense, attended, x))
    })?;
    let graph = b.finish(norm.apply(Module::model().at("ln_f"), x));

    let vocab_size = config.or("vocab_size", 65024)?;
    let is_tied = config.or("tie_word_embeddings", true)?;
    Ok(Architecture {
        prefixes: &["transformer.", ""],
        embedding: &["word_embeddings"],
        ..Architecture::new(graph, vocab_size, context, is_tied)
    })
}

fn read_heads(config: &Config, is_new: bool) -> Result<Heads> {
    let heads = even_heads(config, "num_attention_heads")?;
    let kv = if is_new {
        config.or("num_kv_heads", heads.query)?
    } else if config.or("multi_query", true)? {
        1
    } else {
        heads.query
    };
    Ok(Heads { kv, ..heads })
}
