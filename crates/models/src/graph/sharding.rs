//! Tensor parallelism: which rows of each weight a rank holds.
//!
//! Every linear layer is column-parallel. No sum is split between ranks, so sharding changes no
//! bit.

use std::ops::Range;

use ops::{Heads, Rank};

use super::{Gemm, GemmWeights, Graph, Op};

/// Which of a weight's rows a rank needs when the output stays sharded.
#[derive(Clone, Copy, Debug)]
pub enum HeadSplit {
    Replicated,
    /// Those of its query heads, with `rows` for each.
    Query {
        heads: Heads,
        rows: usize,
    },
    Kv {
        heads: Heads,
        rows: usize,
    },
}

/// A rank's rows of one of a GEMM's weights.
pub struct WeightShard {
    /// Of the segment, or of the head.
    pub index: usize,
    pub rows: Range<usize>,
    /// Where their outputs begin.
    pub column: usize,
}

impl Gemm {
    /// Never empty, although a rank of a very narrow layer may get no rows.
    pub fn shards(&self, rank: Rank) -> Vec<WeightShard> {
        let even_share = rank.shard_outputs(self.width);
        let mut shards = Vec::new();
        let mut take = |index: usize, columns: Range<usize>, split: HeadSplit| {
            let scaled = |heads: Range<usize>, rows: usize| {
                columns.start + heads.start * rows..columns.start + heads.end * rows
            };
            let owned = match split {
                _ if self.gather_output => even_share.clone(),
                HeadSplit::Replicated => columns.clone(),
                HeadSplit::Query { heads, rows } => scaled(heads.shard(rank).query, rows),
                HeadSplit::Kv { heads, rows } => scaled(heads.shard(rank).kv, rows),
            };
            let start = owned.start.max(columns.start);
            let end = owned.end.min(columns.end);
            shards.push(if start < end {
                WeightShard {
                    index,
                    rows: start - columns.start..end - columns.start,
                    column: start,
                }
            } else {
                WeightShard {
                    index,
                    rows: 0..0,
                    column: owned.start,
                }
            });
        };
        match &self.weights {
            GemmWeights::Merged(segments) => {
                for (index, segment) in segments.iter().enumerate() {
                    take(
                        index,
                        segment.column..segment.column + segment.weight.outputs,
                        segment.split,
                    );
                }
            }
            GemmWeights::PerHead(per_head) => {
                let rows = per_head.outputs;
                let heads = if self.gather_output {
                    0..per_head.heads
                } else {
                    rank.shard(per_head.heads)
                };
                for head in heads {
                    take(head, head * rows..(head + 1) * rows, HeadSplit::Replicated);
                }
            }
        }
        if shards.iter().any(|shard| !shard.rows.is_empty()) {
            shards.retain(|shard| !shard.rows.is_empty());
        }
        shards
    }
}

impl Graph {
    /// Equal for ranks whose shards of every linear node have the same shapes.
    pub fn shard_signature(&self, rank: Rank) -> Vec<usize> {
        let mut signature = Vec::new();
        for node in &self.nodes {
            if let Op::Linear(gemm) = &node.op {
                let shards = gemm.shards(rank);
                // Segments may differ in their formats, and the blocks of heads do not.
                let first_segment = if gemm.segments().is_empty() {
                    0
                } else {
                    shards[0].index
                };
                signature.extend([first_segment, shards.len()]);
                signature.extend(shards.iter().map(|shard| shard.rows.len()));
            }
        }
        signature
    }
}
