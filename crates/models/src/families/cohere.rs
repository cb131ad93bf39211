//! Cohere's Command (arXiv:2504.00698): attention and the MLP in parallel, on one LayerNorm. Since
//! Command R7B, the layers with full attention have no positions (NoPE).

use checkpoint::Config;
use ops::{Activation, Result, ScoringFunc};
use serde_json::json;

use super::layers;
use super::llama::LlamaConfig;
use crate::config_keys::{count_or, epsilon, expect_silu, factor, limit};
use crate::graph::NormConfig;
use crate::nn::{MoeConfig, MoeKeys, QkNorm, QkNormScope};
use crate::{Architecture, Context};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = read_config(&config.with_defaults(json!({"rope_theta": 5e5})))?;
    if config.or("use_qk_norm", false)? {
        c.attention.qk_norm = Some(QkNorm::new(c.norm, QkNormScope::HeadWithOwnWeight));
    }
    build(config, &c)
}

pub fn read_cohere2(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({"sliding_window": 4096}));
    let mut c = read_config(config)?;
    let period: usize = config.or("sliding_window_pattern", 4)?;
    c.read_sliding_windows(config, |layer| (layer + 1) % period != 0)?;
    c.drop_rope_from_full_attention();
    build(config, &c)
}

/// Its first layers may be dense, and those count their sliding windows by themselves.
pub fn read_cohere2_moe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 22528, "head_dim": 128, "sliding_window": 4096,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut c = read_config(config)?;
    if let Some(epsilon) = config.positive("rms_norm_eps")? {
        c.norm = NormConfig::rms(epsilon as f32);
    }
    if let Some(limit) = limit(config, "swiglu_limit")? {
        expect_silu(config, "hidden_act")?;
        c.mlp.activation = Activation::SiluClamped { limit };
    }
    let num_dense = count_or(config, "first_k_dense_replace", 0)?;
    c.read_sparse_layers(config, read_moe(config, &c)?, |layer| layer >= num_dense)?;
    c.mlp.intermediate_size =
        config.or("prefix_dense_intermediate_size", c.mlp.intermediate_size)?;

    let period: usize = config.or("sliding_window_pattern", 4)?;
    let dense_period: usize = config.or("prefix_dense_sliding_window_pattern", 1)?;
    c.read_sliding_windows(config, |layer| match layer.checked_sub(num_dense) {
        None => (layer + 1) % dense_period != 0,
        Some(nth) => (nth + 1) % period != 0,
    })?;
    c.drop_rope_from_full_attention();
    if dense_period == 1 {
        for (is_nope, moe) in c.nope_layers.iter_mut().zip(&c.moes) {
            *is_nope &= moe.is_some();
        }
    }
    build(config, &c)
}

fn read_moe(config: &Config, c: &LlamaConfig) -> Result<MoeConfig> {
    let mut moe = MoeConfig::read(config, MoeKeys::MIXTRAL, c.mlp.activation)?;
    let key = "expert_selection_fn";
    match config.or(key, String::from("softmax"))?.as_str() {
        "softmax" => {}
        "sigmoid" => {
            moe.scoring_func = ScoringFunc::Sigmoid;
            moe.norm_topk_prob = config.or("norm_topk_prob", true)?;
        }
        _ => return Err(config.invalid(key, "softmax or sigmoid")),
    }
    moe.read_shared_experts(config, &["shared_experts"], c.mlp)?;
    if let Some(shared) = &mut moe.shared {
        let key = "shared_expert_combination_strategy";
        shared.mlp.scale = match config.or(key, String::from("average"))?.as_str() {
            "average" => 0.5,
            "sum" => 1.0,
            _ => return Err(config.invalid(key, "average or sum")),
        };
        moe.routed_scaling_factor = shared.mlp.scale;
    }
    Ok(moe)
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528,
        "num_hidden_layers": 40, "num_attention_heads": 64, "max_position_embeddings": 8192,
        "tie_word_embeddings": true,
    })))?;
    c.norm = NormConfig {
        has_bias: false,
        ..NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-5)?)
    };
    c.attention.rope_interleave = true;
    c.mlp.has_bias = false;
    // Command R gives its real context under this key, and vLLM heeds it.
    if config.raw("model_max_length").is_some() {
        c.context = Context::trained(config, "model_max_length", c.context.length)?;
    }
    Ok(c)
}

fn build(config: &Config, c: &LlamaConfig) -> Result<Architecture> {
    Ok(Architecture {
        logit_scale: Some(factor(config, "logit_scale", 0.0625)?),
        ..c.build(layers::parallel)?
    })
}
