//! Paged attention: multi-head, grouped-query (GQA) and multi-head latent (MLA).

use std::ops::Range;

use crate::{Device, Norm, Rank, RopeStyle, Selection};

/// The widest attention head that back ends are asked to run.
pub const MAX_HEAD_DIM: usize = 640;

/// A layer's attention heads. A row of `qkv` is all queries, then all keys, then all values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

/// The heads that one tensor-parallel rank computes.
pub struct HeadShard {
    pub query: Range<usize>,
    pub kv: Range<usize>,
}

impl Heads {
    pub fn queries_per_kv(&self) -> usize {
        self.query / self.kv
    }

    /// Ranks that split a GQA group each keep a copy of its KV head.
    pub fn shard(&self, rank: Rank) -> HeadShard {
        let query = rank.shard(self.query);
        let kv = query.start / self.queries_per_kv()..query.end.div_ceil(self.queries_per_kv());
        HeadShard { query, kv }
    }

    pub fn key_column(&self, head: usize) -> usize {
        (self.query + head) * self.dim
    }

    pub fn value_column(&self, head: usize) -> usize {
        (self.query + self.kv + head) * self.dim
    }
}

pub struct Attention<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub heads: Heads,
    /// Multiplies each query-key product.
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub kv_source: KvSource,
    /// These three apply to each head, before RoPE.
    pub q_norm: Option<Norm<D>>,
    pub k_norm: Option<Norm<D>>,
    pub v_norm: Option<Norm<D>>,
    pub kv_scales: Option<KvScales<D>>,
    /// Attention sinks: for each query head, one more logit in the softmax's denominator.
    pub sinks: Option<D::Vector>,
    /// ALiBi (Press et al., arXiv:2108.12409): for each query head, what a score loses for each
    /// position that its key lies back.
    pub alibi_slopes: Option<D::Vector>,
    /// Compressed KV: a layer of the cache whose entries are attended to besides the sliding
    /// window. A selection then chooses among those.
    pub compressed_layer: Option<usize>,
    pub options: AttentionOptions,
}

/// The ways in which a few families depart from the usual attention.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionOptions {
    /// Chunked attention: a token sees only its own run of this many positions.
    pub chunk_size: Option<usize>,
    pub query_scale: Option<QueryScale>,
    /// Whether `q_norm` and `k_norm` follow RoPE.
    pub norms_after_rope: bool,
    pub rope_style: RopeStyle,
    /// Each head's output is cut to this many dimensions.
    pub v_head_dim: Option<usize>,
    /// Sparse attention: the shape of the indexer's choice of keys.
    pub selection: Option<Selection>,
}

/// Llama 4's attention temperature, which sharpens the queries of late positions.
#[derive(Clone, Copy, Debug)]
pub struct QueryScale {
    pub beta: f32,
    pub period: usize,
    /// What the first token's position counts as.
    pub offset: usize,
}

impl QueryScale {
    pub fn at(&self, position: usize) -> f32 {
        1.0 + self.beta * (((position + self.offset) / self.period) as f32).ln_1p()
    }
}

/// What keys and values are divided by in an FP8 KV cache: one number each.
pub struct KvScales<D: Device> {
    pub k_scale: D::Vector,
    pub v_scale: D::Vector,
}

impl<D: Device> Attention<D> {
    pub fn new(cache_layer: usize, heads: Heads, scale: f32) -> Self {
        Self {
            cache_layer,
            heads,
            scale,
            soft_cap: None,
            kv_source: KvSource::Own,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            kv_scales: None,
            sinks: None,
            alibi_slopes: None,
            compressed_layer: None,
            options: AttentionOptions::default(),
        }
    }

    /// The width of each head's output.
    pub fn v_head_dim(&self) -> usize {
        self.options.v_head_dim.unwrap_or(self.heads.dim)
    }
}

/// What follows the queries in a row of `qkv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSource {
    /// Keys and values.
    Own,
    /// Nothing: with KV sharing, an earlier layer has cached them.
    Shared,
    /// MLA's one vector, which serves as key and value: the RoPE dimensions, and then the
    /// compressed KV. `k_norm` covers only the latter.
    Mla,
}
