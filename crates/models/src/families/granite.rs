//! IBM's Granite: Llama with μP's multipliers, with or without experts, and since 4.0 with Mamba2
//! in most layers.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::config_keys::{choose_by_layer, expect_silu, factor, spelling};
use crate::graph::{Builder, Layer, Value};
use crate::nn::{self, Mamba2Config, MlpConfig, MlpNames, MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    finish(config, read_config(config)?.build(layer)?)
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    let mut c = read_config(config)?;
    c.mlp_module = &["block_sparse_moe"];
    c.moes = vec![Some(read_experts(config, &c)?); c.num_layers];
    finish(config, c.build(layer)?)
}

fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    attention_block(b, layer, x, c)?;
    Ok(llama::mlp_block(b, layer, x, c))
}

pub fn read_hybrid(config: &Config) -> Result<Architecture> {
    let config =
        &config.with_defaults(json!({"num_local_experts": 8, "shared_intermediate_size": 1024}));
    let mut c = read_config(config)?;
    let key = "position_embedding_type";
    match config.get::<String>(key)?.as_deref() {
        Some("rope") => {}
        Some("nope") | None => c.attention.rope = None,
        Some(_) => return Err(config.invalid(key, "rope or nope")),
    }
    let choices = [
        ("mamba", true),
        ("linear_attention", true),
        ("attention", false),
        ("full_attention", false),
    ];
    let key = spelling(config, &["layers_block_type", "layer_types"]);
    let is_mamba = choose_by_layer(config, key, c.num_layers, &choices, |_| true)?;
    let mut mamba2 = None;
    if is_mamba.contains(&true) {
        expect_silu(config, "hidden_act")?;
        let expanded = config.or("mamba_expand", 2usize)? * c.hidden_size;
        mamba2 = Some(Mamba2Config::read_prefixed(
            config,
            expanded,
            c.norm.epsilon,
        )?);
    }
    let moe = config
        .is_on("num_local_experts")
        .then(|| read_experts(config, &c))
        .transpose()?;
    let mut shared_mlp = None;
    if moe.is_none() || config.is_on("shared_intermediate_size") {
        shared_mlp = Some(MlpConfig {
            // GGUF splits it.
            names: if config.or("shared_mlp_is_fused", true)? {
                MlpNames::Fused(["input_linear", "output_linear"])
            } else {
                MlpNames::LLAMA
            },
            intermediate_size: config.require("shared_intermediate_size")?,
            has_bias: false,
            ..c.mlp
        });
    }

    let model = c.build(|b, layer, x, c| {
        if let Some(mamba2) = mamba2.as_ref().filter(|_| is_mamba[layer.index]) {
            let mamba = layer.at("mamba");
            let h = c.norm.apply(layer.at("input_layernorm"), x);
            let h = nn::mamba2(b, &mamba, &h, mamba2)?;
            let out_proj = mamba.linear("out_proj").with_bias(mamba2.use_bias);
            b.linear_add(out_proj.scaled(residual_multiplier(c)), h, x);
        } else {
            attention_block(b, layer, x, c)?;
        }
        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        let routed = moe.map(|moe| moe.forward(b, &layer.at("block_sparse_moe"), &h));
        if let Some(shared_mlp) = &shared_mlp {
            shared_mlp.add(b, &layer.at("shared_mlp"), &h, x);
        }
        Ok(routed.map_or(x, |routed| b.add(routed, x)))
    })?;
    finish(config, model)
}

fn attention_block(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let h = nn::attention(b, &self_attn, &h, &c.attention)?;
    Ok(b.linear_add(c.o_proj(&self_attn).scaled(residual_multiplier(c)), h, x))
}

/// Every block's output is scaled as the MLP's is.
fn residual_multiplier(c: &LlamaConfig) -> f32 {
    c.mlp.scale
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(config)?;
    c.attention.scale = factor(config, "attention_multiplier", 1.0)?;
    c.mlp.scale = factor(config, "residual_multiplier", 1.0)?;
    Ok(c)
}

fn read_experts(config: &Config, c: &LlamaConfig) -> Result<MoeConfig> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 11008, "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    Ok(MoeConfig {
        router: &["router.layer", "router"],
        routed_scaling_factor: residual_multiplier(c),
        ..MoeConfig::read(config, MoeKeys::MIXTRAL, c.mlp.activation)?
    })
}

fn finish(config: &Config, model: Architecture) -> Result<Architecture> {
    Ok(Architecture {
        embedding_scale: factor(config, "embedding_multiplier", 1.0)?,
        logit_scale: Some(factor(config, "logits_scaling", 1.0)?.recip()),
        ..model
    })
}
