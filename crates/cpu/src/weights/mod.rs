//! Weights, repacked at load into the layout that the GEMM kernels read.

mod arena;
pub mod bit_fields;
mod codebook;
mod codec;
mod layout;
mod pack;
mod packed;
pub mod superblock;

pub use arena::Arena;
pub use codec::{Codec, INT16_INPUT_ORDER, MAX_INT16_INPUT};
pub use layout::PackedLayout;
pub use packed::PackedWeight;
