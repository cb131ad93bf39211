//! Qwen2.5-VL's vision encoder (arXiv:2502.13923): any resolution, 2D RoPE and window attention.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Activation, ImageShape, Result, Rope, RopeScaling};
use serde_json::json;

use super::embed_patches;
use crate::Vision;
use crate::config_keys::{activation, count, even_heads};
use crate::graph::{Module, NormConfig};
use crate::nn::{AttentionConfig, MlpConfig, Qkv};

pub fn read(config: &Config, image_token_id: u32, out_hidden_size: usize) -> Result<Vision> {
    let config = &config.with_defaults(json!({
        "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16,
        "window_size": 112,
    }));
    let heads = even_heads(config, "num_heads")?;
    if heads.dim % 4 != 0 {
        return Err(config.invalid("num_heads", "such that a head's width is a multiple of 4"));
    }
    let hidden_size = heads.query * heads.dim;
    let shape = ImageShape {
        patch: config.or("patch_size", 14)?,
        merge: config.or("spatial_merge_size", 2)?,
        side: None,
    };
    let window = config.require::<usize>("window_size")? / shape.merge / shape.patch;
    if window == 0 {
        return Err(config.invalid("window_size", "at least the pixels of one token"));
    }
    let temporal_patch_size = config.or("temporal_patch_size", 2)?;
    Vision::check_sizes(shape, temporal_patch_size, window)?;
    let full_attention = config.or::<Vec<u32>>("fullatt_block_indexes", vec![7, 15, 23, 31])?;
    let norm = NormConfig::rms(1e-6);
    let rope = Arc::new(rope_2d(config, heads.dim)?);
    let mlp_config = MlpConfig {
        has_bias: true,
        ..MlpConfig::new(
            config.require("intermediate_size")?,
            activation(config, "hidden_act", "silu")?,
        )
    };

    let pixels = temporal_patch_size * shape.patch.pow(2);
    let (mut b, x) = embed_patches(
        config,
        Module::model().at("patch_embed.proj"),
        pixels,
        hidden_size,
    )?;
    let x = b.layers("blocks", count(config, "depth")?, x, |b, layer, x| {
        let attention = AttentionConfig {
            sliding_window: (!full_attention.contains(&(layer.index as u32))).then_some(window),
            rope: Some(rope.clone()),
            qkv_bias: true,
            ..AttentionConfig::new(heads)
        };
        let attn = layer.at("attn");
        let h = norm.apply(layer.at("norm1"), x);
        let qkv = Qkv::fused(attn.at("qkv"), hidden_size, &attention).project(b, &h);
        let h = b.attention(attention.op(&attn), qkv)?;
        b.linear_add(attn.linear("proj").with_bias(true), h, x);

        let h = norm.apply(layer.at("norm2"), x);
        Ok(mlp_config.add(b, &layer.at("mlp"), &h, x))
    })?;

    let merger = Module::model().at("merger");
    let tokens = b.merge_patches(norm.apply(merger.at("ln_q"), x), shape.merge.pow(2));
    let merger_mlp = MlpConfig {
        has_bias: false,
        ..MlpConfig::plain(tokens.width, Activation::Gelu, ["mlp.0", "mlp.2"])
    };
    let h = merger_mlp.up(&mut b, &merger, &tokens.into());
    let embeddings = b.linear(merger_mlp.down_proj(&merger), h, out_hidden_size);
    Ok(Vision {
        shape,
        image_token_id,
        max_image_tokens: 1,
        graph: Arc::new(b.finish(embeddings)),
        prefixes: &["visual.", "model.visual."],
        temporal_patch_size,
    })
}

/// Half of the pairs rotate with the height and half with the width, at the same frequencies.
fn rope_2d(config: &Config, head_dim: usize) -> Result<Rope> {
    let parameters = config.section("rope_parameters")?.unwrap_or_default();
    let theta = parameters.positive("rope_theta")?.unwrap_or(10_000.0);
    let pairs_per_axis = head_dim / 4;
    let frequency =
        |pair: usize| theta.powf(-((pair % pairs_per_axis) as f64) / pairs_per_axis as f64) as f32;
    Ok(Rope {
        inv_freq: (0..2 * pairs_per_axis).map(frequency).collect(),
        axes: (0..2 * pairs_per_axis)
            .map(|pair| 1 + (pair / pairs_per_axis) as u8)
            .collect(),
        attention_factor: 1.0,
        scaling: RopeScaling::Fixed,
    })
}
