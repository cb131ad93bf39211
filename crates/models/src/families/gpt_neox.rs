//! GPT-NeoX (arXiv:2204.06745) and Pythia: attention and the MLP in parallel, each on its own norm.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::NormConfig;
use crate::nn::{MlpConfig, Qkv};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576,
        "num_hidden_layers": 44, "num_attention_heads": 64, "hidden_act": "gelu",
        "attention_bias": true,
        "rope_theta": config.positive("rotary_emb_base")?,
        "partial_rotary_factor": config.positive("rotary_pct")?.unwrap_or(0.25),
    }));
    let mut c = LlamaConfig::read(config)?;
    c.attention.heads.kv = c.attention.heads.query;
    c.norm = NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-5)?);
    c.mlp = MlpConfig::plain(
        c.mlp.intermediate_size,
        c.mlp.activation,
        ["dense_h_to_4h", "dense_4h_to_h"],
    );
    let is_parallel = config.or("use_parallel_residual", true)?;

    let mut model = c.build_with_norm("final_layer_norm", |b, layer, x, c| {
        let attention = layer.at("attention");
        let dense = attention.linear("dense").with_bias(c.o_bias);
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let qkv = Qkv::fused_by_heads(attention.at("query_key_value"), x.width, &c.attention);
        let attended = c.attention.attend(b, &attention, qkv, &h, None)?;
        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        Ok(if is_parallel {
            c.add_mlp(b, layer, &h, x);
            b.linear_add(dense, attended, x)
        } else {
            b.linear_add(dense, attended, x);
            c.add_mlp(b, layer, &h, x)
        })
    })?;
    // Older checkpoints hold the causal mask.
    for layer in 0..c.num_layers {
        let masks = ["bias", "masked_bias"].map(|name| format!("layers.{layer}.attention.{name}"));
        model.unused_tensors.extend(masks);
    }
    Ok(Architecture {
        prefixes: &["gpt_neox.", ""],
        embedding: &["embed_in"],
        ..model
    })
}
