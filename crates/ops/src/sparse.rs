//! Sparse attention: an indexer chooses the keys that each token attends to (DeepSeek-V3.2,
//! arXiv:2512.02556), and a compressor turns runs of tokens into the entries that it scores.

use std::sync::Arc;

use crate::{Device, Norm, Rope, RopeStyle};

/// The most heads of an indexer.
pub const MAX_INDEX_HEADS: usize = 128;

/// Writes one entry to the cache for each run of tokens: pooled, normed, and then rotated to the
/// position of the run's first token.
pub struct Compressor<D: Device> {
    /// The index of its entries among the layers of the cache.
    pub cache_layer: usize,
    /// Absent if each token is an entry.
    pub pooling: Option<KeyPooling<D::Vector>>,
    pub norm: Option<Norm<D>>,
    pub rope: Option<Arc<Rope>>,
    pub rope_style: RopeStyle,
}

#[derive(Clone, Debug)]
pub struct KeyPooling<V> {
    /// The layer of the cache where a token's row waits until its run is complete.
    pub window_layer: usize,
    /// Without it, an entry is the mean of its run. With it, each row's values are followed by as
    /// many logits, and each column is weighted by the softmax over the run of `logit + bias`. It
    /// has a row for each place in a run.
    pub position_bias: Option<V>,
    /// Whether an entry also pools the run before. A row's values are then twice as wide: the
    /// first half is for the next entry, and the second for its own.
    pub overlaps: bool,
}

/// Scores the cached entries with each token's queries, and selects the best.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    /// The index of its entries among the layers of the cache.
    pub cache_layer: usize,
    pub num_heads: usize,
    pub top_k: usize,
    pub scoring: IndexScoring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexScoring {
    /// The lightning indexer: the sum over heads of `weight * relu(query · entry)`.
    Lightning {
        /// Whether the run that is not complete yet is selected too, besides `top_k`.
        selects_tail: bool,
    },
    /// MiniMax's: each head selects blocks of entries for itself, by their largest `query · entry`.
    BlockMax {
        block_size: usize,
        /// The latest blocks, which always are among the `top_k`.
        local_blocks: usize,
    },
}

/// The shape of an indexer's output. A token's row has `len` numbers for each group of query
/// heads: the indices of its blocks in rising order, and then -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    pub groups: usize,
    pub len: usize,
    /// The positions in a block.
    pub block_size: usize,
}

impl Indexer {
    pub fn selection(&self, tokens_per_entry: usize) -> Selection {
        match self.scoring {
            IndexScoring::Lightning { selects_tail } => Selection {
                groups: 1,
                len: self.top_k + usize::from(selects_tail),
                block_size: tokens_per_entry,
            },
            IndexScoring::BlockMax { block_size, .. } => Selection {
                groups: self.num_heads,
                len: self.top_k,
                block_size,
            },
        }
    }
}

impl Selection {
    pub fn width(&self) -> usize {
        self.groups * self.len
    }

    /// A token before this position has too few keys for any to be dropped.
    pub fn first_sparse_position(&self) -> usize {
        self.len * self.block_size - 1
    }
}
