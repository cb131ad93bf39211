//! Gemma 2 (arXiv:2408.00118): sandwich norms, soft-capping, and alternating sliding windows.

use checkpoint::Config;
use ops::{NormKind, Result};
use serde_json::json;

use super::layers;
use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::activation;
use crate::graph::{Builder, Layer, Value};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config
        .with_defaults(json!({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}));
    let mut c = read_config(config, 2)?;
    c.attention.soft_cap = soft_cap(config, "attn_logit_softcapping")?;
    finish(config, c.build(layer)?)
}

pub fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    layers::sandwich(b, layer, x, c, layers::GEMMA_NORMS, c.norm)
}

/// What all Gemmas since 2 share. Every `period`th layer has full attention.
pub fn read_config(config: &Config, period: usize) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |layer| (layer + 1) % period != 0)?;
    c.norm.kind = NormKind::GemmaRms;
    c.attention.scale = config
        .positive("query_pre_attn_scalar")?
        .unwrap_or(256.0)
        .sqrt()
        .recip() as f32;
    c.mlp.activation = activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
    Ok(c)
}

/// Scales the embeddings, and soft-caps the logits.
pub fn finish(config: &Config, model: Architecture) -> Result<Architecture> {
    Ok(Architecture {
        embedding_scale: (model.hidden_size() as f32).sqrt(),
        logit_cap: soft_cap(config, "final_logit_softcapping")?,
        ..model
    })
}

fn soft_cap(config: &Config, key: &str) -> Result<Option<f32>> {
    Ok(config.positive(key)?.map(|cap| cap as f32))
}
