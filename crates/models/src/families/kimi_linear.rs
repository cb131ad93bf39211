//! Kimi Linear (arXiv:2510.26692): Kimi delta attention in most layers, and MLA with no positions
//! (NoPE) in the rest.

use checkpoint::Config;
use ops::{Activation, DeltaGates, GatedDeltaHeads, Result};
use serde_json::json;

use super::deepseek_v3::{self, DeepseekConfig};
use super::llama;
use crate::Architecture;
use crate::config_keys::{expect_silu, layer_types};
use crate::nn::{self, DeltaConfig};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 27, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 1024,
        "n_shared_experts": 1, "routed_scaling_factor": 2.446, "first_k_dense_replace": 1,
    }));
    expect_silu(config, "hidden_act")?;
    config.expect("mla_use_nope", true)?;
    let DeepseekConfig { base: c, mla } = deepseek_v3::read_config(config)?;
    let kda = read_kda(config, c.norm.epsilon)?;
    let section = config.section("linear_attn_config")?.unwrap_or_default();
    // This list counts from 1.
    let kda_layers = section.get::<Vec<usize>>("kda_layers")?;
    let by_default = |layer: usize| match &kda_layers {
        Some(layers) => layers.contains(&(layer + 1)),
        None => layer == 0 || !layer.is_multiple_of(4),
    };
    let is_linear = layer_types(config, c.num_layers, "linear_attention", by_default)?;

    c.build(|b, layer, x, c| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        if is_linear[layer.index] {
            let h = nn::kimi_delta_attention(b, &self_attn, &h, &kda)?;
            b.linear_add(self_attn.linear("o_proj"), h, x);
        } else {
            let h = nn::mla(b, &self_attn, &h, mla, None)?;
            b.linear_add(c.o_proj(&self_attn), h, x);
        }
        Ok(llama::mlp_block(b, layer, x, c))
    })
}

/// From `linear_attn_config`, or else from the keys that begin with `linear_`.
pub fn read_kda(config: &Config, epsilon: f32) -> Result<DeltaConfig> {
    let section = config.section("linear_attn_config")?.unwrap_or_default();
    let size = |inner, outer, default: usize| section.or(inner, config.or(outer, default)?);
    let num_heads = size("num_heads", "linear_num_heads", 32)?;
    let head_dim = size("head_dim", "linear_head_dim", 128)?;
    let heads = GatedDeltaHeads {
        key: num_heads,
        value: num_heads,
        key_dim: head_dim,
        value_dim: head_dim,
        conv_kernel_size: size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)?,
        decays_by_channel: true,
    };
    let gates = DeltaGates {
        output: Activation::Sigmoid,
        ..DeltaGates::default()
    };
    DeltaConfig::new(heads, gates, epsilon)
}

/// The least that the logarithm of a decay may be.
pub fn lower_bound(config: &Config, key: &str) -> Result<f32> {
    let bound: f64 = config.or(key, -5.0)?;
    if !(-80.0..=0.0).contains(&bound) {
        return Err(config.invalid(key, "from -80 to 0"));
    }
    Ok(bound as f32)
}
