//! SigLIP's vision encoder (Zhai et al., arXiv:2303.15343): a ViT on square images of one size.

use checkpoint::Config;
use ops::{ImageShape, Result, Role};

use super::embed_patches;
use crate::Vision;
use crate::config_keys::{activation, count, epsilon, even_heads};
use crate::graph::{Builder, Ids, Input, Module, NormConfig};
use crate::nn::{self, AttentionConfig, MlpConfig};

/// Records the encoder, and gives its last hidden states for the family's projector to read.
pub fn record(config: &Config, shape: ImageShape) -> Result<(Builder, Input)> {
    Vision::check_sizes(shape, 1, 1)?;
    let heads = even_heads(config, "num_attention_heads")?;
    let hidden_size = heads.query * heads.dim;
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-6)?);
    let attention = AttentionConfig {
        qkv_bias: true,
        ..AttentionConfig::new(heads)
    };
    let mlp_config = MlpConfig::plain(
        config.or("intermediate_size", 3072)?,
        activation(config, "hidden_act", "gelu_pytorch_tanh")?,
        ["fc1", "fc2"],
    );

    let embeddings = Module::model().at("embeddings");
    let (mut b, x) = embed_patches(
        config,
        embeddings.at("patch_embedding"),
        shape.patch.pow(2),
        hidden_size,
    )?;
    let num_patches = shape.side.map_or(1, |side| (side / shape.patch).pow(2));
    let table = embeddings
        .linear("position_embedding")
        .with_role(Role::Exact);
    let positions = b.embed(
        table.weight(num_patches, hidden_size),
        Ids::PatchPositions,
        1.0,
    );
    b.add(positions, x);

    let x = b.layers(
        "encoder.layers",
        count(config, "num_hidden_layers")?,
        x,
        |b, layer, x| {
            let self_attn = layer.at("self_attn");
            let h = norm.apply(layer.at("layer_norm1"), x);
            let h = nn::attention(b, &self_attn, &h, &attention)?;
            b.linear_add(self_attn.linear("out_proj").with_bias(true), h, x);

            let h = norm.apply(layer.at("layer_norm2"), x);
            Ok(mlp_config.add(b, &layer.at("mlp"), &h, x))
        },
    )?;
    Ok((b, norm.apply(Module::model().at("post_layernorm"), x)))
}
