//! What models and back ends say to each other: weights, batches and the operations on them.

mod activation;
mod attention;
mod backend;
mod batch;
mod cache;
mod error;
mod float;
mod image;
mod linear;
mod moe;
mod norm;
mod random;
mod rank;
mod recurrent;
mod rope;
mod rounding;
mod sampling;
mod stored;
mod weight;

pub use activation::Activation;
pub use attention::{Attention, HeadShard, Heads, KvScales, KvSource, MAX_HEAD_DIM};
pub use backend::{Backend, Device, Footprint, Offload};
pub use batch::{BLOCK_TOKENS, Batch, BlockTables, PENDING, Slice, State, States};
pub use cache::{AttentionSpec, CacheGroups, CacheSpec, Cells, LayerCacheSpec, Pages};
pub use error::{Bytes, Error, Result};
pub use float::Float;
pub use image::{Image, ImageShape};
pub use linear::{Addend, Epilogue, LinearInput, Part, Projection};
pub use moe::{Mlp, Moe, MoeWorkspace, Scoring};
pub use norm::{ColumnNorm, Norm, NormKind};
pub use rank::{ProcessGroup, Rank};
pub use recurrent::{
    GatedDeltaColumns, GatedDeltaHeads, GatedDeltaNet, MAX_CONV_KERNEL_SIZE, MAX_STATE_DIM, Mamba2,
    Mamba2Columns, Mamba2Heads, ShortConv, ShortConvShape, StateSpec,
};
pub use rope::{LengthRule, Rope};
pub use rounding::{E2M1, Levels, Rounding, Scaling, nearest};
pub use sampling::{
    Choice, Draw, Logprob, Logprobs, Penalties, SamplerOutput, Sampling, SamplingMetadata,
};
pub use stored::{Origin, Role, Source, Stored};
pub use weight::{Common, Form, Weight, WeightSpec, Zero};
