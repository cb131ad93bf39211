//! DeepSeek-V4: hyper-connections, and attention to a sliding window and to compressed KV, in which
//! one vector is both key and value. The first layers route tokens to experts by a table.

use std::sync::Arc;

use checkpoint::Config;
use ops::{
    Activation, Epilogue, HeadRotation, Heads, KvSource, MAX_HEAD_DIM, Result, Role, Rope,
    RopeStyle, ScoringFunc,
};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::config_keys::{by_layer, choose_by_layer, count_or, expect_silu, factor};
use crate::graph::{
    Affine, Attention, Builder, Compression, Gemm, GemmWeights, HeadSplit, Input, Layer, Mix,
    Module, Opaque, PerHead, Value, check_heads,
};
use crate::nn::{
    AttentionConfig, HyperConnections, LightningIndexer, MlpConfig, MlpNames, MoeConfig, MoeKeys,
    SharedExpert,
};
use crate::{Architecture, rope};

const ROPE_STYLE: RopeStyle = RopeStyle::TrailingInterleaved;
const LOW_RANK: Role = Role::Sensitive { is_small: true };

#[derive(Clone, Copy, PartialEq)]
enum LayerType {
    Sliding,
    /// CSA: entries for a few tokens each, of which an indexer selects some.
    CompressedSparse,
    /// HCA: entries for many tokens each, which all are seen.
    HeavilyCompressed,
}

struct DeepseekV4Config {
    /// Its attention has the RoPE of the layers with compressed KV.
    base: LlamaConfig,
    sliding_rope: Arc<Rope>,
    sliding_window: usize,
    layer_types: Vec<LayerType>,
    sparse_rate: usize,
    heavy_rate: usize,
    indexer: LightningIndexer,
    q_lora_rank: usize,
    o_groups: usize,
    o_lora_rank: usize,
    moe: MoeConfig,
    is_hashed: Vec<bool>,
}

pub fn read(config: &Config) -> Result<Architecture> {
    let c = &DeepseekV4Config::read(config)?;
    let norm = c.base.norm;
    let connections = HyperConnections::read(config, norm)?;
    let width = c.base.hidden_size;

    let mut b = Builder::decoder(width);
    let x = b.mix_streams(Mix::Uniform(1.0), b.input(), width, connections.streams);
    let x = b.layers("layers", c.base.num_layers, x, |b, layer, x| {
        let x = connections.around(b, layer, "hc_attn", x, |b, h| {
            attention(b, layer, &norm.apply(layer.at("attn_norm"), h), c)
        })?;
        connections.around(b, layer, "hc_ffn", x, |b, h| {
            Ok(moe(b, layer, &norm.apply(layer.at("ffn_norm"), h), c))
        })
    })?;
    let x = connections.head(&mut b, x);
    Ok(Architecture {
        embedding: &["embed", "embed_tokens"],
        ..c.base.finish(b, "norm", x)
    })
}

fn attention(b: &mut Builder, layer: &Layer, x: &Input, c: &DeepseekV4Config) -> Result<Value> {
    let attn = layer.at("attn");
    let norm = c.base.norm;
    let heads = c.base.attention.heads;
    let q_input = b.linear(attn.linear("wq_a").with_role(LOW_RANK), x, c.q_lora_rank);
    let q_input = norm.apply(attn.at("q_norm"), q_input);

    let layer_type = c.layer_types[layer.index];
    let mut compressed_cache = None;
    let mut selected = None;
    if layer_type != LayerType::Sliding {
        let compressor = attn.at("compressor");
        compressed_cache = Some(compress(b, &compressor, x, heads.dim, layer_type, c)?);
    }
    if layer_type == LayerType::CompressedSparse {
        let indexer = attn.at("indexer");
        let compressor = indexer.at("compressor");
        let cache = compress(b, &compressor, x, c.indexer.head_dim, layer_type, c)?;
        selected = Some(c.indexer.select(b, &indexer, x, &q_input, cache)?);
    }

    let wq_b = attn
        .linear("wq_b")
        .weight(heads.key_column(0), c.q_lora_rank);
    let rows = heads.dim;
    let queries = Gemm::by_heads(vec![(wq_b, HeadSplit::Query { heads, rows })], 0);
    let qkv = b.gemm(queries.with_width(heads.key_column(1)), q_input);
    let wkv = attn
        .linear("wkv")
        .with_role(LOW_RANK)
        .weight(heads.dim, x.width());
    let keys = Gemm::by_heads(vec![(wkv, HeadSplit::Replicated)], heads.key_column(0));
    b.gemm_into(keys, x, qkv);

    let rope = match &c.base.attention.rope {
        Some(rope) if layer_type != LayerType::Sliding => rope,
        _ => &c.sliding_rope,
    };
    let mut attention = Attention {
        sliding_window: Some(c.sliding_window),
        rope: Some(rope.clone()),
        kv_source: KvSource::Mla,
        q_norm: Some(norm.without_weight().at(attn.clone(), heads.dim)),
        k_norm: Some(norm.at(attn.at_any(&["kv_norm", "norm"]), heads.dim)),
        sinks: Some(attn.vector("attn_sink", heads.query)),
        compressed_cache,
        ..AttentionConfig::new(heads).op(&attn)
    };
    attention.options.rope_style = ROPE_STYLE;
    let h = b.sparse_attention(attention, qkv, selected)?;
    // The values were rotated with the keys. This leaves only their distance from the query.
    let rotation = HeadRotation {
        head_dim: heads.dim,
        style: ROPE_STYLE,
        is_inverse: true,
    };
    b.rotate_heads(rope.clone(), rotation, h);
    let h = b.gemm(grouped_output(&attn, h.width, c), h);
    Ok(b.linear(attn.linear("wo_b"), h, x.width()))
}

