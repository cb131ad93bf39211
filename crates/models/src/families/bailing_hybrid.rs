//! Ling 3: Kimi delta attention in most layers and gated MLA in the rest, with experts.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::deepseek_v3::{self, DeepseekConfig};
use super::{kimi_linear, llama};
use crate::Architecture;
use crate::config_keys::{expect_silu, layer_types};
use crate::graph::Linear;
use crate::nn::{self, DeltaWeights, OutputGate};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 157184, "hidden_size": 2560, "intermediate_size": 6144,
        "num_hidden_layers": 42, "num_attention_heads": 32, "max_position_embeddings": 262144,
        "rope_theta": 6e6, "n_routed_experts": 512, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "n_shared_experts": 1, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5, "first_k_dense_replace": 2,
    }));
    expect_silu(config, "hidden_act")?;
    let DeepseekConfig { base: mut c, mla } = deepseek_v3::read_config(config)?;
    for moe in c.moes.iter_mut().flatten() {
        moe.correction_bias = Some(&["gate.expert_bias", "gate.e_score_correction_bias"]);
    }
    let head_dim = config.or("linear_head_dim", config.or("head_dim", 128)?)?;
    let conv_kernel_size = config.or("short_conv_kernel_size", 4)?;
    let mut kda = kimi_linear::kda(mla.num_heads, head_dim, conv_kernel_size, c.norm.epsilon)?;
    if config.or("kda_safe_gate", true)? {
        kda.gates.lower_bound = Some(kimi_linear::lower_bound(config, "kda_lower_bound")?);
    }
    let period: usize = config.or("layer_group_size", 6)?;
    let is_linear = layer_types(config, c.num_layers, "linear_attention", |layer| {
        (layer + 1) % period != 0
    })?;

    let model = c.build(|b, layer, x, c| {
        let attention = layer.at_any(&["attention", "self_attn"]);
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let h = if is_linear[layer.index] {
            let weights = DeltaWeights::separate(&attention, x.width, kda.heads, "f_proj");
            nn::gated_delta_net(b, &attention, &h, weights, &kda)?
        } else {
            let attended = nn::mla(b, &attention, &h, mla, c.attention.rope.clone())?;
            OutputGate::sigmoid("g_proj", true).apply(b, &attention, &h, mla.num_heads, attended)
        };
        b.linear_add(Linear::from(attention.at_any(&["dense", "o_proj"])), h, x);
        Ok(llama::mlp_block(b, layer, x, c))
    })?;
    Ok(Architecture {
        embedding: &["word_embeddings", "embed_tokens"],
        ..model
    })
}
