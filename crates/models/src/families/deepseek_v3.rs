//! DeepSeek-V3: latent attention, and experts that are chosen within groups.

use checkpoint::Config;
use ops::{Heads, Result};
use serde_json::json;

use super::{llama, routing};
use crate::blocks::{Experts, Latent, Mixing, Routing};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "q_lora_rank": 1536, "n_shared_experts": 1,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    }));
    let latent = Latent {
        query_rank: config.get("q_lora_rank")?,
        rank: config.or("kv_lora_rank", 512)?,
        unturned: config.or("qk_nope_head_dim", 128)?,
        turned: config.or("qk_rope_head_dim", 64)?,
        value: config.or("v_head_dim", 128)?,
        is_interleaved: config.or("rope_interleave", true)?,
    };
    if !latent.turned.is_multiple_of(2) {
        return Err(config.invalid("qk_rope_head_dim", "even"));
    }
    config.set("head_dim", json!(latent.turned));
    let mut model = llama::read(&config)?;
    let experts = experts(&config)?;
    let scaling = config
        .section("rope_scaling")?
        .or(config.section("rope_parameters")?)
        .unwrap_or_default();
    let magnitude = rope::yarn_magnitude(
        scaling.or("factor", 1.0)?,
        scaling.or("mscale_all_dim", 0.0)?,
    );
    let scale = magnitude.powi(2) / ((latent.unturned + latent.turned) as f64).sqrt();
    let first = config.or("first_k_dense_replace", 3u32)? as usize;
    let shared = config.or("n_shared_experts", 0u32)?.min(1024);
    for (index, layer) in model.blocks.layers.iter_mut().enumerate() {
        layer.heads = Heads {
            kv: 1,
            dim: latent.turned + latent.rank,
            ..layer.heads
        };
        layer.mixing = Mixing::Latent(latent);
        layer.attention_scale = scale as f32;
        if index >= first {
            (layer.experts, layer.inner) = (Some(experts), experts.inner * shared as usize);
        }
    }
    // The layer after the last predicts further tokens.
    model
        .unused_tensors
        .push(format!("layers.{}.", model.num_layers()));
    Ok(model)
}

fn experts(config: &Config) -> Result<Routing> {
    config.expect("scoring_func", "sigmoid")?;
    config.expect("topk_method", "noaux_tc")?;
    config.expect("moe_layer_freq", 1)?;
    let keys = [
        "n_routed_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
    ];
    let experts = routing(config, keys, config.or("norm_topk_prob", true)?)?;
    let groups: usize = config.or("n_group", 8)?;
    let kept: usize = config.or("topk_group", 4)?;
    if groups > 32 || experts.count % groups != 0 {
        return Err(config.invalid("n_group", "a divisor of n_routed_experts, and at most 32"));
    }
    if kept > groups || kept * (experts.count / groups) < experts.active {
        return Err(config.invalid(
            "topk_group",
            "at most n_group, and enough to hold num_experts_per_tok",
        ));
    }
    let gain = config.positive("routed_scaling_factor")?.unwrap_or(2.5) as f32;
    Ok(Routing {
        kind: Experts::Grouped { groups, kept, gain },
        ..experts
    })
}
