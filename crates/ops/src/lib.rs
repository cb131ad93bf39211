//! The interface between models and back ends: weights, batches and the operations on them.

mod activation;
mod attention;
mod backend;
mod batch;
mod cache;
mod device;
mod error;
mod feature;
mod float;
mod footprint;
mod grid;
mod image;
mod linear;
mod moe;
mod ngram;
mod norm;
mod offload;
mod random;
mod rank;
mod recurrent;
mod rope;
mod rounding;
mod rowwise;
mod sampling;
mod source;
mod sparse;
mod stored;
mod streams;
mod superblock;
mod weight;
mod weight_spec;

pub use activation::Activation;
pub use attention::{
    Attention, AttentionOptions, HeadShard, Heads, KvScales, KvSource, MAX_HEAD_DIM, QueryScale,
};
pub use backend::Backend;
pub use batch::{BLOCK_TOKENS, Batch, BlockTables, PENDING, Slice, State, States};
pub use cache::{
    AttentionSpec, CacheGroups, CacheSpec, Cells, Entries, EntrySpec, KvCacheDtype, LayerCacheSpec,
    Pages,
};
pub use device::Device;
pub use error::{Bytes, Error, Result};
pub use feature::Feature;
pub use float::Float;
pub use footprint::Footprint;
pub use grid::Grid;
pub use image::{Image, ImageShape};
pub use linear::{Addend, Epilogue, LinearInput, Part, Projection};
pub use moe::{ExpertGroups, Mlp, Moe, MoeWorkspace, Routing, ScoringFunc};
pub use ngram::NgramHash;
pub use norm::{ColumnNorm, Norm, NormKind};
pub use offload::Offload;
pub use rank::{ProcessGroup, Rank};
pub use recurrent::{
    CausalConv1d, Conv1dShape, DeltaGates, GatedDeltaColumns, GatedDeltaHeads, GatedDeltaNet,
    MAX_CONV_KERNEL_SIZE, MAX_STATE_DIM, Mamba, Mamba2, Mamba2Columns, Mamba2Heads, MambaInputs,
    MambaShape, ShortConv, ShortConvShape, StateSpec,
};
pub use rope::{HeadRotation, Rope, RopeScaling, RopeStyle};
pub use rounding::{ActivationQuant, E2M1, Levels, Scaling, nearest};
pub use rowwise::RowwiseOp;
pub use sampling::{
    Choice, Logprob, Logprobs, Penalties, SamplerOutput, Sampling, SamplingInputs, SamplingMetadata,
};
pub use source::{Role, Source};
pub use sparse::{Compressor, IndexScoring, Indexer, KeyPooling, MAX_INDEX_HEADS, Selection};
pub use stored::{Origin, Stored};
pub use streams::{MAX_STREAMS, MixWeights, StreamMix};
pub use superblock::{IQ4_LEVELS, SIGN_BIT, Signs, Superblock};
pub use weight::{Common, Weight};
pub use weight_spec::{Form, WeightSpec, ZeroPoint};
