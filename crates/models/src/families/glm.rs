//! GLM-4 (arXiv:2406.12793), with partial, interleaved RoPE, and its successors with DeepSeek-V3's
//! experts (arXiv:2508.06471).

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{deepseek_v3, layers};
use crate::Architecture;
use crate::config_keys::without;
use crate::nn::{MlpNames, QkNorm};

const GLM4_NORMS: [&str; 4] = [
    "input_layernorm",
    "post_self_attn_layernorm",
    "post_attention_layernorm",
    "post_mlp_layernorm",
];

pub fn read(config: &Config) -> Result<Architecture> {
    read_dense(config)?.build(llama::layer)
}

pub fn read_glm4(config: &Config) -> Result<Architecture> {
    read_dense(config)?.build(|b, layer, x, c| layers::sandwich(b, layer, x, c, GLM4_NORMS, c.norm))
}

pub fn read_glm4_moe(config: &Config) -> Result<Architecture> {
    let c = read_with_experts(&config.with_defaults(json!({
        "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
    })))?;
    let model = c.build(llama::layer)?;
    Mtp::deepseek(c.num_layers).add_to(model, config, c.norm, c.num_layers - 1, |b, layer, x| {
        llama::layer(b, layer, x, &c)
    })
}

/// GLM-4.7-Flash, which has DeepSeek-V3's MLA too.
pub fn read_glm4_moe_lite(config: &Config) -> Result<Architecture> {
    deepseek_v3::read(&config.with_defaults(json!({
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_hidden_layers": 47, "num_attention_heads": 20, "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1,
    })))
}

pub fn read_solar_open(config: &Config) -> Result<Architecture> {
    read_with_experts(&without(config, &["first_k_dense_replace"]).with_defaults(json!({
        "vocab_size": 196608, "num_hidden_layers": 48, "num_attention_heads": 64, "head_dim": 128,
        "rope_theta": 1e6, "moe_intermediate_size": 1280,
    })))?.build(llama::layer)
}

fn read_dense(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 151552, "intermediate_size": 13696, "num_hidden_layers": 40,
        "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5, "attention_bias": true,
    })))?;
    c.attention.rope_interleave = true;
    c.o_bias = false;
    c.mlp.names = MlpNames::GATE_UP;
    Ok(c)
}

/// GQA with DeepSeek-V3's experts.
fn read_with_experts(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.o_bias = false;
    if config.or("use_qk_norm", false)? {
        c.attention.qk_norm = QkNorm::per_head(c.norm);
    }
    deepseek_v3::expect_routing(config)?;
    deepseek_v3::read_experts(config, &mut c)?;
    Ok(c)
}
