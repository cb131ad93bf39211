//! Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on several residual streams, with sparse
//! attention to blocks of keys, and n-gram embeddings.

use checkpoint::Config;
use ops::{Epilogue, IndexScoring, Result, Role};
use serde_json::json;

use super::llama::LlamaConfig;
use super::{qwen3_5, text_part};
use crate::Architecture;
use crate::config_keys::{choose_by_layer, count};
use crate::graph::{Builder, Compression, Gemm, Input, Mix, Module, SelectedKeys};
use crate::nn::{self, DeltaWeights, GatedResidual, NgramConfig};

/// That of Qwen sparse attention (QSA), which scores the mean of each block's keys.
struct Indexer {
    num_heads: usize,
    head_dim: usize,
    block_size: usize,
    top_k: usize,
    /// GGUF has a projection each for queries and keys.
    is_split: bool,
}

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let config = &with_indexer(config, 16);
        build(config, &qwen3_5::read_config(&with_defaults(config))?)
    })
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    text_part(config, |config| read_with_experts(&with_indexer(config, 4)))
}

/// Qwen3.8-Flash-Next, which has no indexer by default.
pub fn read_exp(config: &Config) -> Result<Architecture> {
    text_part(config, read_with_experts)
}

fn read_with_experts(config: &Config) -> Result<Architecture> {
    build(config, &qwen3_5::read_moe_config(&with_defaults(config))?)
}

fn with_indexer(config: &Config, num_heads: usize) -> Config {
    config.with_defaults(json!({
        "indexer_n_heads": num_heads, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }))
}

fn with_defaults(config: &Config) -> Config {
    config.with_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
    }))
}

fn build(config: &Config, c: &LlamaConfig) -> Result<Architecture> {
    let width = c.hidden_size;
    let residual = GatedResidual::read(config, c.norm)?;
    let ngrams = NgramConfig::read(config, width, c.num_layers)?;
    let delta = qwen3_5::read_delta(config, c)?;
    let interval: usize = config.or("full_attention_interval", 4)?;
    let choices = [
        ("linear_attention", true),
        ("indexed_attention", false),
        ("qwen_sparse_attention", false),
        ("full_attention", false),
    ];
    let is_linear = choose_by_layer(config, "layer_types", c.num_layers, &choices, |layer| {
        (layer + 1) % interval != 0
    })?;
    let indexer = Indexer::read(config)?;

    let mut b = Builder::decoder(width);
    let x = b.mix_streams(Mix::Uniform(1.0), b.input(), width, residual.streams);
    let x = b.layers("layers", c.num_layers, x, |b, layer, x| {
        if let Some(ngrams) = &ngrams {
            ngrams.add(b, &layer.at("ple"), layer.index, x, &residual)?;
        }
        residual.around(b, &layer.at("attn_hyper_connection"), x, |b, h| {
            let h = h.into();
            if is_linear[layer.index] {
                let linear_attn = layer.at("linear_attn");
                let weights = DeltaWeights::fused(&linear_attn, width, delta.heads);
                let h = nn::gated_delta_net(b, &linear_attn, &h, weights, &delta)?;
                return Ok(b.linear(linear_attn.linear("out_proj"), h, width));
            }
            let self_attn = layer.at("self_attn");
            let selected = indexer
                .as_ref()
                .map(|indexer| indexer.select(b, &self_attn.at("indexer"), &h, c))
                .transpose()?;
            let h = qwen3_5::gated_attention(b, &self_attn, &h, c, selected)?;
            Ok(b.linear(c.o_proj(&self_attn), h, width))
        })?;
        residual.around(b, &layer.at("mlp_hyper_connection"), x, |b, h| {
            Ok(c.mlp(b, layer, &h.into()))
        })
    })?;
    let x = residual.head(&mut b, &Module::model().at("hyper_connection_mixer"), x);
    let mut model = c.architecture(b.finish(x));
    let unused = &mut model.unused_tensors;
    unused.extend(ngrams.iter().flat_map(NgramConfig::unused_tensors));
    unused.push("hyper_connection_mixer.block_inject_weight".into());
    Ok(model)
}

impl Indexer {
    /// Gives nothing for a model whose attention is dense.
    fn read(config: &Config) -> Result<Option<Self>> {
        if config.raw("indexer_n_heads").is_none() {
            return Ok(None);
        }
        config.expect("indexer_kv_heads", 1)?;
        let block_size: usize = config.require("indexer_compress_ratio")?;
        Ok(Some(Self {
            num_heads: count(config, "indexer_n_heads")?,
            head_dim: config.require("indexer_head_dim")?,
            block_size,
            top_k: config.require::<usize>("indexer_budget")? / block_size,
            is_split: config.or("index_qk_proj_is_split", false)?,
        }))
    }

    fn select(
        &self,
        b: &mut Builder,
        module: &Module,
        x: &Input,
        c: &LlamaConfig,
    ) -> Result<SelectedKeys> {
        let dim = self.head_dim;
        let rope = &c.attention.rope;
        let norm = |name| c.norm.at(module.at(name), dim);
        let first_key = self.num_heads * dim;
        let weight = |name, outputs| {
            let linear = module.linear(name).with_role(Role::Exact);
            linear.weight(outputs, x.width())
        };
        let (q_proj, k_proj) = if self.is_split {
            (
                weight("index_q_proj", first_key),
                weight("index_k_proj", dim),
            )
        } else {
            let both = weight("index_qk_proj", first_key + dim);
            (
                both.rows(0..first_key),
                both.rows(first_key..first_key + dim),
            )
        };
        let keys = b.gemm(Gemm::column_parallel(vec![k_proj], Epilogue::Plain), x);
        let compression = Compression {
            tokens_per_entry: self.block_size,
            norm: Some(norm("k_layernorm")),
            rope: rope.clone(),
            ..Compression::default()
        };
        let cache = b.compress(compression, keys, dim)?;
        let queries = nn::index_queries(b, q_proj, x, dim, norm("q_layernorm"), rope.clone());
        let scoring = IndexScoring::Lightning { selects_tail: true };
        b.select_keys(cache, self.top_k, scoring, &[queries])
    }
}
