//! DeepSeek-V3.2 (arXiv:2512.02556) and GLM-5: DeepSeek-V3 with sparse attention. In GLM-5, a layer
//! may reuse the keys that the one before selected.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::deepseek_v3::{self, DeepseekConfig};
use super::llama;
use super::mtp::Mtp;
use crate::Architecture;
use crate::config_keys::{choose_by_layer, count_or, without};
use crate::graph::{Builder, Layer, Value};
use crate::nn::{self, LightningIndexer};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "max_position_embeddings": 163840, "index_n_heads": 64, "index_topk": 2048,
    }));
    build(&deepseek_v3::with_defaults(&config))
}

pub fn read_glm_moe_dsa(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
        "num_hidden_layers": 78, "num_attention_heads": 64, "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "n_group": 1, "topk_group": 1, "index_n_heads": 32, "index_topk": 2048,
        "indexer_rope_interleave": true,
    }));
    build(&deepseek_v3::with_defaults(&config))
}

fn build(config: &Config) -> Result<Architecture> {
    let config = &without(config, &["rope_interleave", "mlp_bias"]);
    let DeepseekConfig { base: c, mla } = deepseek_v3::read_config(config)?;
    let indexer = LightningIndexer {
        rope_interleave: config.or("indexer_rope_interleave", false)?,
        ..LightningIndexer::read(config, c.attention.rope.clone())?
    };
    let has_indexer = read_indexer_layers(config, &vec![true; c.num_layers])?;

    let mut selected = None;
    let mut record = |b: &mut Builder, layer: &Layer, x: Value, runs_indexer: bool| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let q_input = mla.compress_queries(b, &self_attn, &h);
        if runs_indexer {
            let module = self_attn.at("indexer");
            let cache = indexer.cache_keys(b, &module, &h)?;
            selected = Some(indexer.select(b, &module, &h, &q_input, cache)?);
        }
        let rope = c.attention.rope.clone();
        let h = nn::sparse_mla(b, &self_attn, &h, &q_input, mla, rope, selected)?;
        b.linear_add(c.o_proj(&self_attn), h, x);
        Ok(llama::mlp_block(b, layer, x, &c))
    };
    let mut model = c.build(|b, layer, x, _| record(b, layer, x, has_indexer[layer.index]))?;
    model.unused_tensors.extend(unused_indexers(&has_indexer));
    Mtp::deepseek(c.num_layers).add_to(model, config, c.norm, c.num_layers - 1, |b, layer, x| {
        record(b, layer, x, true)
    })
}

/// For each layer, whether it runs an indexer. `is_sparse` says which have sparse attention.
pub fn read_indexer_layers(config: &Config, is_sparse: &[bool]) -> Result<Vec<bool>> {
    let mut config = config.clone();
    let mut key = "indexer_types";
    if config.raw(key).is_none()
        && let Some(pattern) = config.raw("index_topk_pattern")
    {
        key = "index_topk_pattern";
        if let Some(letters) = pattern.as_str() {
            config.set(key, letters.chars().map(String::from).collect());
        }
    }
    let frequency = count_or(&config, "index_topk_freq", 1)?.max(1);
    let offset = count_or(&config, "index_skip_topk_offset", 2)?;
    let choices = [("full", true), ("shared", false), ("F", true), ("S", false)];
    let has_indexer = choose_by_layer(&config, key, is_sparse.len(), &choices, |layer| {
        (layer + 1).saturating_sub(offset) % frequency == 0
    })?;
    for layer in (0..is_sparse.len()).filter(|&layer| is_sparse[layer] && !has_indexer[layer]) {
        if layer == 0 || !is_sparse[layer - 1] {
            let expected = format!("full in layer {layer}, which has no indexer before it");
            return Err(config.invalid(key, &expected));
        }
    }
    Ok(has_indexer)
}

/// Some checkpoints have an indexer in every layer.
pub fn unused_indexers(has_indexer: &[bool]) -> impl Iterator<Item = String> {
    let layers = (0..has_indexer.len()).filter(|&layer| !has_indexer[layer]);
    layers.map(|layer| format!("layers.{layer}.self_attn.indexer."))
}
