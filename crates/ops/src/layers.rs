//! The pieces that models are made of.

use std::ops::Range;

use crate::{Device, Rank, Stored};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// RMS norm that multiplies by `1 + weight`.
    RmsFromOne,
    Layer,
}

pub struct Norm<D: Device> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: D::Vector,
    pub bias: Option<D::Vector>,
}

/// Weights that read the same input, as a device is asked to load them.
pub struct Projection {
    pub parts: Vec<Part>,
    pub combine: Combine,
    /// Whether ranks exchange their columns afterwards, so that each holds the whole result.
    pub join: bool,
    /// The most rows that it is given at once.
    pub max_rows: usize,
}

/// One rank's rows of one weight.
pub struct Part {
    pub weight: Stored,
    pub bias: Option<Stored>,
    /// Where its first output goes in the result.
    pub column: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    /// Each part fills its own columns.
    Plain,
    /// Adds to what the result already holds.
    Add,
    Activate(Activation),
    /// `activation(first) * second`, for two parts with the same columns.
    Gate(Activation),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// What adapters add to a projection's products.
pub struct Addend<'a, T> {
    /// In the result's columns. Those of a gate's second part follow the result's last.
    pub values: &'a T,
    /// For each row of the result, its row of the values.
    pub rows: &'a [Option<u32>],
}

/// A layer's attention heads. A row of their projections is all queries, then all keys, then all values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    pub fn queries_per_kv(&self) -> usize {
        self.query / self.kv
    }

    /// A rank's query heads, and the KV heads that they read. Ranks that split a group each keep its KV head.
    pub fn share(&self, rank: Rank) -> (Range<usize>, Range<usize>) {
        let queries = rank.share(self.query);
        let kv = queries.start / self.queries_per_kv()..queries.end.div_ceil(self.queries_per_kv());
        (queries, kv)
    }

    pub fn key_column(&self, head: usize) -> usize {
        (self.query + head) * self.dim
    }

    pub fn value_column(&self, head: usize) -> usize {
        (self.query + self.kv + head) * self.dim
    }
}

pub struct Attention<D: Device> {
    /// Its place among the layers of its cache.
    pub layer: usize,
    pub heads: Heads,
    /// Multiplies each query-key product.
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// Applied to each query head and key head before rope.
    pub qk_norms: Option<[Norm<D>; 2]>,
    /// What keys and values are divided by in an FP8 cache: one number each.
    pub kv_scales: Option<[D::Vector; 2]>,
}

pub struct Mlp<D: Device> {
    pub up: D::Linear,
    pub down: D::Linear,
    /// The width between the two.
    pub inner: usize,
}

/// A mixture of experts, routed by the largest of a softmax.
pub struct Experts<D: Device> {
    pub router: D::Linear,
    pub experts: Vec<Mlp<D>>,
    pub active: usize,
    /// Whether the active experts' weights are scaled to sum to one.
    pub normalize: bool,
}
