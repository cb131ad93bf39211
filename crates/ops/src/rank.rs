//! Tensor parallelism: ranks, their shards, and their process group.

use std::ops::Range;

use crate::{Error, Result};

/// A tensor-parallel rank: `index` of `count`, the world size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

/// How tensor-parallel ranks communicate, as threads or across machines.
pub trait ProcessGroup: Send + Sync {
    fn rank(&self) -> Rank;

    /// Gives each rank every rank's message, in the order of the ranks.
    fn all_gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Ends all ranks, and returns the error that came first.
    fn fail(&self, error: Error) -> Error;

    /// Fails if any rank has failed.
    fn check(&self) -> Result<()>;
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// This rank's shard of `total` things, as even as it can be.
    pub fn shard(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }

    /// This rank's shard of a projection's outputs, cut where kernels' tiles end.
    pub fn shard_outputs(self, total: usize) -> Range<usize> {
        let tiles = self.shard(total.div_ceil(16));
        (tiles.start * 16).min(total)..(tiles.end * 16).min(total)
    }
}
