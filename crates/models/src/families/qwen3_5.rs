//! Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, perhaps
//! with experts.

use checkpoint::Config;
use ops::{Activation, DeltaGates, GatedDeltaHeads, MAX_CONV_KERNEL_SIZE, NormKind, Result};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{qwen3_moe, text_part};
use crate::Architecture;
use crate::config_keys::{expect_silu, layer_types, without};
use crate::graph::{Builder, Input, Layer, Module, SelectedKeys, Value};
use crate::nn::{self, DeltaConfig, DeltaWeights, QkNorm, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        build(config, &read_config(config)?, DeltaWeights::fused)
    })
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let mut config = without(config, &["mlp_only_layers", "decoder_sparse_step"])
            .with_defaults(json!({
                "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8,
            }));
        // transformers does not read this key here.
        config.set("norm_topk_prob", json!(true));
        build(&config, &read_moe_config(&config)?, DeltaWeights::fused)
    })
}

pub fn read_next(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(
        json!({"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}),
    );
    build(
        config,
        &read_moe_config(config)?,
        DeltaWeights::fused_by_heads,
    )
}

pub fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    })))?;
    config.expect("attn_output_gate", true)?;
    config.expect("layer_scale", false)?;
    c.norm.kind = NormKind::GemmaRms;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    Ok(c)
}

pub fn read_moe_config(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512, "norm_topk_prob": true,
    }));
    let mut c = read_config(config)?;
    if config.is_on("num_experts") {
        let shared_size = config.or("shared_expert_intermediate_size", 512)?;
        qwen3_moe::read_experts(config, &mut c, shared_size)?;
    }
    Ok(c)
}

pub fn read_delta(config: &Config, c: &LlamaConfig) -> Result<DeltaConfig> {
    let heads = GatedDeltaHeads {
        key: config.or("linear_num_key_heads", 16)?,
        value: config.or("linear_num_value_heads", 32)?,
        key_dim: config.or("linear_key_head_dim", 128)?,
        value_dim: config.or("linear_value_head_dim", 128)?,
        conv_kernel_size: config.or("linear_conv_kernel_dim", 4)?,
        decays_by_channel: false,
    };
    if heads.conv_kernel_size > MAX_CONV_KERNEL_SIZE {
        return Err(config.invalid(
            "linear_conv_kernel_dim",
            &format!("at most {MAX_CONV_KERNEL_SIZE}"),
        ));
    }
    // It is the convolution's activation too.
    expect_silu(config, "hidden_act")?;
    let output = match config.get::<String>("output_gate_type")?.as_deref() {
        Some("silu" | "swish") | None => Activation::Silu,
        Some("sigmoid") => Activation::Sigmoid,
        Some(_) => return Err(config.invalid("output_gate_type", "silu or sigmoid")),
    };
    DeltaConfig::new(
        heads,
        DeltaGates {
            output,
            ..DeltaGates::default()
        },
        c.norm.epsilon,
    )
}

fn build(
    config: &Config,
    c: &LlamaConfig,
    delta_weights: fn(&Module, usize, GatedDeltaHeads) -> DeltaWeights,
) -> Result<Architecture> {
    let delta = read_delta(config, c)?;
    let interval = config.or("full_attention_interval", 4usize)?;
    let is_linear = layer_types(config, c.num_layers, "linear_attention", |layer| {
        (layer + 1) % interval != 0
    })?;

    let record = |b: &mut Builder, layer: &Layer, x: Value, is_linear: bool| {
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        if is_linear {
            let linear_attn = layer.at("linear_attn");
            let weights = delta_weights(&linear_attn, x.width, delta.heads);
            let h = nn::gated_delta_net(b, &linear_attn, &h, weights, &delta)?;
            b.linear_add(linear_attn.linear("out_proj"), h, x);
        } else {
            let self_attn = layer.at("self_attn");
            let h = gated_attention(b, &self_attn, &h, c, None)?;
            b.linear_add(c.o_proj(&self_attn), h, x);
        }
        Ok(llama::mlp_block(b, layer, x, c))
    };
    let model = c.build(|b, layer, x, _| record(b, layer, x, is_linear[layer.index]))?;
    Mtp::qwen(c.num_layers).add_to(model, config, c.norm, 0, |b, layer, x| {
        record(b, layer, x, false)
    })
}

/// In `q_proj`, each head's query is followed by a sigmoid gate for its output.
pub fn gated_attention(
    b: &mut Builder,
    self_attn: &Module,
    x: &Input,
    c: &LlamaConfig,
    selected: Option<SelectedKeys>,
) -> Result<Value> {
    let heads = c.attention.heads;
    let mut qkv = Qkv::separate(self_attn, x.width(), &c.attention);
    let q_proj = qkv.q.linear.weight(2 * qkv.q.outputs, x.width());
    qkv.q = q_proj.rows_of_groups(heads.query, 0..heads.dim);
    let gate = q_proj.rows_of_groups(heads.query, heads.dim..2 * heads.dim);
    let h = c.attention.attend(b, self_attn, qkv, x, selected)?;
    Ok(b.gate(gate, Activation::Sigmoid, x, h))
}
