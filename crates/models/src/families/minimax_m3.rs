//! MiniMax-M3: block-sparse attention, in which each group of heads selects its own blocks, and
//! experts with gpt-oss's SwiGLU.

use checkpoint::Config;
use ops::{Activation, Epilogue, IndexScoring, NormKind, Result, Role};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{minimax_m2, text_part};
use crate::Architecture;
use crate::config_keys::{choose_by_layer, count_or, factor, flags_by_layer, without};
use crate::graph::{Builder, Compression, Gemm, Input, Layer, Linear, Module, SelectedKeys, Value};
use crate::nn::{self, MlpNames, QkNorm, Qkv, SharedExpert};

struct BlockIndexer {
    num_heads: usize,
    head_dim: usize,
    top_k: usize,
    scoring: IndexScoring,
}

pub fn read(config: &Config) -> Result<Architecture> {
    // This class of transformers saves fused MLPs, where all others have the released names.
    let classes = config.one_or_many::<String>("architectures")?;
    if classes == ["MiniMaxM3VLForCausalLM"] {
        return text_part(config, |config| read_text(config, MlpNames::GATE_UP));
    }
    text_part(config, |config| read_text(config, MlpNames::LLAMA))
}

fn read_text(config: &Config, mlp_names: MlpNames) -> Result<Architecture> {
    let c = &read_config(config, mlp_names)?;
    let sparse = config
        .section("sparse_attention_config")?
        .unwrap_or_default();
    let frequency = flags_by_layer(&sparse, "sparse_attention_freq", c.num_layers)?;
    let choices = [
        ("indexed_attention", true),
        ("minimax_m3_sparse", true),
        ("full_attention", false),
    ];
    let is_sparse = choose_by_layer(config, "layer_types", c.num_layers, &choices, |layer| {
        frequency.as_ref().is_some_and(|flags| flags[layer])
    })?;
    let indexer = is_sparse
        .contains(&true)
        .then(|| BlockIndexer::read(config, &sparse, c))
        .transpose()?;

    let record = |b: &mut Builder, layer: &Layer, x: Value, is_sparse: bool| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let indexer = indexer.as_ref().filter(|_| is_sparse);
        let selected = indexer
            .map(|indexer| indexer.select(b, &self_attn, &h, c))
            .transpose()?;
        let qkv = Qkv::separate(&self_attn, x.width, &c.attention);
        let h = c.attention.attend(b, &self_attn, qkv, &h, selected)?;
        b.linear_add(c.o_proj(&self_attn), h, x);
        Ok(llama::mlp_block(b, layer, x, c))
    };
    let model = c.build(|b, layer, x, _| record(b, layer, x, is_sparse[layer.index]))?;
    let mut mtp = Mtp::within(Module::model().at("mtp.layers.0"), "final_layernorm");
    mtp.layer = mtp.layer.at("transformer_layer");
    mtp.recycles_normed = false;
    mtp.add_to(model, config, c.norm, c.num_layers - 1, |b, layer, x| {
        record(b, layer, x, true)
    })
}

fn read_config(config: &Config, mlp_names: MlpNames) -> Result<LlamaConfig> {
    // The activation is always the same, and transformers saves another name for it. It also saves
    // a `rotary_dim` that nothing follows.
    let config = &without(config, &["hidden_act"]).with_defaults(json!({
        "vocab_size": 200064, "hidden_size": 6144, "intermediate_size": 3072,
        "num_hidden_layers": 60, "num_attention_heads": 64, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 524288, "rope_theta": 5e6,
        "num_local_experts": 128, "num_experts_per_tok": 4, "shared_intermediate_size": 3072,
    }));
    config.expect("qk_norm_type", "per_head")?;
    config.expect("use_gemma_norm", true)?;
    config.expect("attention_output_gate", false)?;
    let mut c = LlamaConfig::read(config)?;
    c.norm.kind = NormKind::GemmaRms;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.mlp.names = mlp_names;
    c.mlp.activation = Activation::SwigluOai {
        alpha: factor(config, "swiglu_alpha", 1.702)?,
        limit: factor(config, "swiglu_limit", 7.0)?,
    };
    c.mlp.intermediate_size = config.or("dense_intermediate_size", 12288)?;

    let mut moe = minimax_m2::read_moe(config, &c)?;
    moe.routed_scaling_factor = factor(config, "routed_scaling_factor", 2.0)?;
    moe.shared = SharedExpert::new(
        &["shared_experts"],
        c.mlp,
        config.require("shared_intermediate_size")?,
    );
    let is_sparse = flags_by_layer(config, "moe_layer_freq", c.num_layers)?;
    c.read_sparse_layers(config, moe, |layer| {
        is_sparse.as_ref().is_none_or(|flags| flags[layer])
    })?;
    Ok(c)
}

impl BlockIndexer {
    /// `sparse` has the settings as they were released, and wins over transformers' keys.
    fn read(config: &Config, sparse: &Config, c: &LlamaConfig) -> Result<Self> {
        sparse.expect("use_sparse_attention", true)?;
        sparse.expect("sparse_score_type", "max")?;
        sparse.expect("sparse_init_block", 0)?;
        let size = |released: &str, key: &str, default: usize| {
            sparse.or(released, config.or(key, default)?)
        };
        let num_heads = size("sparse_num_index_heads", "index_n_heads", 4)?;
        if !c.attention.heads.query.is_multiple_of(num_heads) {
            return Err(config.invalid(
                "num_attention_heads",
                &format!("a multiple of the indexer's {num_heads} heads"),
            ));
        }
        let local_blocks = count_or(config, "index_local_blocks", 1)?;
        Ok(Self {
            num_heads,
            head_dim: size("sparse_index_dim", "index_head_dim", 128)?,
            top_k: size("sparse_topk_blocks", "index_topk_blocks", 16)?,
            scoring: IndexScoring::BlockMax {
                block_size: size("sparse_block_size", "index_block_size", 128)?,
                local_blocks: count_or(sparse, "sparse_local_block", local_blocks)?,
            },
        })
    }

    fn select(
        &self,
        b: &mut Builder,
        self_attn: &Module,
        x: &Input,
        c: &LlamaConfig,
    ) -> Result<SelectedKeys> {
        let dim = self.head_dim;
        let rope = &c.attention.rope;
        let module =
            |name| self_attn.at_any(&[&format!("index_{name}"), &format!("indexer.{name}")]);
        let norm = |name| c.norm.at(module(name), dim);
        let weight = |name, outputs| {
            Linear::from(module(name))
                .with_role(Role::Exact)
                .weight(outputs, x.width())
        };
        let k_proj = weight("k_proj", dim);
        let keys = b.gemm(Gemm::column_parallel(vec![k_proj], Epilogue::Plain), x);
        let compression = Compression {
            tokens_per_entry: 1,
            norm: Some(norm("k_norm")),
            rope: rope.clone(),
            ..Compression::default()
        };
        let cache = b.compress(compression, keys, dim)?;
        let q_proj = weight("q_proj", self.num_heads * dim);
        let queries = nn::index_queries(b, q_proj, x, dim, norm("q_norm"), rope.clone());
        b.select_keys(cache, self.top_k, self.scoring, &[queries])
    }
}
