use std::sync::Arc;

use crate::Float;

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// A token with this bit set has not been drawn yet. Its other bits say which of the last step's picks will give it.
pub const PENDING: u32 = 1 << 31;

/// For each cache group, the block that holds each run of [`BLOCK_TOKENS`] positions. Entries that have left a group's
/// window are stale and must not be read.
pub type BlockTables = Arc<Vec<Vec<u32>>>;

/// The tokens of one step: the slices' tokens, one slice after another.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub slices: Vec<Slice>,
    /// Each row's time, height and width for rope, or none where they are all its position.
    pub coordinates: Vec<[u32; 3]>,
    /// Rows that stand for part of a picture: the row of the tower's features, and the batch's.
    pub features: Vec<(u32, u32)>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Slice {
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// See [`crate::LengthRule::rope_length`].
    pub rope_length: usize,
    pub blocks: BlockTables,
    /// In an encoder, how many positions every token sees. Otherwise each sees those up to its own.
    pub sees: Option<usize>,
    /// Which of the model's adapters it runs with.
    pub adapter: Option<usize>,
}

impl Slice {
    /// A slice of a decoder whose rope does not depend on the length.
    pub fn causal(start: usize, len: usize, blocks: BlockTables) -> Self {
        Self { start, len, rope_length: 0, blocks, sees: None, adapter: None }
    }
}

impl Batch {
    pub fn row_count(&self) -> usize {
        self.slices.iter().map(|slice| slice.len).sum()
    }

    /// Each row's slice and position.
    pub fn rows(&self) -> impl Iterator<Item = (&Slice, usize)> {
        self.slices.iter().flat_map(|slice| (slice.start..slice.start + slice.len).map(move |at| (slice, at)))
    }
}

/// What one rank keeps for each token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    pub heads: usize,
    pub head_dim: usize,
    pub float: Float,
    pub groups: CacheGroups,
}

/// Layers in groups of equal size and equal window. A block holds the layers of any one group, so one pool serves all
/// groups, and what a windowed group frees can go to a full one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroups {
    /// How many positions each group can see, the token itself included.
    pub windows: Vec<Option<usize>>,
    pub layers_per_group: usize,
    /// Each layer's group, and its place in that group's blocks.
    pub places: Vec<(usize, usize)>,
}

impl CacheGroups {
    pub fn new(layer_windows: &[Option<usize>]) -> Self {
        let mut layers: Vec<usize> = (0..layer_windows.len()).collect();
        layers.sort_by_key(|&layer| layer_windows[layer]);
        let kinds = || layers.chunk_by(|&a, &b| layer_windows[a] == layer_windows[b]);
        let divides_all = |size: &usize| kinds().all(|kind| kind.len() % size == 0);
        let layers_per_group = (1..=layers.len()).rev().find(divides_all).unwrap_or(1);
        let mut places = vec![(0, 0); layers.len()];
        let mut windows = Vec::new();
        // Layers are dealt out in turn, so that each pipeline stage has about as many of one group as of another.
        for kind in kinds() {
            let (first, groups) = (windows.len(), kind.len() / layers_per_group);
            kind.iter().enumerate().for_each(|(at, &layer)| places[layer] = (first + at % groups, at / groups));
            windows.resize(first + groups, layer_windows[kind[0]]);
        }
        Self { windows, layers_per_group, places }
    }

    /// The same groups, with only some of the layers in their blocks.
    pub fn of_layers(&self, layers: std::ops::Range<usize>) -> Self {
        let mut counts = vec![0; self.windows.len()];
        let place = |&(group, _): &(usize, usize)| {
            counts[group] += 1;
            (group, counts[group] - 1)
        };
        let places = self.places[layers].iter().map(place).collect();
        Self { windows: self.windows.clone(), layers_per_group: counts.into_iter().max().unwrap_or(0), places }
    }

    /// The most blocks that a sequence of `length` tokens holds at once, if a step takes up to `step` of them.
    pub fn blocks_for(&self, length: usize, step: usize) -> usize {
        let whole = length.div_ceil(BLOCK_TOKENS);
        let held = |window: usize| whole.min((window - 1 + step).div_ceil(BLOCK_TOKENS) + 1);
        self.windows.iter().map(|window| window.map_or(whole, held)).sum()
    }
}
