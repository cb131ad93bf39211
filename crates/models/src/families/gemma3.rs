use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{gemma2, text_part};
use crate::{Architecture, Context, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, text)
}

fn text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(
        json!({"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}),
    );
    let period = config.or(
        "sliding_window_pattern",
        config.or("_sliding_window_pattern", 6)?,
    )?;
    let mut model = gemma2::base(config, period)?;
    // transformers gives this family's attention no soft-cap, whatever the config says.
    model.blocks.qk_norm = true;
    model.blocks.attention_cap = None;

    // Windowed layers have a rope of their own, which the older spelling's scaling does not touch.
    let mut local = config.clone();
    local.set(
        "rope_theta",
        json!(config.positive("rope_local_base_freq")?.unwrap_or(10_000.0)),
    );
    local.set("rope_scaling", json!(null));
    local.set(
        "rope_parameters",
        json!(
            config
                .raw("rope_parameters")
                .and_then(|all| all.get("sliding_attention"))
        ),
    );
    model.blocks.ropes.push(
        rope::read(
            &local,
            model.blocks.layers[0].heads.dim,
            "sliding_attention",
        )?
        .0,
    );
    model
        .blocks
        .layers
        .iter_mut()
        .for_each(|layer| layer.rope = layer.window.is_some().into());

    // Gemma 3's max_position_embeddings already counts its scaling.
    let length = config.require("max_position_embeddings")?;
    if length < model.context.length {
        model.context = Context {
            length,
            source: "max_position_embeddings, with rope scaling already applied".into(),
            is_hard: false,
        };
    }
    Ok(model)
}
