//! What the memory plan asks of a kind of device.

use crate::{CacheSpec, Feature, WeightSpec};

/// The bytes that things take on a kind of device. Its real allocations use the same answers.
pub trait Footprint {
    fn weight(&self, spec: &WeightSpec) -> u64;

    fn vector(&self, len: usize) -> u64 {
        4 * len as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64;

    /// What a projection needs while it runs. One workspace, the largest, serves them all.
    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64;

    /// What a rank needs whatever the weights: its threads' scratch, and room to all-gather its
    /// largest tensor.
    fn overhead(&self, cache: &CacheSpec, vocab_size: usize, largest_tensor: u64) -> u64;

    /// Whether it has the kernels.
    fn supports(&self, _feature: Feature) -> bool {
        true
    }

    /// Enough rows to keep the LM head's GEMM compute-bound. More would only take memory.
    fn logit_rows(&self) -> usize {
        48
    }
}
