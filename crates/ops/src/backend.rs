//! What a model asks of a device while it runs: coarse operations, with their fusions explicit.

use std::ops::Range;

use crate::{
    Addend, Attention, Batch, CausalConv1d, ColumnNorm, Compressor, Device, GatedDeltaNet,
    HeadRotation, Indexer, LinearInput, Mamba, Mamba2, MambaInputs, Moe, MoeWorkspace, NgramHash,
    Norm, Result, Rope, RowwiseOp, SamplerOutput, SamplingMetadata, ShortConv, StreamMix,
};

/// The computing half of a back end. The plan and the load have checked every shape and size, so
/// only the device itself can fail. It may run operations asynchronously, and reports a failure
/// when a step is submitted or collected.
///
/// With tensor parallelism, every rank makes the same calls in the same order. A rank computes its
/// shard of each projection's outputs and of the heads, and the operations all-gather them.
pub trait Backend: Device {
    /// With more than one, a step may be submitted before the last is collected, and may embed
    /// [`crate::PENDING`] tokens.
    const STEPS_IN_FLIGHT: usize = 1;

    /// Gives `out` these values, row after row.
    fn upload(&mut self, values: &[f32], columns: usize, out: &mut Self::Tensor);

    /// Appends the values of `x`, row after row.
    fn download(&mut self, x: &Self::Tensor, values: &mut Vec<f32>);

    /// `out[i] = scale * table[ids[i]]`, where `table` is a projection that can also serve as a
    /// tied LM head.
    fn embed(&mut self, table: &Self::Linear, ids: &[u32], scale: f32, out: &mut Self::Tensor);

    /// Each token's n-gram embeddings, side by side.
    fn embed_ngrams(
        &mut self,
        table: &Self::Linear,
        hash: &NgramHash<Self::Vector>,
        batch: &Batch,
        cache: &mut Self::Cache,
        out: &mut Self::Tensor,
    );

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

    /// Norms each row of `x`, and concatenates every `count` rows into one, as a patch merger does.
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

    /// As `linear`, with `addend` added to the products before the epilogue. Rows without one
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

    fn rowwise(
        &mut self,
        op: &RowwiseOp<Self::Vector>,
        other: Option<&Self::Tensor>,
        x: &mut Self::Tensor,
    );

    /// `weights` is given if each token has its own.
    fn mix_streams(
        &mut self,
        mix: &StreamMix<Self::Vector>,
        x: &Self::Tensor,
        weights: Option<&Self::Tensor>,
        out: &mut Self::Tensor,
    );

    /// RoPE's cosines and then its sines, for each row's position.
    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Self::Tensor);

    fn rotate_heads(
        &mut self,
        rotation: HeadRotation,
        cos_sin: &Self::Tensor,
        x: &mut Self::Tensor,
    );

    /// Caches the entries that the rows of `x` complete. Every rank keeps them all.
    fn compress(
        &mut self,
        compressor: &Compressor<Self>,
        batch: &Batch,
        x: &Self::Tensor,
        cache: &mut Self::Cache,
    );

    /// Gives each token's [`crate::Selection`]. Without `weights`, all heads count alike. Ties go
    /// to the earliest entry.
    fn select_keys(
        &mut self,
        indexer: &Indexer,
        batch: &Batch,
        queries: &Self::Tensor,
        weights: Option<&Self::Tensor>,
        cache: &Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Applies QK norms and RoPE in place, and writes keys and values to the KV cache.
    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cos_sin: Option<&Self::Tensor>,
        qkv: &mut Self::Tensor,
        cache: &mut Self::Cache,
    );

    /// Paged attention, for prefill and decode alike. The step's keys and values must be cached.
    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &Self::Tensor,
        selection: Option<&Self::Tensor>,
        cache: &Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Scans each slice's rows of `projected` from its recurrent state, and saves the states that
    /// [`crate::States`] asks for.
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

    /// Likewise for Mamba.
    fn mamba(
        &mut self,
        mamba: &Mamba<Self>,
        batch: &Batch,
        inputs: MambaInputs<Self::Tensor>,
        cache: &mut Self::Cache,
        out: &mut Self::Tensor,
    );

    /// Likewise for a causal convolution.
    fn causal_conv1d(
        &mut self,
        conv: &CausalConv1d<Self>,
        batch: &Batch,
        x: &Self::Tensor,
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
    /// `expert_input`, which is as wide as `out`. Only hash routing reads `tokens`.
    fn moe(
        &mut self,
        moe: &Moe<Self>,
        tokens: &[u32],
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Self::Tensor>,
        out: &mut Self::Tensor,
    );

    /// Samples a token from each row, and may overwrite `logits`. Only the first rank is given
    /// `metadata`.
    fn sample(&mut self, logits: &mut Self::Tensor, metadata: &[SamplingMetadata]);

    /// Between steps: the bytes of these blocks, as all submitted steps leave them.
    fn read_blocks(&mut self, cache: &Self::Cache, blocks: &[u32]) -> Result<Vec<u8>>;

    /// Between steps: fills blocks with what `read_blocks` gave, after all submitted steps.
    fn write_blocks(&mut self, cache: &mut Self::Cache, blocks: &[u32], bytes: &[u8])
    -> Result<()>;

    /// Ends a step.
    fn submit(&mut self) -> Result<()>;

    /// Waits for the oldest step that has been submitted, and gives an output for each row that
    /// it sampled: `None` if the row held no finite logit.
    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>>;
}
