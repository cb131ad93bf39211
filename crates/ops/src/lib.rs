//! What models and back ends say to each other: weights, batches and the operations on them.

mod backend;
mod batch;
mod cache;
mod error;
mod float;
mod layers;
mod picture;
mod random;
mod rank;
mod rope;
mod rounding;
mod sampling;
mod stored;
mod weight;

pub use backend::{Backend, Device, Footprint, Offload};
pub use batch::{BLOCK_TOKENS, Batch, BlockTables, PENDING, Slice, State, States};
pub use cache::{CacheGroups, CacheSpec, Kept, Pages, Paging};
pub use error::{Bytes, Error, Result};
pub use float::Float;
pub use layers::{
    Activation, Addend, Attention, Combine, Delta, DeltaHeads, Experts, Heads, Keys, MAX_HEAD_DIM, Mlp, Norm, NormKind,
    Part, Projection, Scoring,
};
pub use picture::{Picture, PictureShape};
pub use rank::{Link, Rank};
pub use rope::{LengthRule, Rope};
pub use rounding::{E2M1, Levels, Rounding, Scaling, nearest};
pub use sampling::{Choice, Draw, Logprob, Logprobs, Penalties, Pick, Picked, Sampling};
pub use stored::{Origin, Role, Source, Stored};
pub use weight::{Common, Form, Weight, WeightSpec, Zero};
