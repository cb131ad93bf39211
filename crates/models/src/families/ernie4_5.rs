//! ERNIE 4.5: Llama with interleaved RoPE, and experts whose softmax has a correction bias.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use crate::Architecture;
use crate::config_keys::count_or;
use crate::graph::Module;
use crate::nn::{MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 18,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128,
    }));
    read_config(&config)?.build(llama::layer)
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 28,
        "num_attention_heads": 20, "num_key_value_heads": 4, "moe_num_experts": 64, "moe_k": 6,
        "moe_intermediate_size": 1536, "moe_num_shared_experts": 2,
    }));
    let mut c = read_config(config)?;
    let keys = MoeKeys {
        num_experts: &["num_experts", "moe_num_experts"],
        top_k: &["num_experts_per_tok", "moe_k"],
        ..MoeKeys::QWEN
    };
    // The sum that the chosen experts' weights are divided by is not clamped here.
    if config.or("moe_norm_min", 0.0)? > 1e-6 {
        return Err(config.invalid("moe_norm_min", "at most 1e-6"));
    }
    let mut moe = MoeConfig::read(config, keys, c.mlp.activation)?;
    // MLX drops the bias.
    moe.correction_bias = config.or("use_expert_bias", true)?.then_some(&[
        "moe_statics.e_score_correction_bias",
        "gate.moe_statics.e_score_correction_bias",
    ]);
    moe.read_shared_experts(config, &["shared_experts"], c.mlp)?;
    let first = count_or(config, "moe_layer_start_index", 1)?;
    let last = usize::try_from(config.or("moe_layer_end_index", -1i64)?).unwrap_or(usize::MAX);
    let interval: usize = config.or("moe_layer_interval", 1)?;
    c.read_sparse_layers(config, moe, |layer| {
        (first..=last).contains(&layer) && (layer + 1) % interval == 0
    })?;
    add_mtp(c.build(llama::layer)?, config, &c)
}

/// Its layer has no experts.
fn add_mtp(model: Architecture, config: &Config, c: &LlamaConfig) -> Result<Architecture> {
    let first = |list: &str| Module::model().at(list).at(0);
    let mtp = Mtp {
        enorm: first("mtp_emb_norm"),
        hnorm: first("mtp_hidden_norm"),
        eh_proj: first("mtp_linear_proj"),
        layer: first("mtp_block"),
        final_norm: None,
        recycles_normed: false,
        lm_head: None,
    };
    mtp.add_to(model, config, c.norm, 0, |b, layer, x| {
        llama::attention_block(b, layer, x, c, &c.attention)?;
        Ok(llama::dense_mlp_block(
            b,
            layer,
            x,
            c,
            "post_attention_layernorm",
        ))
    })
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 103424, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "tie_word_embeddings": true,
    })))?;
    c.attention.rope_interleave = true;
    c.set_biases(config.or("use_bias", false)?);
    Ok(c)
}
