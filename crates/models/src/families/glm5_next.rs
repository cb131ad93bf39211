//! GLM-5.3-Flash: hyper-connections around Kimi delta attention and sparse MLA, whose indexer
//! selects pools of keys. It has no positions (NoPE).

use checkpoint::Config;
use ops::{Activation, Result, Role};
use serde_json::json;

use super::deepseek_v3::{self, DeepseekConfig};
use super::mtp::Mtp;
use super::{deepseek_v32, kimi_linear, llama, text_part};
use crate::Architecture;
use crate::config_keys::{choose_by_layer, expect_silu, factor};
use crate::graph::{Builder, Compression, Gemm, HeadSplit, Input, Mix, Module};
use crate::nn::{self, DeltaConfig, HyperConnections, LightningIndexer};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

fn read_text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 154880, "intermediate_size": 12288, "num_hidden_layers": 45,
        "num_attention_heads": 64, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5,
        "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256,
        "n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "n_shared_experts": 1, "routed_scaling_factor": 2.5,
        "index_n_heads": 32, "index_topk": 2048, "linear_num_heads": 64, "linear_lower_bound": -5,
    }));
    let DeepseekConfig { base: c, mla } = &read_config(config)?;
    let connections = HyperConnections::read(config, c.norm)?;
    let kda = read_kda(config, c.norm.epsilon)?;
    config.expect("index_kpool_always_select_tail", true)?;
    let pool_size: usize = config.or("index_kpool", 16)?;
    let mut indexer = LightningIndexer {
        selects_tail: true,
        ..LightningIndexer::read(config, None)?
    };
    indexer.top_k /= pool_size;
    let choices = [
        ("linear_attention", false),
        ("indexed_attention", true),
        ("deepseek_sparse_attention", true),
        ("full_attention", true),
    ];
    let is_sparse = choose_by_layer(config, "layer_types", c.num_layers, &choices, |layer| {
        layer % 4 == 3
    })?;
    let has_indexer = deepseek_v32::read_indexer_layers(config, &is_sparse)?;

    let width = c.hidden_size;
    let mut b = Builder::decoder(width);
    let mut selected = None;
    // Up to `o_proj`.
    let mut sparse_attention =
        |b: &mut Builder, self_attn: &Module, h: &Input, runs_indexer: bool| {
            let q_input = mla.compress_queries(b, self_attn, h);
            if runs_indexer {
                let module = self_attn.at("indexer");
                let cache = pool_keys(b, &module, h, &indexer, pool_size)?;
                selected = Some(indexer.select(b, &module, h, &q_input, cache)?);
            }
            nn::sparse_mla(b, self_attn, h, &q_input, *mla, None, selected)
        };
    let x = b.mix_streams(Mix::Uniform(1.0), b.input(), width, connections.streams);
    let x = b.layers("layers", c.num_layers, x, |b, layer, x| {
        let x = connections.around(b, layer, "hc_attn", x, |b, h| {
            let self_attn = layer.at("self_attn");
            let h = c.norm.apply(layer.at("input_layernorm"), h);
            if !is_sparse[layer.index] {
                let h = nn::kimi_delta_attention(b, &self_attn, &h, &kda)?;
                return Ok(b.linear(self_attn.linear("o_proj"), h, width));
            }
            let h = sparse_attention(b, &self_attn, &h, has_indexer[layer.index])?;
            Ok(b.linear(c.o_proj(&self_attn), h, width))
        })?;
        connections.around(b, layer, "hc_ffn", x, |b, h| {
            let h = c.norm.apply(layer.at("post_attention_layernorm"), h);
            Ok(c.mlp(b, layer, &h))
        })
    })?;
    let share = (connections.streams as f32).recip();
    let mean = b.mix_streams(Mix::Uniform(share), x, width, 1);
    let mut model = c.finish(b, "norm", mean);
    model
        .unused_tensors
        .extend(deepseek_v32::unused_indexers(&has_indexer));
    // The head has no hyper-connections.
    Mtp::deepseek(c.num_layers).add_to(model, config, c.norm, c.num_layers - 1, |b, layer, x| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let h = sparse_attention(b, &self_attn, &h, true)?;
        b.linear_add(c.o_proj(&self_attn), h, x);
        Ok(llama::mlp_block(b, layer, x, c))
    })
}

/// Caches a weighted mean of each pool's normed keys.
fn pool_keys(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    indexer: &LightningIndexer,
    pool_size: usize,
) -> Result<usize> {
    let dim = indexer.head_dim;
    let (wk, norm) = indexer.key_weights(module, x.width());
    let gate = module
        .linear("index_kpool_compress_gate")
        .with_role(Role::Exact)
        .weight(dim, x.width());
    let weights = [wk, gate].map(|weight| (weight, HeadSplit::Replicated));
    let rows = b.gemm(Gemm::by_heads(weights.into(), 0), x);
    b.norm_columns(vec![(0..dim, norm)], rows);
    let compression = Compression {
        tokens_per_entry: pool_size,
        position_bias: Some(module.vector("index_kpool_compress_ape", pool_size * dim)),
        ..Compression::default()
    };
    b.compress(compression, rows, dim)
}

fn read_config(config: &Config) -> Result<DeepseekConfig> {
    expect_silu(config, "hidden_act")?;
    // Only `mlp_layer_types` changes this.
    let mut config = config.clone();
    config.set("first_k_dense_replace", json!(3));
    let mut c = deepseek_v3::read_config(&config)?;
    c.mla.epsilon = c.base.norm.epsilon;
    let activation = Activation::SiluClamped {
        limit: factor(&config, "swiglu_limit", 10.0)?,
    };
    c.base.mlp.activation = activation;
    for moe in c.base.moes.iter_mut().flatten() {
        moe.activation = activation;
        if let Some(shared) = &mut moe.shared {
            shared.mlp.activation = activation;
        }
    }
    Ok(c)
}

fn read_kda(config: &Config, epsilon: f32) -> Result<DeltaConfig> {
    let mut kda = kimi_linear::read_kda(config, epsilon)?;
    let section = config.section("linear_attn_config")?;
    let (place, key) = match &section {
        Some(section) if section.mentions("gate_lower_bound") => (section, "gate_lower_bound"),
        _ => (config, "linear_lower_bound"),
    };
    let is_safe = match &section {
        Some(section) => section.or("safe_gate", true)?,
        None => false,
    };
    if is_safe || place.raw(key).is_some() {
        kda.gates.lower_bound = Some(kimi_linear::lower_bound(place, key)?);
    }
    Ok(kda)
}
