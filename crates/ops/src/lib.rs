//! What models and back ends say to each other: weights, batches and the operations on them.

mod backend;
mod batch;
mod cache;
mod error;
mod float;
mod image;
mod layers;
mod random;
mod rank;
mod rope;
mod rounding;
mod sampling;
mod stored;
mod weight;

pub use backend::{Backend, Device, Footprint, Offload};
pub use batch::{BLOCK_TOKENS, Batch, BlockTables, PENDING, Slice, State, States};
pub use cache::{AttentionSpec, CacheGroups, CacheSpec, LayerCacheSpec, Pages};
pub use error::{Bytes, Error, Result};
pub use float::Float;
pub use image::{Image, ImageShape};
pub use layers::{
    Activation, Addend, Attention, Epilogue, GatedDeltaHeads, GatedDeltaNet, Heads, Keys,
    MAX_HEAD_DIM, Mlp, Moe, Norm, NormKind, Part, Projection, Scoring,
};
pub use rank::{ProcessGroup, Rank};
pub use rope::{LengthRule, Rope};
pub use rounding::{E2M1, Levels, Rounding, Scaling, nearest};
pub use sampling::{
    Choice, Draw, Logprob, Logprobs, Penalties, SamplerOutput, Sampling, SamplingMetadata,
};
pub use stored::{Origin, Role, Source, Stored};
pub use weight::{Common, Form, Weight, WeightSpec, Zero};
