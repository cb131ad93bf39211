//! Step 3.5 Flash (arXiv:2602.10604) and Step 3.7: a gate for each head, more heads in the layers
//! with a sliding window, and experts whose SwiGLU may be clamped.

use checkpoint::Config;
use ops::{Activation, NormKind, Result};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::text_part;
use crate::config_keys::{
    by_layer, count, factor, flags_by_layer, layer_types, sparse_layers, spelling,
};
use crate::graph::{Builder, Layer, Value};
use crate::nn::{MlpConfig, MoeConfig, MoeKeys, OutputGate, QkNorm};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

fn read_text(config: &Config) -> Result<Architecture> {
    let kv_heads: usize = config.or("num_attention_groups", 8)?;
    let config = config.with_defaults(json!({
        "vocab_size": 128815, "intermediate_size": 11264, "num_hidden_layers": 45,
        "num_attention_heads": 64, "num_key_value_heads": kv_heads,
        "head_dim": 128, "max_position_embeddings": 128000, "rms_norm_eps": 1e-5,
        "n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 1280,
    }));
    let config = &with_rope_by_type(&config)?;
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| false)?;
    c.read_sliding_rope(config, 10_000.0)?;
    c.norm.kind = NormKind::GemmaRms;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    if config.or("use_head_wise_attn_gate", true)? {
        c.attention.output_gate = Some(OutputGate::sigmoid("g_proj", true));
    }
    if config.is_on("use_rope_layers")
        && let Some(has_rope) = flags_by_layer(config, "use_rope_layers", c.num_layers)?
    {
        c.nope_layers = has_rope.into_iter().map(|has_rope| !has_rope).collect();
    }
    if let Some(scalar) = config.positive("query_pre_attn_scalar")? {
        c.attention.scale = scalar.sqrt().recip() as f32;
    }
    let other = config
        .section("attention_other_setting")?
        .unwrap_or_default();
    let sliding_heads = config.or(
        "num_sliding_attention_heads",
        other.or("num_attention_heads", c.attention.heads.query)?,
    )?;

    let keys = MoeKeys {
        num_experts: &["moe_num_experts", "num_experts", "n_routed_experts"],
        top_k: &["moe_top_k", "num_experts_per_tok"],
        ..MoeKeys::QWEN
    };
    let mut moe = MoeConfig::read(config, keys, Activation::Silu)?.with_sigmoid(&["router_bias"]);
    config.expect("moe_router_activation", "sigmoid")?;
    config.expect("use_moe_router_bias", true)?;
    moe.norm_topk_prob = config.or("norm_expert_weight", true)?;
    moe.routed_scaling_factor = factor(config, "moe_router_scaling_factor", 1.0)?;
    let shared_size = config.or(
        spelling(config, &["share_expert_dims", "share_expert_dim"]),
        1280,
    )?;
    let is_sparse = read_sparse_layers(config, c.num_layers)?;
    let routed_activations = read_activations(config, "swiglu_limits", c.num_layers)?;
    let dense_activations = read_activations(config, "swiglu_limits_shared", c.num_layers)?;

    let attention_block = |b: &mut Builder, layer: &Layer, x: Value| {
        let mut attention = c.attention_of(layer);
        if attention.sliding_window.is_some() {
            attention.heads.query = sliding_heads;
        }
        llama::attention_block(b, layer, x, &c, &attention)
    };
    let model = c.build(|b, layer, x, c| {
        attention_block(b, layer, x)?;

        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        let mlp = MlpConfig {
            activation: dense_activations[layer.index],
            ..c.mlp
        };
        if !is_sparse[layer.index] {
            return Ok(mlp.add(b, &layer.at("mlp"), &h, x));
        }
        let moe = MoeConfig {
            activation: routed_activations[layer.index],
            ..moe
        };
        let routed = moe.forward(b, &layer.at("moe"), &h);
        mlp.with_size(shared_size)
            .add(b, &layer.at("share_expert"), &h, x);
        Ok(b.add(routed, x))
    })?;

    // The list goes on into the MTP layers.
    let mtp_type = config
        .raw("layer_types")
        .and_then(|types| types.get(c.num_layers));
    let is_sliding = mtp_type.is_some_and(|name| name == "sliding_attention");
    let mut windows = c.sliding_windows.iter();
    let Some(like_layer) = windows.position(|window| window.is_some() == is_sliding) else {
        return Ok(model);
    };
    let mut mtp = Mtp::after_layers(c.num_layers, "transformer.shared_head.norm");
    mtp.lm_head = Some(mtp.layer.at("transformer.shared_head.output"));
    mtp.recycles_normed = false;
    mtp.add_to(model, config, c.norm, like_layer, |b, layer, x| {
        attention_block(b, layer, x)?;
        Ok(llama::dense_mlp_block(
            b,
            layer,
            x,
            &c,
            "post_attention_layernorm",
        ))
    })
}

