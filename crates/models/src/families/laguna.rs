//! poolside's Laguna: attention with a softplus gate and a number of heads for each layer, and
//! experts.

use checkpoint::Config;
use ops::{Activation, Result};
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
    let full = json!({"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}});
    let config = &rope::with_default_parameters(&config, full);
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| false)?;
    c.read_sliding_rope(config, 10_000.0)?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    let is_per_head = config
        .raw("gating")
        .is_none_or(|gating| gating == true || gating == "per-head");
    c.attention.output_gate = Some(OutputGate {
        name: "g_proj",
        activation: Activation::Softplus,
        is_per_head,
    });
    let num_heads = by_layer(config, "num_attention_heads_per_layer", c.num_layers)?;

    config.expect("moe_apply_router_weight_on_input", false)?;
    let correction_bias = &[
        "experts.e_score_correction_bias",
        "gate.e_score_correction_bias",
    ];
    let moe = MoeConfig {
        router_soft_cap: limit(config, "moe_router_logit_softcapping")?,
        routed_scaling_factor: factor(config, "moe_routed_scaling_factor", 1.0)?,
        shared: SharedExpert::new(
            &["shared_expert", "shared_experts"],
            c.mlp,
            config.or("shared_expert_intermediate_size", 512)?,
        ),
        ..MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?.with_sigmoid(correction_bias)
    };
    c.read_sparse_layers(config, moe, |layer| layer > 0)?;

    c.build(|b, layer, x, c| {
        let mut attention = c.attention_of(layer);
        if let Some(num_heads) = &num_heads {
            attention.heads.query = num_heads[layer.index];
        }
        llama::attention_block(b, layer, x, c, &attention)?;
        Ok(llama::mlp_block(b, layer, x, c))
    })
}
