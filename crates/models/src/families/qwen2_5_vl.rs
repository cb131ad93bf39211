use checkpoint::Config;
use ops::{ImageShape, LengthRule, Result, Rope};
use serde_json::json;

use super::{activation, count, even_heads, llama, qwen2};
use crate::blocks::{Blocks, LayerShape, Names};
use crate::{Architecture, Vision, rope};

const NAMES: Names = Names {
    prefixes: &["visual.", "model.visual."],
    embedding: "patch_embed.proj",
    final_norm: "merger.ln_q",
    layers: "blocks",
    attention_norm: "norm1",
    mlp_norm: "norm2",
    attention: "attn",
    qkv: &["qkv"],
    attention_out: "proj",
    ..llama::NAMES
};

pub fn read(config: &Config) -> Result<Architecture> {
    let text = config.section("text_config")?.unwrap_or(config.clone()).with_defaults(json!({
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80,
    }));
    let mut model = qwen2::read(&text)?;
    rope::add_axes(&text, &mut model.blocks.ropes[0])?;
    model.blocks.names.prefixes = &[
        "model.",
        "model.language_model.",
        "language_model.model.",
        "language_model.",
    ];
    model.tie_word_embeddings |= config.or("tie_word_embeddings", false)?;
    let token = config
        .get("image_token_id")?
        .or(text.get("image_token_id")?)
        .unwrap_or(151_655);
    Ok(Architecture {
        vision: Some(tower(
            &config.section("vision_config")?.unwrap_or_default(),
            token,
        )?),
        ..model
    })
}

fn tower(config: &Config, token: u32) -> Result<Vision> {
    let config = &config.with_defaults(json!({
        "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16, "window_size": 112,
    }));
    let (hidden, heads) = even_heads(config, "num_heads")?;
    if heads.dim % 4 != 0 {
        return Err(config.invalid("num_heads", "such that a head's width is a multiple of 4"));
    }
    let shape = ImageShape {
        patch: config.or("patch_size", 14)?,
        merge: config.or("spatial_merge_size", 2)?,
        side: None,
    };
    let window = config.require::<usize>("window_size")? / shape.merge / shape.patch;
    if window == 0 {
        return Err(config.invalid("window_size", "at least the pixels of one token"));
    }
    let full = config.or::<Vec<u32>>("fullatt_block_indexes", vec![7, 15, 23, 31])?;
    let inner = config.require("intermediate_size")?;
    let layer = |index| LayerShape {
        window: (!full.contains(&index)).then_some(window),
        ..LayerShape::new(heads, inner)
    };
    // Half of the pairs turn with the height and half with the width, at the same frequencies.
    let theta = config
        .section("rope_parameters")?
        .unwrap_or_default()
        .positive("rope_theta")?
        .unwrap_or(10_000.0);
    let pairs = heads.dim / 4;
    let rope = Rope {
        frequencies: (0..2 * pairs)
            .map(|pair| theta.powf(-((pair % pairs) as f64) / pairs as f64) as f32)
            .collect(),
        axes: (0..2 * pairs)
            .map(|pair| 1 + (pair / pairs) as u8)
            .collect(),
        magnitude: 1.0,
        rule: LengthRule::Fixed,
    };
    let blocks = Blocks {
        ropes: vec![rope],
        activation: activation(config, "hidden_act", "silu")?,
        biases: [true; 3],
        ..Blocks::new(
            hidden,
            (0..count(config, "depth")? as u32).map(layer).collect(),
            NAMES,
        )
    };
    let frames = config.or("temporal_patch_size", 2)?;
    let merger = &["merger.mlp.0", "merger.mlp.2"];
    Ok(Vision {
        shape,
        image_token_id: token,
        max_image_tokens: 1,
        blocks,
        frames,
        merger,
        holds_merger: true,
    })
}
