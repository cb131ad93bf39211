//! Packs whole sequences into steps, and gives them blocks of the cache.

use std::sync::Arc;

use ops::{BLOCK_TOKENS, Batch, CacheGroups, RopeScaling, Slice, State, States};

use super::STEP;

/// Short sequences share a step, and a long one has steps of its own.
pub struct Steps {
    /// Without block tables.
    batches: Vec<Batch>,
    lengths: Vec<usize>,
}

impl Steps {
    pub fn new(sequences: &[&[u32]], rule: &RopeScaling) -> Self {
        let mut batches = Vec::<Batch>::new();
        for tokens in sequences {
            let has_room = batches
                .last()
                .is_some_and(|batch| batch.tokens.len() + tokens.len() <= STEP.rows);
            for (chunk, start) in tokens.chunks(STEP.rows).zip((0..).step_by(STEP.rows)) {
                if !has_room {
                    batches.push(Batch::default());
                }
                let batch = batches.last_mut().expect("a batch has been begun");
                batch.tokens.extend(chunk);
                batch.slices.push(Slice {
                    rope_length: rule.rope_length(tokens.len(), tokens.len()),
                    ..Slice::causal(start, chunk.len(), Arc::default())
                });
            }
        }
        let lengths = sequences
            .iter()
            .map(|tokens| tokens.len())
            .filter(|&len| len > 0);
        Self {
            batches,
            lengths: lengths.collect(),
        }
    }

    pub fn batches(&self) -> &[Batch] {
        &self.batches
    }

    /// The batches with their blocks, and the number of blocks that the cache needs. Unless the
    /// cache `is_kept` for later layers, a step that begins a sequence reuses the blocks of earlier
    /// steps.
    pub fn with_blocks(&self, groups: &CacheGroups, is_kept: bool) -> (Vec<Batch>, usize) {
        let mut batches = self.batches.clone();
        let mut lengths = self.lengths.iter();
        let mut next_block = 0;
        let mut num_blocks = 1;
        let mut block_tables = Arc::default();
        let mut state = State::default();
        for batch in &mut batches {
            if !is_kept && batch.slices[0].start == 0 {
                next_block = 0;
            }
            for slice in &mut batch.slices {
                let mut allocate = |count: usize| {
                    next_block += count;
                    (next_block - count..next_block).map(|block| block as u32)
                };
                if slice.start == 0 {
                    let length = lengths.next().expect("each sequence has a first slice");
                    let tables = groups
                        .windows
                        .iter()
                        .map(|_| allocate(length.div_ceil(BLOCK_TOKENS)).collect());
                    block_tables = Arc::new(tables.collect());
                    state = allocate(groups.state_blocks).collect();
                }
                slice.block_tables = Arc::clone(&block_tables);
                slice.states = States {
                    before: (slice.start > 0).then(|| state.clone()),
                    after: vec![(slice.len, state.clone())],
                };
            }
            num_blocks = num_blocks.max(next_block);
        }
        (batches, num_blocks)
    }
}
