//! poolside's Laguna: attention with a softplus gate and a number of heads for each layer, and
//! experts.

use checkpoint::Config;
use ops::{Activation, Result, Rope};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::config_keys::{by_layer, factor, limit};
use crate::nn::{MoeConfig, MoeKeys, OutputGate, QkNorm, SharedExpert};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 100352, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 40, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 131072, "sliding_window": 512,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    }));
    let ropes = json!({
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    });
    let config = &rope::with_default_parameters(&config, ropes);
    let mut c = LlamaConfig::read(config)?;
    if config.is_on("sliding_window") {
        c.read_sliding_windows(config, |_| false)?;
    }
    c.sliding_rope = Some(read_sliding_rope(config, c.attention.heads.dim)?.into());
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.attention.output_gate = Some(read_gate(config)?);
    let has_sinks = config.or("swa_attention_sink_enabled", false)?;
    let num_heads = by_layer(config, "num_attention_heads_per_layer", c.num_layers)?;

    config.expect("moe_apply_router_weight_on_input", false)?;
    config.expect("norm_topk_prob", true)?;
    let correction_bias = &[
        "experts.e_score_correction_bias",
        "gate.e_score_correction_bias",
    ];
    let shared_size = config.or("shared_expert_intermediate_size", 512)?;
    let moe = MoeConfig {
        router_soft_cap: limit(config, "moe_router_logit_softcapping")?,
        routed_scaling_factor: factor(config, "moe_routed_scaling_factor", 1.0)?,
        shared: SharedExpert::new(&["shared_expert", "shared_experts"], c.mlp, shared_size),
        ..MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?.with_sigmoid(correction_bias)
    };
    c.read_sparse_layers(config, moe, |layer| layer > 0)?;

    c.build(|b, layer, x, c| {
        let mut attention = c.attention_of(layer);
        if let Some(num_heads) = &num_heads {
            attention.heads.query = num_heads[layer.index];
        }
        if has_sinks && attention.sliding_window.is_some() {
            attention.sinks = Some("sink");
        }
        llama::attention_block(b, layer, x, c, &attention)?;
        Ok(llama::mlp_block(b, layer, x, c))
    })
}

/// Older configs have one RoPE for all layers, or `swa_rope_parameters` beside it.
fn read_sliding_rope(config: &Config, head_dim: usize) -> Result<Rope> {
    let config = match config.section("swa_rope_parameters")? {
        Some(parameters) => &rope::with_parameters(config, json!(parameters.entries())),
        None => config,
    };
    let (rope, _) = rope::read(config, head_dim, "sliding_attention")?;
    Ok(rope)
}

fn read_gate(config: &Config) -> Result<OutputGate> {
    let is_per_head = match config.raw("gating") {
        None => true,
        Some(gating) if gating == true || gating == "per-head" => true,
        // transformers has a gate even where this is false.
        Some(gating) if gating == false || gating == "per-element" => false,
        Some(_) => return Err(config.invalid("gating", "per-head or per-element")),
    };
    Ok(OutputGate {
        name: "g_proj",
        activation: Activation::Softplus,
        is_per_head,
    })
}
