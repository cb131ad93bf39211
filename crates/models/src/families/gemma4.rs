//! Gemma 4: wider heads where attention is global, and perhaps shared keys, per-layer embeddings or
//! experts.

use checkpoint::Config;
use ops::{Heads, NormKind, Result};
use serde_json::json;

use super::{gemma2, routing, text_part};
use crate::blocks::{Blocks, Experts, Mixing, Routing};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, text)
}

fn text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072, "sliding_window": 512,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    if config
        .section("rope_scaling")?
        .is_some_and(|own| !own.entries().is_empty() && !own.mentions("full_attention"))
    {
        return Err(config.invalid(
            "rope_scaling",
            "left out, or given for each type of layer: Gemma 4 has two ropes",
        ));
    }
    let mut model = gemma2::base(config, 6)?;
    let local = model.blocks.layers[0].heads;
    let last = model.num_layers() - 1;
    model.blocks.layers[last].window = None;
    let ties_values = config.or("attention_k_eq_v", false)?;
    let global = global_heads(config, &model)?;
    let experts = config.or("enable_moe_block", false)?.then(|| {
        routing(
            config,
            ["num_experts", "top_k_experts", "moe_intermediate_size"],
            true,
        )
    });
    let experts = experts.transpose()?.map(|experts| Routing {
        kind: Experts::WithNormedMlp,
        ..experts
    });
    for layer in &mut model.blocks.layers {
        layer.attention_scale = 1.0;
        layer.rope = layer.window.is_some().into();
        layer.experts = experts;
        if layer.window.is_none() {
            layer.heads = global;
            layer.mixing = if ties_values {
                Mixing::TiedValues
            } else {
                Mixing::Attention
            };
        }
    }
    share_keys(config, &mut model)?;
    let per_layer =
        Some(config.or("hidden_size_per_layer_input", 256u32)? as usize).filter(|&width| width > 0);
    if per_layer > Some(4096) {
        return Err(config.invalid("hidden_size_per_layer_input", "at most 4096"));
    }
    if per_layer.is_some()
        && config.or("vocab_size_per_layer_input", 262_144usize)? != model.vocab_size
    {
        return Err(config.invalid("vocab_size_per_layer_input", "the same as vocab_size"));
    }
    model.blocks = Blocks {
        ropes: vec![
            rope::read(config, global.dim, "full_attention")?.0,
            rope::read(config, local.dim, "sliding_attention")?.0,
        ],
        norm: NormKind::Rms,
        attention_cap: None,
        qk_norm: true,
        value_norm: true,
        scales_layers: true,
        per_layer,
        ..model.blocks
    };
    Ok(model)
}

/// Newer configs give them layer by layer.
fn global_heads(config: &Config, model: &Architecture) -> Result<Heads> {
    let local = model.blocks.layers[0].heads;
    let Some(by_layer) = config.section("per_layer_config")? else {
        let kv = config.get("num_global_key_value_heads")?.filter(|_| {
            config
                .raw("attention_k_eq_v")
                .is_none_or(|ties| ties == true)
        });
        return Ok(Heads {
            kv: kv.unwrap_or(local.kv),
            dim: config.or("global_head_dim", 512)?,
            ..local
        });
    };
    let mut heads = vec![local; model.num_layers()];
    let invalid = || {
        config.invalid(
            "per_layer_config",
            "one head_dim and num_key_value_heads for all full_attention layers",
        )
    };
    for key in by_layer.entries().keys() {
        let own = by_layer.section(key)?.unwrap_or_default();
        let layer = key.parse().ok().and_then(|at: usize| heads.get_mut(at));
        *layer.ok_or_else(invalid)? = Heads {
            kv: own.or("num_key_value_heads", local.kv)?,
            dim: own.or("head_dim", local.dim)?,
            ..local
        };
    }
    let global = heads[heads.len() - 1];
    let is_usual = model.blocks.layers.iter().zip(heads).all(|(layer, own)| {
        own == if layer.window.is_some() {
            local
        } else {
            global
        }
    });
    is_usual.then_some(global).ok_or_else(invalid)
}

/// Each of the last layers reads the keys and values of the last layer of its kind that has its
/// own.
fn share_keys(config: &Config, model: &mut Architecture) -> Result<()> {
    let layers = &mut model.blocks.layers;
    let count = config.or("num_kv_shared_layers", 0u32)? as usize;
    let first = layers.len().saturating_sub(count);
    let widening = 1 + usize::from(config.or("use_double_wide_mlp", false)?);
    for index in first..layers.len() {
        let source = layers[..first]
            .iter()
            .rposition(|own| own.window == layers[index].window);
        let source = source.ok_or_else(|| {
            config.invalid(
                "num_kv_shared_layers",
                "such that a layer of each kind comes before them",
            )
        })?;
        layers[index].mixing = Mixing::Shared(source);
        layers[index].inner = layers[index].inner * widening;
        model
            .unused_tensors
            .extend(["k_", "v_"].map(|start| format!("layers.{index}.self_attn.{start}")));
    }
    Ok(())
}
