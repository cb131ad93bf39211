//! Qwen3.5: mostly recurrent layers, with gated attention in the rest, and perhaps experts.

use checkpoint::Config;
use ops::{GatedDeltaHeads, NormKind, Result};
use serde_json::json;

use super::{layer_types, llama, routing, text_part};
use crate::Architecture;
use crate::blocks::{Experts, Mixing, Routing};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, base)
}

pub fn read_with_experts(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let config = &config.with_defaults(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        }));
        let mut model = base(config)?;
        let inner = config.or("shared_expert_intermediate_size", 512)?;
        let experts = routing(
            config,
            [
                "num_experts",
                "num_experts_per_tok",
                "moe_intermediate_size",
            ],
            true,
        )?;
        for layer in &mut model.blocks.layers {
            layer.experts = Some(Routing {
                kind: Experts::WithGatedMlp,
                ..experts
            });
            layer.inner = inner;
        }
        Ok(model)
    })
}

fn base(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
    }));
    let heads = GatedDeltaHeads {
        key: config.or("linear_num_key_heads", 16)?,
        value: config.or("linear_num_value_heads", 32)?,
        key_dim: config.or("linear_key_head_dim", 128)?,
        value_dim: config.or("linear_value_head_dim", 128)?,
        conv_kernel_size: config.or("linear_conv_kernel_dim", 4)?,
    };
    if heads.conv_kernel_size > 8 {
        return Err(config.invalid("linear_conv_kernel_dim", "at most 8"));
    }
    let mut model = llama::read(config)?;
    let period = config.or("full_attention_interval", 4usize)?;
    let recurs = layer_types(&model, config, "linear_attention", |layer| {
        (layer + 1) % period != 0
    })?;
    model
        .blocks
        .layers
        .iter_mut()
        .zip(recurs)
        .filter(|(_, recurs)| *recurs)
        .for_each(|(layer, _)| layer.mixing = Mixing::GatedDeltaNet(heads));
    model.blocks.norm = NormKind::GemmaRms;
    model.blocks.qk_norm = true;
    model.blocks.gates_attention = true;
    model.unused_tensors.push("mtp.".into());
    Ok(model)
}
