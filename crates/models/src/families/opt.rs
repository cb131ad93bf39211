//! OPT (arXiv:2205.01068): learned positions, and norms before each block or, in one size, after.

use checkpoint::Config;
use ops::{Result, Role};
use serde_json::json;

use crate::config_keys::{activation, count, even_heads};
use crate::graph::{Builder, Ids, Input, Module, NormConfig, Value};
use crate::nn::{self, AttentionConfig, MlpConfig};
use crate::{Architecture, Context};

/// The rows of the table of positions that come before the first.
const OFFSET: usize = 2;

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(
        json!({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}),
    );
    let heads = even_heads(config, "num_attention_heads")?;
    let hidden_size = heads.query * heads.dim;
    let embedding_size = config.or("word_embed_proj_dim", hidden_size)?;
    let num_positions = config.or("max_position_embeddings", 2048)?;
    let has_bias = config.or("enable_bias", true)?;
    let attention = AttentionConfig {
        qkv_bias: has_bias,
        ..AttentionConfig::new(heads)
    };
    let mlp = MlpConfig {
        has_bias,
        ..MlpConfig::plain(
            config.or("ffn_dim", 3072)?,
            activation(config, "activation_function", "relu")?,
            ["fc1", "fc2"],
        )
    };
    let mut norm = NormConfig::layer_norm(1e-5);
    if !config.or("layer_norm_elementwise_affine", true)? {
        norm = norm.without_weight();
    }
    let is_pre_norm = config.or("do_layer_norm_before", true)?;
    let before = |module: Module, x: Value| {
        if is_pre_norm {
            norm.apply(module, x)
        } else {
            x.into()
        }
    };
    let after = |b: &mut Builder, module: Module, x: Value| {
        if is_pre_norm {
            x
        } else {
            b.norm(norm.apply(module, x))
        }
    };

    let decoder = Module::model();
    let mut b = Builder::decoder(embedding_size);
    let mut x = b.input();
    if embedding_size != hidden_size {
        x = b.linear(decoder.linear("project_in"), x, hidden_size);
    }
    let table = decoder
        .linear("embed_positions")
        .with_role(Role::Exact)
        .weight(OFFSET + num_positions, hidden_size);
    let positions = b.embed(table, Ids::Positions { offset: OFFSET }, 1.0);
    b.add(positions, x);
    let num_layers = count(config, "num_hidden_layers")?;
    let x = b.layers("layers", num_layers, x, |b, layer, x| {
        let self_attn = layer.at("self_attn");
        let attention_norm = layer.at("self_attn_layer_norm");
        let h = before(attention_norm.clone(), x);
        let h = nn::attention(b, &self_attn, &h, &attention)?;
        b.linear_add(self_attn.linear("out_proj").with_bias(has_bias), h, x);
        let x = after(b, attention_norm, x);

        let mlp_norm = layer.at("final_layer_norm");
        mlp.add(b, layer, &before(mlp_norm.clone(), x), x);
        Ok(after(b, mlp_norm, x))
    })?;
    let mut output: Input = x.into();
    if !config.or("_remove_final_layer_norm", false)? {
        output = before(decoder.at("final_layer_norm"), x);
    }
    if embedding_size != hidden_size {
        output = b
            .linear(decoder.linear("project_out"), output, embedding_size)
            .into();
    }

    let context = Context::learned(num_positions, "max_position_embeddings");
    let vocab_size = config.or("vocab_size", 50272)?;
    let is_tied = config.or("tie_word_embeddings", true)?;
    Ok(Architecture {
        prefixes: &["model.decoder.", "decoder."],
        ..Architecture::new(b.finish(output), vocab_size, context, is_tied)
    })
}
