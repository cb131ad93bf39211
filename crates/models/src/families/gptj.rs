//! GPT-J (Wang and Komatsuzaki, 2021): attention and the MLP in parallel, with interleaved RoPE.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::gpt2;
use crate::config_keys::{activation, count, epsilon, even_heads, with_aliases};
use crate::graph::{Builder, Module, NormConfig};
use crate::nn::{self, AttentionConfig, MlpConfig};
use crate::{Architecture, Context, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = with_aliases(config, &gpt2::ALIASES);
    let config = &config.with_defaults(json!({
        "n_embd": 4096, "n_layer": 28, "n_head": 16, "rotary_dim": 64,
        "max_position_embeddings": config.or("n_positions", 2048usize)?,
    }));
    let heads = even_heads(config, "n_head")?;
    let hidden_size = heads.query * heads.dim;
    let rope_config = rope::with_rotary_dim(config, heads.dim)?;
    let (rope, context) = rope::read(&rope_config, heads.dim, "full_attention")?;
    let attention = AttentionConfig {
        rope: Some(rope.into()),
        rope_interleave: true,
        ..AttentionConfig::new(heads)
    };
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let mlp = MlpConfig::plain(
        config.or("n_inner", 4 * hidden_size)?,
        activation(config, "activation_function", "gelu_new")?,
        ["fc_in", "fc_out"],
    );

    let mut b = Builder::decoder(hidden_size);
    let x = b.layers("h", count(config, "n_layer")?, b.input(), |b, layer, x| {
        let attn = layer.at("attn");
        let h = norm.apply(layer.at("ln_1"), x);
        let attended = nn::attention(b, &attn, &h, &attention)?;
        mlp.add(b, &layer.at("mlp"), &h, x);
        Ok(b.linear_add(attn.linear("out_proj"), attended, x))
    })?;
    let graph = b.finish(norm.apply(Module::model().at("ln_f"), x));

    let context = Context {
        source: "n_positions".into(),
        ..context
    };
    let vocab_size = config.or("vocab_size", 50400)?;
    let is_tied = config.or("tie_word_embeddings", false)?;
    Ok(Architecture {
        prefixes: &["transformer.", ""],
        embedding: &["wte"],
        ..Architecture::new(graph, vocab_size, context, is_tied)
    })
}
