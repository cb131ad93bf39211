//! Arcee's Trinity: sandwich norms, gated attention, NoPE in full attention, and experts.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::layers;
use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::{count_or, factor};
use crate::nn::{MoeConfig, MoeKeys, OutputGate, QkNorm};

const NORMS: [&str; 4] = [
    "input_layernorm",
    "post_attention_layernorm",
    "pre_mlp_layernorm",
    "post_mlp_layernorm",
];

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 200192, "hidden_size": 2048, "intermediate_size": 6144,
        "num_attention_heads": 16, "head_dim": 128, "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-5, "sliding_window": 1024, "num_experts": 64, "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408, "num_shared_experts": 2,
    }));
    let mut c = LlamaConfig::read(config)?;
    let period: usize = config.or("global_attn_every_n_layers", 4)?;
    c.read_sliding_windows(config, |layer| (layer + 1) % period != 0)?;
    c.drop_rope_from_full_attention();
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.attention.output_gate = Some(OutputGate::sigmoid("gate_proj", false));

    config.expect("score_func", "sigmoid")?;
    config.expect("route_norm", true)?;
    config.expect("n_group", 1)?;
    let mut moe =
        MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?.with_sigmoid(&["expert_bias"]);
    moe.router = &["router.gate"];
    moe.routed_scaling_factor = factor(config, "route_scale", 1.0)?;
    moe.read_shared_experts(config, &["shared_experts"], c.mlp)?;
    let num_dense = count_or(config, "num_dense_layers", 1)?;
    c.read_sparse_layers(config, moe, |layer| layer >= num_dense)?;

    let mut model = c.build(|b, layer, x, c| layers::sandwich(b, layer, x, c, NORMS, c.norm))?;
    if config.or("mup_enabled", false)? {
        model.embedding_scale = (c.hidden_size as f32).sqrt();
    }
    Ok(model)
}
