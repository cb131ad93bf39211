use std::ops::Range;

/// One of the devices that share a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// This rank's share of `total` things, as even as it can be.
    pub fn share(self, total: usize) -> Range<usize> {
        total * self.index / self.count..total * (self.index + 1) / self.count
    }

    /// This rank's share of a projection's outputs, cut where kernels' tiles end.
    pub fn outputs(self, total: usize) -> Range<usize> {
        let tiles = self.share(total.div_ceil(16));
        (tiles.start * 16).min(total)..(tiles.end * 16).min(total)
    }
}
