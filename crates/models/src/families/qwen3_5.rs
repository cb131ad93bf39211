//! Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, perhaps with experts.

use checkpoint::Config;
use ops::{Activation, GatedDeltaHeads, MAX_CONV_KERNEL_SIZE, NormKind, Result, Role};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::text_part;
use crate::Architecture;
use crate::config_keys::layer_types;
use crate::graph::{Builder, Input, Layer, Module, Value};
use crate::nn::{self, MlpConfig, MoeConfig, MoeKeys, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        build(config, &read_config(config)?, llama::mlp_block)
    })
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let config = &config.with_defaults(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        }));
        let c = read_config(config)?;
        let keys = MoeKeys {
            num_experts: "num_experts",
            top_k: "num_experts_per_tok",
            intermediate_size: "moe_intermediate_size",
        };
        let moe = MoeConfig::read(config, keys, c.mlp.activation)?;
        let shared_expert = MlpConfig {
            intermediate_size: config.or("shared_expert_intermediate_size", 512)?,
            ..c.mlp
        };
        build(config, &c, |b, layer, x, c| {
            moe_block(b, layer, x, c, &moe, &shared_expert)
        })
    })
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    })))?;
    c.norm.kind = NormKind::GemmaRms;
    c.attention.qk_norm = Some(c.norm);
    Ok(c)
}

fn build(
    config: &Config,
    c: &LlamaConfig,
    mlp_block: impl Fn(&mut Builder, &Layer, Value, &LlamaConfig) -> Value,
) -> Result<Architecture> {
    let linear_heads = GatedDeltaHeads {
        key: config.or("linear_num_key_heads", 16)?,
        value: config.or("linear_num_value_heads", 32)?,
        key_dim: config.or("linear_key_head_dim", 128)?,
        value_dim: config.or("linear_value_head_dim", 128)?,
        conv_kernel_size: config.or("linear_conv_kernel_dim", 4)?,
    };
    if linear_heads.conv_kernel_size > MAX_CONV_KERNEL_SIZE {
        return Err(config.invalid(
            "linear_conv_kernel_dim",
            &format!("at most {MAX_CONV_KERNEL_SIZE}"),
        ));
    }
    let interval = config.or("full_attention_interval", 4usize)?;
    let is_linear = layer_types(config, c.num_layers, "linear_attention", |layer| {
        (layer + 1) % interval != 0
    })?;

    let mut model = c.build(|b, layer, x, c| {
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        if is_linear[layer.index] {
            let linear_attn = layer.at("linear_attn");
            let h = nn::gated_delta_net(b, &linear_attn, &h, linear_heads, c.norm.epsilon)?;
            b.linear_add(linear_attn.linear("out_proj"), h, x);
        } else {
            let self_attn = layer.at("self_attn");
            let h = gated_attention(b, &self_attn, &h, c)?;
            b.linear_add(c.o_proj(&self_attn), h, x);
        }
        Ok(mlp_block(b, layer, x, c))
    })?;
    model.unused_tensors.push("mtp.".into());
    Ok(model)
}

/// In `q_proj`, each head's query is followed by a sigmoid gate for its output.
fn gated_attention(
    b: &mut Builder,
    self_attn: &Module,
    x: &Input,
    c: &LlamaConfig,
) -> Result<Value> {
    let head_dim = c.attention.heads.dim;
    let mut qkv = Qkv::separate(self_attn, x.width(), &c.attention);
    let q_size = qkv.q.outputs;
    let q_proj = qkv.q.linear.weight(2 * q_size, x.width());
    qkv.q = q_proj.gather(q_size, move |row| row + row / head_dim * head_dim);
    let gate = q_proj.gather(q_size, move |row| row + (row / head_dim + 1) * head_dim);

    let qkv = qkv.project(b, x);
    let h = b.attention(c.attention.op(self_attn), qkv)?;
    Ok(b.gate(gate, Activation::Sigmoid, x, h))
}

fn moe_block(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    moe: &MoeConfig,
    shared_config: &MlpConfig,
) -> Value {
    let mlp = layer.at("mlp");
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    let routed = b.moe(moe.op(&mlp, x.width), &h, &h);

    // The shared expert's gate is one number a token. It is applied to the intermediate values, so
    // that `down_proj` can add to the residual stream.
    let shared_expert = mlp.at("shared_expert");
    let shared = nn::gate_up(b, &shared_expert, &h, shared_config);
    let gate = mlp
        .linear("shared_expert_gate")
        .with_role(Role::Exact)
        .weight(1, x.width);
    b.gate(
        gate.gather(shared.width, |_| 0),
        Activation::Sigmoid,
        &h,
        shared,
    );
    b.linear_add(shared_config.down_proj(&shared_expert), shared, x);
    b.add(routed, x)
}
