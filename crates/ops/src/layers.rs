//! The pieces that models are made of.

use std::ops::Range;

use crate::{Device, Rank, Stored};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    /// gpt-oss's gate: `x * sigmoid(slope * x)` with `x` at most `limit`, times one more than a
    /// second part within ±`limit`.
    Clamped {
        slope: f32,
        limit: f32,
    },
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
    pub epilogue: Epilogue,
    /// Whether ranks exchange their columns afterwards, so that each holds the whole result.
    pub gather_output: bool,
    /// The most rows that it is given at once.
    pub max_rows: usize,
}

/// One rank's rows of one weight.
pub struct Part {
    pub weight: Stored,
    pub bias: Option<Stored>,
    /// Where its first output goes in the result.
    pub column: usize,
    /// The first of the columns that it reads. Only without a norm may those be fewer than all.
    pub first_input: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// Each part fills its own columns.
    Plain,
    /// Adds to what the result already holds.
    Add,
    Activate(Activation),
    /// `activation(first) * second`, for two parts with the same columns.
    Gate(Activation),
    /// Multiplies what the result already holds by `activation(x)`.
    Scale(Activation),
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

/// The widest attention head that back ends are asked to run.
pub const MAX_HEAD_DIM: usize = 640;

/// A layer's attention heads. A row of their projections is all queries, then all keys, then all
/// values.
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

    /// A rank's query heads, and the KV heads that they read. Ranks that split a group each keep
    /// its KV head.
    pub fn shard(&self, rank: Rank) -> (Range<usize>, Range<usize>) {
        let queries = rank.shard(self.query);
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
    pub keys: Keys,
    /// For each query head, key head and value head, before rope.
    pub norms: [Option<Norm<D>>; 3],
    /// What keys and values are divided by in an FP8 cache: one number each.
    pub kv_scales: Option<[D::Vector; 2]>,
    /// For each query head, the score of one more position, whose value is zero.
    pub sinks: Option<D::Vector>,
}

impl<D: Device> Attention<D> {
    pub fn new(layer: usize, heads: Heads, scale: f32) -> Self {
        Self {
            layer,
            heads,
            scale,
            soft_cap: None,
            keys: Keys::Own,
            norms: [None, None, None],
            kv_scales: None,
            sinks: None,
        }
    }
}

/// What follows the queries in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// Keys and values.
    Own,
    /// Nothing: another layer has cached them.
    Shared,
    /// Keys that are the values too. Their norm leaves out the numbers that rope turns, which come
    /// first.
    Latent,
}

/// The heads of a recurrent layer. A row of its projections is all queries, keys, values and gates,
/// and then a number for each value head's strength of writing and one for its decay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatedDeltaHeads {
    /// Of queries and of keys.
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The positions that its convolution sees.
    pub conv_kernel_size: usize,
}

impl GatedDeltaHeads {
    /// Value heads share key heads as attention's queries do.
    pub fn grouping(&self) -> Heads {
        Heads {
            query: self.value,
            kv: self.key,
            dim: self.key_dim,
        }
    }

    /// Where each of a row's six parts begins, and where the last ends.
    pub fn columns(&self) -> [usize; 7] {
        let keys = self.key * self.key_dim;
        let values = self.value * self.value_dim;
        let mut end = 0;
        [0, keys, keys, values, values, self.value, self.value].map(|width| {
            end += width;
            end
        })
    }

    /// One value head's state: its matrix, and the queries, keys and values that its convolution
    /// still sees.
    pub fn cell_bytes(&self) -> usize {
        let [keys, values] = [self.key_dim, self.value_dim].map(|dim| dim.next_multiple_of(16));
        4 * (self.key_dim * values + (self.conv_kernel_size - 1) * (2 * keys + values))
    }
}

/// The gated delta rule. Queries, keys and values pass a causal convolution and SiLU, and queries
/// and keys get unit length. Each token fades a head's matrix, moves what it gives for the key
/// toward the value, and reads it with the query.
pub struct GatedDeltaNet<D: Device> {
    /// Its place among the layers of its cache.
    pub layer: usize,
    pub heads: GatedDeltaHeads,
    /// Tap after tap from the oldest position, each with a number for every column of queries, keys
    /// and values.
    pub convolution: D::Vector,
    /// For each value head. Its matrix fades by `exp(-rate * softplus(decay + bias))`.
    pub rates: D::Vector,
    pub biases: D::Vector,
    /// On each head's result, which SiLU of its gate then multiplies.
    pub norm: Norm<D>,
}

pub struct Mlp<D: Device> {
    pub up: D::Linear,
    pub down: D::Linear,
    /// The width between the two.
    pub intermediate_size: usize,
}

pub struct Moe<D: Device> {
    pub router: D::Linear,
    /// For a router that does not read the experts' own input.
    pub router_norm: Option<Norm<D>>,
    pub scoring: Scoring<D>,
    pub experts: Vec<Mlp<D>>,
    pub top_k: usize,
    /// Whether the active experts' weights are scaled to sum to one.
    pub norm_topk_prob: bool,
    /// What each expert's weight is multiplied by after that.
    pub gains: Option<D::Vector>,
}

/// How a router's logits become weights. The largest are chosen, and ties go to the lowest expert.
pub enum Scoring<D: Device> {
    Softmax,
    /// The choice goes by weight plus bias, and keeps to the `kept` of the `groups` whose two best
    /// add up to the most.
    Sigmoid {
        bias: D::Vector,
        groups: usize,
        kept: usize,
    },
}
