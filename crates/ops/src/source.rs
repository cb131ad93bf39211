//! Where a model finds its weights: a checkpoint, or dummy values.

use crate::{Result, Stored};

/// What a matrix is for, which tells a source how it may be stored and how hard it may be
/// quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Projection,
    /// An MLP's last projection, whose inputs have the largest outliers.
    Down,
    /// A projection whose errors cost the most: those that feed attention, and a vision encoder's.
    Sensitive {
        /// Whether keeping it at 8 bits adds little to the model.
        is_small: bool,
    },
    /// A projection stored `[inputs, outputs]` when it is dense, as GPT-2's are.
    Transposed,
    /// A row for each token: the embedding or the LM head.
    Vocabulary,
    /// Small and never quantized here: routers, indexers, position tables, and convolutions over
    /// patches.
    Exact,
}

/// Shapes come from the config, and the source checks the
/// tensors against them.
pub trait Source: Sync {
    /// Whether a tensor has this name, or lies in a module with this name.
    fn contains(&self, name: &str) -> bool;

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored>;

    /// A vector, as a weight with one input. 64-bit integers, which `f32` cannot hold, may be asked
    /// for at four times their length, and then come as 16-bit words, from the lowest.
    fn vector(&self, name: &str, len: usize) -> Result<Stored>;
}
