//! SmolVLM's family: a SigLIP tower on square tiles, before a Llama.

use checkpoint::Config;
use ops::{ImageShape, NormKind, Result};
use serde_json::json;

use super::{activation, count, even_heads, llama};
use crate::blocks::{Blocks, LayerShape, Names, Up};
use crate::{Architecture, Vision};

const NAMES: Names = Names {
    prefixes: &["model.vision_model."],
    embedding: "embeddings.patch_embedding",
    positions: "embeddings.position_embedding",
    final_norm: "post_layernorm",
    layers: "encoder.layers",
    attention_norm: "layer_norm1",
    mlp_norm: "layer_norm2",
    attention_out: "out_proj",
    up: Up::Ungated("fc1"),
    down: "fc2",
    ..llama::NAMES
};

pub fn read(config: &Config) -> Result<Architecture> {
    let text = config
        .section("text_config")?
        .unwrap_or(Config::new("config.json", json!({"rms_norm_eps": 1e-5}))?);
    if text
        .get::<String>("model_type")?
        .is_some_and(|kind| kind != "llama")
    {
        return Err(text.invalid("model_type", "llama"));
    }
    let mut model = llama::read(&text)?;
    model.blocks.names.prefixes = &["model.text_model."];
    Ok(Architecture {
        tie_word_embeddings: config.or("tie_word_embeddings", false)?,
        vision: Some(tower(config)?),
        ..model
    })
}

fn tower(outer: &Config) -> Result<Vision> {
    let config = &outer
        .section("vision_config")?
        .unwrap_or_default()
        .with_defaults(json!({
            "hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16,
        }));
    let (hidden, heads) = even_heads(config, "num_attention_heads")?;
    let side: usize = config.or("image_size", 224)?;
    let patch: usize = config.or("patch_size", 32)?;
    let layer = LayerShape::new(heads, config.or("intermediate_size", 3072)?);
    let blocks = Blocks {
        positions: Some((side / patch).pow(2)),
        norm: NormKind::Layer,
        epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
        activation: activation(config, "hidden_act", "gelu_pytorch_tanh")?,
        biases: [true; 3],
        ..Blocks::new(
            hidden,
            vec![layer; count(config, "num_hidden_layers")?],
            NAMES,
        )
    };
    Ok(Vision {
        shape: ImageShape {
            patch,
            merge: outer.or("scale_factor", 2)?,
            side: Some(side),
        },
        image_token_id: outer.or("image_token_id", 128_257)?,
        max_image_tokens: 1,
        blocks,
        frames: 1,
        merger: &["model.connector.modality_projection.proj"],
        holds_merger: false,
    })
}
