//! DeepSeek-V3 (arXiv:2412.19437): MLA, and experts with grouped top-k routing beside shared ones.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::config_keys::MAX_COUNT;
use crate::nn::{self, MlaConfig, MlpConfig, MoeConfig};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "q_lora_rank": 1536, "n_shared_experts": 1, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    }));
    for (key, default) in [
        ("n_group", 8.0),
        ("topk_group", 4.0),
        ("routed_scaling_factor", 2.5),
    ] {
        // These take their defaults even where they are null.
        if config.raw(key).is_none() {
            config.set(key, json!(default));
        }
    }
    let mla = read_mla(&config)?;
    config.set("head_dim", json!(mla.qk_rope_head_dim));
    let c = LlamaConfig::read(&config)?;

    config.expect("scoring_func", "sigmoid")?;
    config.expect("topk_method", "noaux_tc")?;
    config.expect("moe_layer_freq", 1)?;
    let moe = MoeConfig::read_grouped(&config, c.mlp.activation)?;
    let first_moe_layer = config.or("first_k_dense_replace", 3u32)? as usize;
    let num_shared = (config.or("n_shared_experts", 0u32)? as usize).min(MAX_COUNT);
    let shared_config = MlpConfig {
        intermediate_size: num_shared * moe.intermediate_size,
        ..c.mlp
    };

    let mut model = c.build(|b, layer, x, c| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let h = nn::mla(b, &self_attn, &h, mla, c.attention.rope.clone())?;
        b.linear_add(c.o_proj(&self_attn), h, x);
        if layer.index < first_moe_layer {
            return Ok(llama::mlp_block(b, layer, x, c));
        }

        let mlp = layer.at("mlp");
        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        let routed = b.moe(moe.op(&mlp, x.width), &h, &h);
        if num_shared > 0 {
            let shared_experts = mlp.at("shared_experts");
            let shared = nn::gate_up(b, &shared_experts, &h, &shared_config);
            b.linear_add(shared_config.down_proj(&shared_experts), shared, x);
        }
        Ok(b.add(routed, x))
    })?;
    // The layer after the last is for multi-token prediction.
    model
        .unused_tensors
        .push(format!("layers.{}.", c.num_layers));
    Ok(model)
}

fn read_mla(config: &Config) -> Result<MlaConfig> {
    let qk_nope_head_dim: usize = config.or("qk_nope_head_dim", 128)?;
    let qk_rope_head_dim: usize = config.or("qk_rope_head_dim", 64)?;
    if !qk_rope_head_dim.is_multiple_of(2) {
        return Err(config.invalid("qk_rope_head_dim", "even"));
    }
    let scaling = config
        .section("rope_scaling")?
        .or(config.section("rope_parameters")?)
        .unwrap_or_default();
    let mscale = rope::yarn_mscale(
        scaling.or("factor", 1.0)?,
        scaling.or("mscale_all_dim", 0.0)?,
    );
    Ok(MlaConfig {
        num_heads: config.require("num_attention_heads")?,
        q_lora_rank: config.get("q_lora_rank")?,
        kv_lora_rank: config.or("kv_lora_rank", 512)?,
        qk_nope_head_dim,
        qk_rope_head_dim,
        v_head_dim: config.or("v_head_dim", 128)?,
        rope_interleave: config.or("rope_interleave", true)?,
        attention_bias: config.or("attention_bias", false)?,
        scale: (mscale.powi(2) / ((qk_nope_head_dim + qk_rope_head_dim) as f64).sqrt()) as f32,
    })
}
