//! Idefics3 and SmolVLM (arXiv:2408.12637): SigLIP on square tiles, a pixel shuffle, and a Llama.

use std::sync::Arc;

use checkpoint::Config;
use ops::{ImageShape, Result};
use serde_json::json;

use super::llama;
use crate::encoders::siglip;
use crate::graph::Module;
use crate::{Architecture, Vision};

pub fn read(config: &Config) -> Result<Architecture> {
    let text_config = match config.section("text_config")? {
        Some(text_config) => text_config,
        None => Config::new("config.json", json!({"rms_norm_eps": 1e-5}))?,
    };
    if text_config
        .get::<String>("model_type")?
        .is_some_and(|model_type| model_type != "llama")
    {
        return Err(text_config.invalid("model_type", "llama"));
    }
    let model = llama::read(&text_config)?;
    Ok(Architecture {
        prefixes: &["model.text_model."],
        tie_word_embeddings: config.or("tie_word_embeddings", false)?,
        vision: Some(read_vision(config, model.hidden_size())?),
        ..model
    })
}

fn read_vision(config: &Config, out_hidden_size: usize) -> Result<Vision> {
    let vision_config = config
        .section("vision_config")?
        .unwrap_or_default()
        .with_defaults(json!({
            "hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16,
        }));
    let shape = ImageShape {
        patch: vision_config.or("patch_size", 32)?,
        merge: config.or("scale_factor", 2)?,
        side: Some(vision_config.or("image_size", 224)?),
    };
    let (mut b, patches) = siglip::record(&vision_config, shape)?;
    let tokens = b.merge_patches(patches, shape.merge.pow(2));
    let projection = Module::root().linear("model.connector.modality_projection.proj");
    let embeddings = b.linear(projection, tokens, out_hidden_size);
    Ok(Vision {
        shape,
        image_token_id: config.or("image_token_id", 128_257)?,
        max_image_tokens: 1,
        graph: Arc::new(b.finish(embeddings)),
        prefixes: &["model.vision_model."],
        temporal_patch_size: 1,
    })
}