fn compress(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    dim: usize,
    layer_type: LayerType,
    c: &DeepseekV4Config,
) -> Result<usize> {
    let overlaps = layer_type == LayerType::CompressedSparse;
    let (rate, width) = if overlaps {
        (c.sparse_rate, 2 * dim)
    } else {
        (c.heavy_rate, dim)
    };
    let weight = |name| {
        let linear = module.linear(name).with_role(Role::Exact);
        (linear.weight(width, x.width()), HeadSplit::Replicated)
    };
    let rows = b.gemm(Gemm::by_heads(vec![weight("wkv"), weight("wgate")], 0), x);
    let compression = Compression {
        tokens_per_entry: rate,
        position_bias: Some(module.vector("ape", rate * width)),
        overlaps,
        norm: Some(c.base.norm.at(module.at("norm"), dim)),
        rope: c.base.attention.rope.clone(),
        rope_style: ROPE_STYLE,
    };
    b.compress(compression, rows, dim)
}

/// `wo_a`, in which each group of heads has a block of its own.
fn grouped_output(attn: &Module, inputs: usize, c: &DeepseekV4Config) -> Gemm {
    let rank = c.o_lora_rank;
    let group_size = inputs / c.o_groups;
    let block = move |wo_a: &Affine, group: usize| wo_a.rows(group * rank..(group + 1) * rank);
    Gemm {
        weights: GemmWeights::PerHead(PerHead {
            weight: attn.linear("wo_a").weight(c.o_groups * rank, group_size),
            heads: c.o_groups,
            outputs: rank,
            first_input: 0,
            input_stride: group_size,
            block: Opaque(Arc::new(block)),
        }),
        width: c.o_groups * rank,
        epilogue: Epilogue::Plain,
        gather_output: true,
    }
}

fn moe(b: &mut Builder, layer: &Layer, x: &Input, c: &DeepseekV4Config) -> Value {
    let ffn = layer.at("ffn");
    let mut op = c.moe.op(&ffn, x.width());
    op.router.linear.ignores_bias = true;
    if c.is_hashed[layer.index] {
        let table = ffn.vector("gate.tid2eid", c.base.vocab_size * c.moe.top_k);
        op.routing.hash_table = Some(table.indices_below(c.moe.num_experts));
        op.routing.correction_bias = None;
    }
    let routed = b.moe(op, x, x);
    c.moe.add_shared(b, &ffn, x, routed)
}

