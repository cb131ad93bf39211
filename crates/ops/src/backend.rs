//! What a model asks of a device: memory while it loads, and coarse operations while it runs.

use std::ops::Range;

use crate::{
    Addend, Attention, Batch, CacheSpec, ColumnNorm, GatedDeltaNet, LinearInput, Mamba2, Moe,
    MoeWorkspace, Norm, Projection, Rank, Result, Rope, SamplerOutput, SamplingMetadata, ShortConv,
    StateSpec, Stored, WeightSpec,
};

/// The memory half of a back end. A model takes all that it will ever need while it loads, so
/// loading it onto a device that only counts gives an exact plan.
pub trait Device: Sized {
    /// Activations: up to a fixed number of rows, a token each. An operation gives its result the
    /// shape it needs.
    type Tensor: Send;
    type Vector: Send;
    type Linear: Send;
    /// KvSource, values and recurrent states, in blocks.
    type Cache: Send;

    fn rank(&self) -> Rank;

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Self::Tensor>;

    /// A tensor that rows are only copied to and from, so that ranks never exchange it.
    fn alloc_local_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Self::Tensor> {
        self.alloc_tensor(max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Self::Cache>;

    fn load_vector(&mut self, values: &Stored) -> Result<Self::Vector>;

    fn load_linear(&mut self, projection: Projection) -> Result<Self::Linear>;
}

/// The computing half. The plan and the load have checked every shape and size, so only the device
/// itself can fail. It may run operations later, and says so when a step is submitted or collected.
///
/// Every rank makes the same calls in the same order. A rank computes its own outputs of each
/// projection and its own attention heads, and the operations exchange them, so models never see a
/// shard.
pub trait Backend: Device {
    /// With more than one, a step may be submitted before the last is collected, and may embed
    /// [`crate::PENDING`] tokens.
    const STEPS_IN_FLIGHT: usize = 1;

    /// Gives `out` these values, row after row.
    fn upload(&mut self, values: &[f32], columns: usize, out: &mut Self::Tensor);

    /// Appends the values of `x`, row after row.
    fn download(&mut self, x: &Self::Tensor, values: &mut Vec<f32>);

    /// `out[i] = scale * table[ids[i]]`, where `table` is a projection that can also serve as a
    /// head.
    fn embed(&mut self, table: &Self::Linear, ids: &[u32], scale: f32, out: &mut Self::Tensor);

    /// `out[i] = x[rows[i]]`.
    fn select_rows(&mut self, x: &Self::Tensor, rows: &[u32], out: &mut Self::Tensor);

    /// Some of the columns of `x`: in the given rows, or else in all.
    fn select_columns(
        &mut self,
        x: &Self::Tensor,
        rows: Option<&[u32]>,
        columns: Range<usize>,
        out: &mut Self::Tensor,
    );

    /// `to[b] = from[a]` for each pair `(a, b)`. The other rows of `to` stay as they are.
    fn scatter_rows(&mut self, from: &Self::Tensor, pairs: &[(u32, u32)], to: &mut Self::Tensor);

    /// Norms each row of `x`, and joins every `count` of them into one.
    fn norm(&mut self, x: &Self::Tensor, norm: &Norm<Self>, count: usize, out: &mut Self::Tensor);

    /// Applies each norm to its columns of `x`, in place. The columns do not overlap.
    fn norm_columns(&mut self, x: &mut Self::Tensor, norms: &[ColumnNorm<Self>]);

    /// `out = linear(norm(x))`, where the whole result has `columns` columns.
    fn linear(
        &mut self,
        x: &Self::Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Self::Linear,
        columns: usize,
        out: &mut Self::Tensor,
    );

    /// As `project`, with `addend` added to the products before they are combined. Rows without one
    /// keep their bits.
    fn linear_with_addend(
        &mut self,
        x: &Self::Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Self::Linear,
        addend: Addend<Self::Tensor>,
        columns: usize,
        out: &mut Self::Tensor,
    );

    /// `x += norm(update)`.
    fn add(&mut self, x: &mut Self::Tensor, update: &Self::Tensor, norm: Option<&Norm<Self>>);

    /// `x *= factor[0]`.
    fn scale(&mut self, x: &mut Self::Tensor, factor: &Self::Vector);

    /// The cosines and sines of each row's position.
    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Self::Tensor);

    /// Norms and rotates queries and keys in place, and caches keys and values.
    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        angles: Option<&Self::Tensor>,
        qkv: &mut Self::Tensor,
        cache: &mut Self::Cache,
    );

    /// Each query attends to all in the cache that it can see.
    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &Self::Tensor,
        cache: &Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Takes each slice's state through its rows of `projected`, and gives what each row reads from
    /// it.
    fn gated_delta_net(
        &mut self,
        delta: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &Self::Tensor,
        cache: &mut Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Likewise for Mamba2.
    fn mamba2(
        &mut self,
        mamba2: &Mamba2<Self>,
        batch: &Batch,
        projected: &Self::Tensor,
        cache: &mut Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Likewise for a short convolution.
    fn short_conv(
        &mut self,
        conv: &ShortConv<Self>,
        batch: &Batch,
        projected: &Self::Tensor,
        cache: &mut Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Routes each row on `router_input`, and gives the weighted sum of its experts on
    /// `expert_input`, which is as wide as `out`.
    fn moe(
        &mut self,
        moe: &Moe<Self>,
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Self::Tensor>,
        out: &mut Self::Tensor,
    );

    /// Picks a token from each row that holds numbers, and spoils the rows. Only the first rank is
    /// given picks.
    fn sample(&mut self, logits: &mut Self::Tensor, picks: &[SamplingMetadata]);

    /// Ends a step.
    fn submit(&mut self) -> Result<()>;

    /// Waits for the oldest step that has been submitted, and gives all its picks' tokens.
    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>>;
}

/// The sizes that a kind of device gives things. Its real allocations use the same answers.
pub trait Footprint {
    fn weight(&self, spec: &WeightSpec) -> u64;

    fn vector(&self, len: usize) -> u64 {
        4 * len as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64;

    /// What a projection needs while it runs. One such space, the largest, serves them all.
    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64;

    /// What a rank needs whatever the weights: its threads' own space, and room to exchange its
    /// largest tensor.
    fn overhead(&self, cache: &CacheSpec, vocabulary: usize, largest_tensor: u64) -> u64;

    /// Whether it has kernels for this kind of recurrent layer.
    fn supports(&self, _state: &StateSpec) -> bool {
        true
    }

    /// Enough rows to keep the head's product bound by compute. More would only take memory.
    fn logit_rows(&self) -> usize {
        48
    }
}

/// Which projections a GPU leaves on the host: whole ones as they load, up to a limit. The first is
/// the embedding, and stays.
pub struct Offload {
    left: u64,
    has_begun: bool,
}

impl Offload {
    pub fn new(limit: u64) -> Self {
        Self {
            left: limit,
            has_begun: false,
        }
    }

    pub fn takes(&mut self, bytes: u64) -> bool {
        let takes = std::mem::replace(&mut self.has_begun, true) && bytes <= self.left;
        self.left -= bytes * u64::from(takes);
        takes
    }
}
