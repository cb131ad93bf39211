//! The interface between models and back ends: weights, batches and the operations on them.

mod activation;
mod attention;
mod backend;
mod batch;
mod cache;
mod device;
mod error;
mod float;
mod footprint;
mod image;
mod linear;
mod moe;
mod norm;
mod offload;
mod random;
mod rank;
mod recurrent;
mod rope;
mod rounding;
mod sampling;
mod source;
mod stored;
mod weight;
mod weight_spec;

pub use activation::Activation;
pub use attention::{Attention, HeadShard, Heads, KvScales, KvSource, MAX_HEAD_DIM};
pub use backend::Backend;
pub use batch::{BLOCK_TOKENS, Batch, BlockTables, PENDING, Slice, State, States};
pub use cache::{AttentionSpec, CacheGroups, CacheSpec, Cells, LayerCacheSpec, Pages};
pub use device::Device;
pub use error::{Bytes, Error, Result};
pub use float::Float;
pub use footprint::Footprint;
pub use image::{Image, ImageShape};
pub use linear::{Addend, Epilogue, LinearInput, Part, Projection};
pub use moe::{Mlp, Moe, MoeWorkspace, Scoring};
pub use norm::{ColumnNorm, Norm, NormKind};
pub use offload::Offload;
pub use rank::{ProcessGroup, Rank};
pub use recurrent::{
    GatedDeltaColumns, GatedDeltaHeads, GatedDeltaNet, MAX_CONV_KERNEL_SIZE, MAX_STATE_DIM, Mamba2,
    Mamba2Columns, Mamba2Heads, ShortConv, ShortConvShape, StateSpec,
};
pub use rope::{Rope, RopeScaling};
pub use rounding::{ActivationQuant, E2M1, Levels, Scaling, nearest};
pub use sampling::{
    Choice, Logprob, Logprobs, Penalties, SamplerOutput, Sampling, SamplingInputs, SamplingMetadata,
};
pub use source::{Role, Source};
pub use stored::{Origin, Stored};
pub use weight::{Common, Weight};
pub use weight_spec::{Form, WeightSpec, ZeroPoint};
