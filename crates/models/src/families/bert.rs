//! BERT, and RoBERTa, which differs in where its positions begin and in its classifier.

use checkpoint::Config;
use ops::{NormKind, Result};
use serde_json::json;

use super::{activation, count, even_heads};
use crate::blocks::{Blocks, Encoder, LayerShape, Names, Up};
use crate::{Architecture, Context, Task};

const NAMES: Names = Names {
    prefixes: &["", "bert.", "roberta."],
    embedding: "embeddings.word_embeddings",
    positions: "embeddings.position_embeddings",
    final_norm: "embeddings.LayerNorm",
    layers: "encoder.layer",
    attention_norm: "attention.output.LayerNorm",
    mlp_norm: "output.LayerNorm",
    output_norms: None,
    attention: "attention",
    qkv: &["self.query", "self.key", "self.value"],
    attention_out: "output.dense",
    mlp: "",
    up: Up::Ungated("intermediate.dense"),
    down: "output.dense",
    transposed: false,
};

pub fn read(config: &Config) -> Result<Architecture> {
    Ok(Architecture {
        classifier: &["bert.pooler.dense", "classifier"],
        ..base(config, 0)?
    })
}

pub fn read_roberta(config: &Config) -> Result<Architecture> {
    let model = base(config, config.or("pad_token_id", 1u32)? as usize + 1)?;
    Ok(Architecture {
        classifier: &["classifier.dense", "classifier.out_proj"],
        ..model
    })
}

fn base(config: &Config, first_position: usize) -> Result<Architecture> {
    let config = &config.with_defaults(
        json!({"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}),
    );
    config.expect("position_embedding_type", "absolute")?;
    config.expect("is_decoder", false)?;
    let (hidden, heads) = even_heads(config, "num_attention_heads")?;
    let positions = config.or("max_position_embeddings", 512)?;
    if positions <= first_position {
        return Err(config.invalid("max_position_embeddings", "more than pad_token_id + 1"));
    }
    let layer = LayerShape::new(heads, config.or("intermediate_size", 3072)?);
    let blocks = Blocks {
        positions: Some(positions),
        norm: NormKind::Layer,
        epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-12) as f32,
        activation: activation(config, "hidden_act", "gelu")?,
        encoder: Some(Encoder {
            types: config.or("type_vocab_size", 2)?,
            first_position,
        }),
        biases: [true; 3],
        ..Blocks::new(
            hidden,
            vec![layer; count(config, "num_hidden_layers")?],
            NAMES,
        )
    };
    let source = "max_position_embeddings, the size of its table of positions".into();
    let context = Context {
        length: positions - first_position,
        source,
        is_hard: true,
    };
    Ok(Architecture {
        task: Task::Embed,
        unused_tensors: ["cls.", "pooler.", "token_type_ids"]
            .map(String::from)
            .into(),
        ..Architecture::new(blocks, config.or("vocab_size", 30522)?, context, false)
    })
}
