use std::ops::Range;

use crate::{Error, Result};

/// One of the devices that share a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

/// How the ranks that share a layer reach each other, wherever they are.
pub trait ProcessGroup: Send + Sync {
    fn rank(&self) -> Rank;

    /// Gives each rank what all have given, in their order.
    fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Ends all ranks, and returns the error that came first.
    fn fail(&self, error: Error) -> Error;

    fn check(&self) -> Result<()>;
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// This rank's share of `total` things, as even as it can be.
    pub fn shard(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }

    /// This rank's share of a projection's outputs, cut where kernels' tiles end.
    pub fn shard_outputs(self, total: usize) -> Range<usize> {
        let tiles = self.shard(total.div_ceil(16));
        (tiles.start * 16).min(total)..(tiles.end * 16).min(total)
    }
}
