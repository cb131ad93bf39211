//! BERT (Devlin et al., arXiv:1810.04805), and RoBERTa, which differs in its first position and its
//! classifier.

use checkpoint::Config;
use ops::{Result, Role};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon, even_heads};
use crate::graph::{Builder, Ids, Module, NormConfig};
use crate::nn::{AttentionConfig, MlpConfig, Qkv};
use crate::{Architecture, Context, Task};

pub fn read(config: &Config) -> Result<Architecture> {
    Ok(Architecture {
        classifier: &["bert.pooler.dense", "classifier"],
        ..build(config, 0)?
    })
}

pub fn read_roberta(config: &Config) -> Result<Architecture> {
    let first_position = config.or("pad_token_id", 1u32)? as usize + 1;
    Ok(Architecture {
        classifier: &["classifier.dense", "classifier.out_proj"],
        ..build(config, first_position)?
    })
}

fn build(config: &Config, first_position: usize) -> Result<Architecture> {
    let config = &config.with_defaults(
        json!({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}),
    );
    config.expect("position_embedding_type", "absolute")?;
    config.expect("is_decoder", false)?;
    let heads = even_heads(config, "num_attention_heads")?;
    let hidden_size = heads.query * heads.dim;
    let num_positions = config.or("max_position_embeddings", 512)?;
    if num_positions <= first_position {
        return Err(config.invalid("max_position_embeddings", "more than pad_token_id + 1"));
    }
    let num_types = config.or("type_vocab_size", 2)?;
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-12)?);
    let attention = AttentionConfig {
        qkv_bias: true,
        ..AttentionConfig::new(heads)
    };
    let mlp = MlpConfig::plain(
        config.or("intermediate_size", 3072)?,
        activation(config, "hidden_act", "gelu")?,
        ["intermediate.dense", "output.dense"],
    );

    let mut b = Builder::encoder(hidden_size);
    let embeddings = Module::model().at("embeddings");
    let table = |name, rows| {
        embeddings
            .linear(name)
            .with_role(Role::Exact)
            .weight(rows, hidden_size)
    };
    let x = b.input();
    let positions = b.embed(
        table("position_embeddings", num_positions),
        Ids::Positions {
            offset: first_position,
        },
        1.0,
    );
    b.add(positions, x);
    let types = b.embed(
        table("token_type_embeddings", num_types),
        Ids::TokenTypes { count: num_types },
        1.0,
    );
    b.add(types, x);
    let x = b.norm(norm.apply(embeddings.at("LayerNorm"), x));

    let x = b.layers(
        "encoder.layer",
        count(config, "num_hidden_layers")?,
        x,
        |b, layer, x| {
            let self_attn = layer.at("attention");
            let names = ["self.query", "self.key", "self.value"];
            let qkv = Qkv::named(&self_attn, names, hidden_size, &attention).project(b, &x.into());
            let h = b.attention(attention.op(&self_attn), qkv)?;
            b.linear_add(self_attn.linear("output.dense").with_bias(true), h, x);
            let x = b.norm(norm.apply(self_attn.at("output.LayerNorm"), x));

            mlp.add(b, layer, &x.into(), x);
            Ok(b.norm(norm.apply(layer.at("output.LayerNorm"), x)))
        },
    )?;

    let context = Context::learned(num_positions - first_position, "max_position_embeddings");
    Ok(Architecture {
        prefixes: &["", "bert.", "roberta."],
        embedding: &["embeddings.word_embeddings"],
        task: Task::Embed,
        unused_tensors: ["cls.", "pooler.", "token_type_ids"]
            .map(String::from)
            .into(),
        ..Architecture::new(b.finish(x), config.or("vocab_size", 30522)?, context, false)
    })
}
