//! MiMo-V2-Flash (arXiv:2601.02780): short sliding windows with attention sinks in most layers, and
//! values that are narrower than keys.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::deepseek_v3;
use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::config_keys::{epsilon, factor, flags_by_layer, spelling};
use crate::graph::{Attention, Builder, Layer, Value};
use crate::nn::{MoeConfig, MoeKeys, Qkv};

struct MimoAttention {
    v_head_dim: usize,
    value_scale: f32,
    sliding_kv_heads: usize,
    has_sliding_sinks: bool,
    has_full_sinks: bool,
}

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 152576, "intermediate_size": 16384, "num_hidden_layers": 48,
        "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128,
        "max_position_embeddings": 131072, "rope_theta": 5e6, "partial_rotary_factor": 0.334,
        "sliding_window": 129, "attention_value_scale": 0.707, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    }));
    // This spelling does not count the token itself.
    if let Some(size) = config.get::<usize>("sliding_window_size")? {
        config.set("sliding_window", json!(size + 1));
    }
    let config = &config;
    let mut c = LlamaConfig::read(config)?;
    c.norm.epsilon = epsilon(
        config,
        spelling(config, &["layernorm_epsilon", "rms_norm_eps"]),
        1e-5,
    )?;
    c.o_bias = false;
    let pattern = flags_by_layer(config, "hybrid_layer_pattern", c.num_layers)?;
    c.read_sliding_windows(config, |layer| match &pattern {
        Some(is_sliding) => is_sliding[layer],
        None => layer > 0 && (layer + 1) % 6 != 0,
    })?;
    c.read_sliding_rope(
        config,
        config.positive("swa_rope_theta")?.unwrap_or(10_000.0),
    )?;

    deepseek_v3::expect_routing(config)?;
    let moe = MoeConfig::read_grouped(config, MoeKeys::DEEPSEEK, c.mlp)?;
    let is_sparse = flags_by_layer(config, "moe_layer_freq", c.num_layers)?;
    c.read_sparse_layers(config, moe, |layer| {
        is_sparse.as_ref().map_or(layer > 0, |flags| flags[layer])
    })?;

    let attention = MimoAttention::read(config, &c)?;
    c.build(|b, layer, x, c| {
        attention_block(b, layer, x, c, &attention)?;
        Ok(llama::mlp_block(b, layer, x, c))
    })
}

fn attention_block(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    mimo: &MimoAttention,
) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let mut config = c.attention_of(layer);
    let is_sliding = config.sliding_window.is_some();
    if is_sliding {
        config.heads.kv = mimo.sliding_kv_heads;
    }
    let head_dim = config.heads.dim;
    let v_head_dim = mimo.v_head_dim;
    let mut qkv = Qkv::separate(&self_attn, x.width, &config);
    if v_head_dim < head_dim {
        // Each head's last row fills it up to the width of a key, and that output is dropped.
        let v_proj = qkv.v.linear.weight(config.heads.kv * v_head_dim, x.width);
        qkv.v = v_proj.gather(qkv.k.outputs, move |row| {
            row / head_dim * v_head_dim + (row % head_dim).min(v_head_dim - 1)
        });
        config.options.v_head_dim = Some(v_head_dim);
    }
    let has_sinks = if is_sliding {
        mimo.has_sliding_sinks
    } else {
        mimo.has_full_sinks
    };
    let sinks = has_sinks.then(|| {
        self_attn
            .at_any(&["attention_sink_bias", "sinks"])
            .into_vector(config.heads.query)
    });

    let qkv = qkv.project(b, &c.norm.apply(layer.at("input_layernorm"), x));
    let h = b.attention(
        Attention {
            sinks,
            ..config.op(&self_attn)
        },
        qkv,
    )?;
    Ok(b.linear_add(c.o_proj(&self_attn).scaled(mimo.value_scale), h, x))
}

impl MimoAttention {
    fn read(config: &Config, c: &LlamaConfig) -> Result<Self> {
        let heads = c.attention.heads;
        let v_head_dim: usize = config.or("v_head_dim", heads.dim)?;
        if v_head_dim > heads.dim {
            return Err(config.invalid("v_head_dim", "at most head_dim"));
        }
        config.expect("swa_num_attention_heads", heads.query)?;
        config.expect("swa_head_dim", heads.dim)?;
        config.expect("swa_v_head_dim", v_head_dim)?;
        Ok(Self {
            v_head_dim,
            value_scale: factor(config, "attention_value_scale", 1.0)?,
            sliding_kv_heads: config.or("swa_num_key_value_heads", 2 * heads.kv)?,
            has_sliding_sinks: config.or("add_swa_attention_sink_bias", true)?,
            has_full_sinks: config.or("add_full_attention_sink_bias", false)?,
        })
    }
}