/// The released configs list RoPE's settings layer by layer. Only full attention is scaled.
fn with_rope_by_type(config: &Config) -> Result<Config> {
    let by_type = config.section("rope_parameters")?.unwrap_or_default();
    if by_type.mentions("full_attention") || by_type.mentions("sliding_attention") {
        return Ok(config.clone());
    }
    if config.is_on("yarn_only_types") && config.is_on("rope_scaling") {
        config.expect("yarn_only_types", json!(["full_attention"]))?;
    }
    let num_layers = count(config, "num_hidden_layers")?;
    let is_sliding = layer_types(config, num_layers, "sliding_attention", |_| false)?;
    let thetas = by_layer::<f64>(config, "rope_theta", num_layers)?;
    let shares = by_layer::<f64>(config, "partial_rotary_factors", num_layers)?;
    let first_of_type = |sliding: bool| {
        is_sliding
            .iter()
            .position(|&other| other == sliding)
            .unwrap_or(0)
    };
    for (key, values) in [("rope_theta", &thetas), ("partial_rotary_factors", &shares)] {
        if let Some(values) = values
            && (0..num_layers)
                .any(|layer| values[layer] != values[first_of_type(is_sliding[layer])])
        {
            return Err(config.invalid(key, "the same for all layers of one type"));
        }
    }
    let settings = |sliding: bool| {
        let layer = first_of_type(sliding);
        json!({
            "rope_theta": thetas.as_ref().map(|thetas| thetas[layer]),
            "partial_rotary_factor": shares.as_ref().map(|shares| shares[layer]),
        })
    };
    let full = config
        .section("rope_scaling")?
        .unwrap_or(by_type)
        .with_defaults(settings(false));
    let parameters = json!({"full_attention": full.entries(), "sliding_attention": settings(true)});
    let mut config = rope::with_parameters(config, parameters);
    config.set("rope_theta", json!(null));
    Ok(config)
}

fn read_sparse_layers(config: &Config, num_layers: usize) -> Result<Vec<bool>> {
    let key = "moe_layers_enum";
    let listed: Option<Vec<u32>> = match config.raw(key).and_then(|list| list.as_str()) {
        Some(text) => {
            let invalid = |_| config.invalid(key, "layers' numbers, with commas between");
            let words = text
                .split(',')
                .map(str::trim)
                .filter(|word| !word.is_empty());
            Some(
                words
                    .map(str::parse)
                    .collect::<std::result::Result<_, _>>()
                    .map_err(invalid)?,
            )
        }
        None => config.get(key)?,
    };
    let flags = flags_by_layer(config, "moe_layer_freq", num_layers)?;
    sparse_layers(config, num_layers, |layer| match (&listed, &flags) {
        (Some(layers), _) => layers.contains(&(layer as u32)),
        (None, Some(flags)) => flags[layer],
        (None, None) => layer >= 3,
    })
}

/// From a list of SwiGLU's limits. A layer has none if its limit is 0, null or left out.
pub fn read_activations(config: &Config, key: &str, num_layers: usize) -> Result<Vec<Activation>> {
    let mut limits: Vec<Option<f64>> = config.or(key, Vec::new())?;
    limits.resize(num_layers, None);
    let activation = |limit: Option<f64>| match limit {
        Some(limit) if limit > 0.0 => Activation::SwigluStep {
            limit: limit as f32,
        },
        _ => Activation::Silu,
    };
    Ok(limits.into_iter().map(activation).collect())
}
