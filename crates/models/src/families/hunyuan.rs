//! Tencent's Hunyuan (arXiv:2411.02265), whose QK-norm follows RoPE, and its successor Hy3.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use crate::config_keys::{by_layer, count_or, factor, spelling, with_aliases};
use crate::nn::{MoeConfig, MoeKeys, QkNorm, SharedExpert};
use crate::{Architecture, rope};

pub fn read_dense(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(llama::layer)
}

/// The settings of its experts may each be a list, with one for each layer.
pub fn read_moe(config: &Config) -> Result<Architecture> {
    let aliases = [
        ("num_local_experts", "num_experts"),
        ("num_experts_per_tok", "moe_topk"),
    ];
    let config = &with_aliases(config, &aliases)
        .with_defaults(json!({"intermediate_size": 11008, "num_experts": 1, "moe_topk": 1}));
    config.expect("use_mixed_mlp_moe", true)?;
    let mut c = read_config(config)?;
    let size_key = spelling(config, &["moe_intermediate_size", "intermediate_size"]);
    let mut lists = Vec::new();
    for key in ["num_experts", "moe_topk", size_key, "num_shared_expert"] {
        lists.extend(by_layer::<usize>(config, key, c.num_layers)?.map(|list| (key, list)));
    }
    for layer in 0..c.num_layers {
        let mut config = config.clone();
        for (key, list) in &lists {
            config.set(key, json!(list[layer]));
        }
        let keys = MoeKeys {
            num_experts: &["num_experts"],
            top_k: &["moe_topk"],
            intermediate_size: size_key,
        };
        let shared_size = count_or(&config, "num_shared_expert", 1)? * c.mlp.intermediate_size;
        c.moes[layer] = Some(MoeConfig {
            router: &["gate.wg"],
            shared: SharedExpert::new(&["shared_mlp"], c.mlp, shared_size),
            ..MoeConfig::read(&config, keys, c.mlp.activation)?
        });
    }
    c.build(llama::layer)
}

pub fn read_hy_v3(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 120832, "intermediate_size": 13312, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 11158840,
        "num_experts": 192, "num_experts_per_tok": 8, "num_shared_experts": 1,
        "moe_intermediate_size": config.or("expert_hidden_dim", 1536usize)?,
    }));
    let mut c = LlamaConfig::read(config)?;
    if config.or("qk_norm", true)? {
        c.attention.qk_norm = QkNorm::per_head(c.norm);
    }
    config.expect("moe_router_use_sigmoid", true)?;
    let mut moe = MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?
        .with_sigmoid(&["expert_bias", "e_score_correction_bias"]);
    moe.router = &["router.gate", "gate"];
    moe.norm_topk_prob = config.or("route_norm", true)?;
    moe.routed_scaling_factor = factor(config, "router_scaling_factor", 2.826)?;
    moe.read_shared_experts(config, &["shared_mlp", "shared_experts"], c.mlp)?;
    let num_dense = count_or(config, "first_k_dense_replace", 1)?;
    c.read_sparse_layers(config, moe, |layer| layer >= num_dense)?;
    let model = c.build(llama::layer)?;
    Mtp::after_layers(c.num_layers, "final_layernorm").add_to(
        model,
        config,
        c.norm,
        c.num_layers - 1,
        |b, layer, x| llama::layer(b, layer, x, &c),
    )
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    config.expect("use_qk_norm", true)?;
    config.expect("use_cla", false)?;
    let config = config.with_defaults(json!({"vocab_size": 290943, "rms_norm_eps": 1e-5}));
    let mut c = LlamaConfig::read(&config)?;
    let parameters = rope::parameters(&config, "full_attention")?;
    let is_dynamic = parameters
        .raw(spelling(&parameters, &["rope_type", "type"]))
        .is_some_and(|name| name == "dynamic");
    // With `alpha`, the "dynamic" scaling is a fixed change of the base.
    if let Some(alpha) = parameters.positive("alpha")?.filter(|_| is_dynamic) {
        let theta = parameters
            .positive("rope_theta")?
            .or(config.positive("rope_theta")?);
        let dim = c.attention.heads.dim as f64;
        let theta = theta.unwrap_or(10_000.0) * alpha.powf(dim / (dim - 2.0).max(1.0));
        let fixed = rope::with_parameters(&config, json!({"rope_theta": theta}));
        c = LlamaConfig::read(&fixed)?;
    }
    c.attention.qk_norm = QkNorm::named(c.norm, ["query_layernorm", "key_layernorm"]);
    c.attention.options.norms_after_rope = true;
    Ok(c)
}