impl DeepseekV4Config {
    fn read(config: &Config) -> Result<Self> {
        let config = &config.with_defaults(json!({
            "vocab_size": 129280, "num_hidden_layers": 43, "num_attention_heads": 64,
            "num_key_value_heads": 1, "head_dim": 512, "max_position_embeddings": 1048576,
            "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
            "index_n_heads": 64, "index_topk": 512,
        }));
        config.expect("num_key_value_heads", 1)?;
        let (sliding_config, compressed_config) = rope_configs(config)?;
        let base = LlamaConfig::read(&compressed_config)?;
        let heads: Heads = base.attention.heads;
        check_heads(
            heads,
            "num_attention_heads",
            "num_key_value_heads",
            MAX_HEAD_DIM,
        )?;
        let (sliding_rope, _) = rope::read(&sliding_config, heads.dim, "main")?;
        let o_groups = config.or("o_groups", 8)?;
        if !heads.query.is_multiple_of(o_groups) {
            return Err(config.invalid("o_groups", "a divisor of num_attention_heads"));
        }
        let rates = config.section("compress_rates")?.unwrap_or_default();
        let num_hashed = count_or(config, "num_hash_layers", 3)?;
        let mlp_types = [("hash_moe", true), ("moe", false)];
        let rate = |key, layer_type, default: usize| config.or(key, rates.or(layer_type, default)?);
        Ok(Self {
            sliding_rope: Arc::new(sliding_rope),
            sliding_window: config.or("sliding_window", 128)?,
            layer_types: read_layer_types(config, base.num_layers)?,
            sparse_rate: rate("compress_rate_csa", "compressed_sparse_attention", 4)?,
            heavy_rate: rate("compress_rate_hca", "heavily_compressed_attention", 128)?,
            indexer: LightningIndexer {
                rope_style: ROPE_STYLE,
                ..LightningIndexer::read(config, base.attention.rope.clone())?
            },
            q_lora_rank: config.or("q_lora_rank", 1024)?,
            o_groups,
            o_lora_rank: config.or("o_lora_rank", 1024)?,
            moe: read_moe(config)?,
            is_hashed: choose_by_layer(
                config,
                "mlp_layer_types",
                base.num_layers,
                &mlp_types,
                |layer| layer < num_hashed,
            )?,
            base,
        })
    }
}

/// The config as the layers without and with compressed KV read their RoPE from it. Only the latter
/// is scaled.
fn rope_configs(config: &Config) -> Result<(Config, Config)> {
    let head_dim: usize = config.require("head_dim")?;
    let share = match config.get::<usize>("qk_rope_head_dim")? {
        // The half keeps the product from being rounded down.
        Some(dim) => (dim as f64 + 0.5) / head_dim as f64,
        None => 0.125,
    };
    let config = config.with_defaults(json!({"partial_rotary_factor": share}));
    let main = config
        .raw("rope_parameters")
        .and_then(|all| all.get("main"));
    let mut scaling =
        rope::parameters(&config, "compress")?.with_defaults(json!({"attention_factor": 1.0}));
    if main.is_none() {
        scaling.set(
            "rope_theta",
            json!(config.positive("compress_rope_theta")?.unwrap_or(160_000.0)),
        );
    }
    Ok((
        rope::with_parameters(&config, json!(main)),
        rope::with_parameters(&config, json!(scaling.entries())),
    ))
}

fn read_layer_types(config: &Config, num_layers: usize) -> Result<Vec<LayerType>> {
    use LayerType::{CompressedSparse, HeavilyCompressed, Sliding};
    let ratios = by_layer::<u32>(config, "compress_ratios", num_layers)?;
    if ratios
        .iter()
        .flatten()
        .any(|ratio| ![0, 4, 128].contains(ratio))
    {
        return Err(config.invalid("compress_ratios", "0, 4 or 128 for each layer"));
    }
    let choices = [
        ("sliding_attention", Sliding),
        ("compressed_sparse_attention", CompressedSparse),
        ("heavily_compressed_attention", HeavilyCompressed),
    ];
    let by_default = |layer: usize| match ratios.as_ref().map(|ratios| ratios[layer]) {
        Some(0) => Sliding,
        Some(4) => CompressedSparse,
        None if layer > 2 && layer % 2 == 1 => CompressedSparse,
        _ => HeavilyCompressed,
    };
    choose_by_layer(config, "layer_types", num_layers, &choices, by_default)
}

fn read_moe(config: &Config) -> Result<MoeConfig> {
    expect_silu(config, "hidden_act")?;
    config.expect("n_shared_experts", 1)?;
    config.expect("norm_topk_prob", true)?;
    config.expect("topk_method", "noaux_tc")?;
    let activation = Activation::SiluClamped {
        limit: factor(config, "swiglu_limit", 10.0)?,
    };
    let moe = MoeConfig::read(config, MoeKeys::DEEPSEEK, activation)?;
    let shared = MlpConfig {
        names: MlpNames::W1_W3_W2,
        ..MlpConfig::new(moe.intermediate_size, activation)
    };
    let scoring_func = match config.get::<String>("scoring_func")?.as_deref() {
        Some("sqrtsoftplus") | None => ScoringFunc::SqrtSoftplus,
        Some("sigmoid") => ScoringFunc::Sigmoid,
        Some(_) => return Err(config.invalid("scoring_func", "sqrtsoftplus or sigmoid")),
    };
    Ok(MoeConfig {
        scoring_func,
        correction_bias: Some(&["gate.bias", "gate.e_score_correction_bias"]),
        routed_scaling_factor: factor(config, "routed_scaling_factor", 1.5)?,
        shared: SharedExpert::new(&["shared_experts"], shared, moe.intermediate_size),
        ..moe
    })
}
