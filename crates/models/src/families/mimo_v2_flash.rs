//! MiMo-V2-Flash (arXiv:2601.02780) and MiMo-V2.5: short sliding windows with attention sinks in
//! most layers, and values that are narrower than keys.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{deepseek_v3, text_part};
use crate::Architecture;
use crate::config_keys::{epsilon, factor, flags_by_layer, spelling, without};
use crate::graph::{Attention, Builder, Layer, Module, Value};
use crate::nn::{AttentionConfig, MoeConfig, MoeKeys, Qkv};

struct MimoAttention {
    v_head_dim: usize,
    value_scale: f32,
    sliding_kv_heads: usize,
    has_sliding_sinks: bool,
    has_full_sinks: bool,
    /// If there is a fused `qkv_proj`, the runs of queries, keys and values that it has.
    fused_shards: Option<usize>,
}

pub fn read(config: &Config) -> Result<Architecture> {
    let mut model = text_part(config, read_text)?;
    model.unused_tensors.push("speech_embeddings.".into());
    Ok(model)
}

fn read_text(config: &Config) -> Result<Architecture> {
    let mut config = without(config, &["n_shared_experts"]).with_defaults(json!({
        "vocab_size": 152576, "intermediate_size": 16384, "num_hidden_layers": 48,
        "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128,
        "max_position_embeddings": 131072, "rope_theta": 5e6,
        "sliding_window": 129, "attention_value_scale": 0.707, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    }));
    // This spelling does not count the token itself.
    if let Some(size) = config.get::<usize>("sliding_window_size")? {
        config.set("sliding_window", json!(size + 1));
    }
    let config = &with_partial_rope(&config)?;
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
    let model = c.build(|b, layer, x, c| {
        attention_block(b, layer, x, c, &attention)?;
        Ok(llama::mlp_block(b, layer, x, c))
    })?;
    let Some(sliding_layer) = c.sliding_windows.iter().position(Option::is_some) else {
        return Ok(model);
    };
    let mtp = Mtp::within(Module::model().at("mtp.layers.0"), "final_layernorm");
    mtp.add_to(model, config, c.norm, sliding_layer, |b, layer, x| {
        attention_block(b, layer, x, &c, &attention)?;
        Ok(llama::dense_mlp_block(b, layer, x, &c, "pre_mlp_layernorm"))
    })
}

/// transformers has a default for `partial_rotary_factor` only where RoPE is not scaled.
fn with_partial_rope(config: &Config) -> Result<Config> {
    let defaults = json!({"partial_rotary_factor": 0.334});
    let by_type = config.section("rope_parameters")?.unwrap_or_default();
    if !by_type.mentions("full_attention") {
        return Ok(config.with_defaults(defaults));
    }
    let mut filled = json!({});
    for layer_type in ["full_attention", "sliding_attention"] {
        let mut parameters = by_type.section(layer_type)?.unwrap_or_default();
        let is_scaled = parameters
            .raw("rope_type")
            .is_some_and(|name| name != "default");
        if !is_scaled && config.raw("partial_rotary_factor").is_none() {
            parameters = parameters.with_defaults(defaults.clone());
        }
        filled[layer_type] = json!(parameters.entries());
    }
    let mut config = config.clone();
    config.set("rope_parameters", filled);
    Ok(config)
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
    let mut qkv = mimo.qkv(&self_attn, x.width, &config);
    if v_head_dim < head_dim {
        // Each head's last row fills it up to the width of a key, and that output is dropped.
        qkv.v = qkv.v.gather(qkv.k.outputs, move |row| {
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
    let attention = Attention {
        sinks,
        ..config.op(&self_attn)
    };
    let h = b.attention(attention, qkv)?;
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
        // The FP8 weights are as tensor parallelism left them, in a shard for each KV head.
        let quantization = config.section("quantization_config")?.unwrap_or_default();
        let shards = if quantization.is_on("weight_block_size") {
            heads.kv
        } else {
            1
        };
        let sliding_kv_heads: usize = config.or("swa_num_key_value_heads", 2 * heads.kv)?;
        if !sliding_kv_heads.is_multiple_of(shards) {
            let expected = "a multiple of num_key_value_heads";
            return Err(config.invalid("swa_num_key_value_heads", expected));
        }
        let layout = config.get::<String>("attention_projection_layout")?;
        Ok(Self {
            fused_shards: (layout.as_deref() == Some("fused_qkv")).then_some(shards),
            sliding_kv_heads,
            v_head_dim,
            value_scale: factor(config, "attention_value_scale", 1.0)?,
            has_sliding_sinks: config.or("add_swa_attention_sink_bias", true)?,
            has_full_sinks: config.or("add_full_attention_sink_bias", false)?,
        })
    }

    /// With the values as narrow as they are stored.
    fn qkv(&self, self_attn: &Module, hidden_size: usize, config: &AttentionConfig) -> Qkv {
        let mut qkv = Qkv::separate(self_attn, hidden_size, config);
        let value_rows = config.heads.kv * self.v_head_dim;
        let Some(shards) = self.fused_shards else {
            qkv.v = qkv.v.linear.weight(value_rows, hidden_size);
            return qkv;
        };
        let rows = qkv.q.outputs + qkv.k.outputs + value_rows;
        let fused = self_attn
            .linear("qkv_proj")
            .with_bias(config.qkv_bias)
            .weight(rows, hidden_size);
        let first_key = qkv.q.outputs / shards;
        let first_value = first_key + qkv.k.outputs / shards;
        qkv.q = fused.rows_of_groups(shards, 0..first_key);
        qkv.k = fused.rows_of_groups(shards, first_key..first_value);
        qkv.v = fused.rows_of_groups(shards, first_value..rows / shards);
        qkv
    }
}
