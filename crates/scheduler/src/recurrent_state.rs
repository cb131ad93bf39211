//! One sequence's states for recurrent layers (Mamba, gated delta nets), in blocks of the KV pool.
//!
//! A state cannot be rolled back, so a copy is saved wherever a sequence may have to continue from:
//! after each draft token, and at a few *state checkpoints*, which go into the prefix cache.

use std::collections::VecDeque;

use ops::{State, States};

use crate::block_pool::{BlockHash, BlockKey, BlockPool};

#[derive(Default)]
pub struct RecurrentState {
    /// Zero without recurrent layers, and then all methods do nothing.
    blocks_per_state: usize,
    /// The state after the computed tokens.
    current: Option<State>,
    /// Whether `current` came from the prefix cache, and so must not be written.
    is_shared: bool,
    /// The state after each draft token of the last step.
    draft_states: VecDeque<State>,
    /// States that only the last step needs.
    retired: Vec<RetiredState>,
}

struct RetiredState {
    state: State,
    /// Set for a state checkpoint.
    cache_as: Option<BlockHash>,
}

impl BlockKey {
    /// Whether it is the key of a state's first block, which on disk stands for the whole state.
    pub fn is_state(&self) -> bool {
        *self == state_key(self.hash, 0)
    }
}

/// A state's blocks count as cache groups down from `u32::MAX`, clear of the attention groups.
pub fn state_key(hash: BlockHash, index: usize) -> BlockKey {
    BlockKey {
        hash,
        cache_group: u32::MAX - index as u32,
    }
}

/// The state checkpoint after the prefix with this hash.
pub fn get_cached_state(
    pool: &BlockPool,
    hash: BlockHash,
    blocks_per_state: usize,
) -> Option<State> {
    (0..blocks_per_state)
        .map(|index| pool.get_cached_block(&state_key(hash, index)))
        .collect()
}

impl RecurrentState {
    pub fn new(blocks_per_state: usize) -> Self {
        Self {
            blocks_per_state,
            ..Self::default()
        }
    }

    pub fn has_recurrent_layers(&self) -> bool {
        self.blocks_per_state > 0
    }

    /// Continues from a state in the prefix cache.
    pub fn share_cached(&mut self, pool: &mut BlockPool, state: State) {
        for &block in state.iter() {
            pool.touch(block);
        }
        self.current = Some(state);
        self.is_shared = true;
    }

    pub fn num_blocks_to_allocate(&self, num_draft_tokens: usize) -> usize {
        let is_writable = self.current.is_some() && !self.is_shared;
        let num_states = if is_writable {
            num_draft_tokens
        } else {
            num_draft_tokens + 1
        };
        num_states * self.blocks_per_state
    }

    /// The states that a slice of known tokens, followed by draft tokens, reads and writes.
    pub fn allocate_for_step(
        &mut self,
        pool: &mut BlockPool,
        num_tokens: usize,
        num_draft_tokens: usize,
    ) -> States {
        if !self.has_recurrent_layers() {
            return States::default();
        }
        let before = self.current.take();
        let writable = match before.clone() {
            Some(state) if !self.is_shared => state,
            Some(shared) => {
                self.retire(shared);
                self.allocate(pool)
            }
            None => self.allocate(pool),
        };
        self.current = Some(writable.clone());
        self.is_shared = false;
        self.draft_states = (0..num_draft_tokens).map(|_| self.allocate(pool)).collect();

        let mut after = vec![(num_tokens, writable)];
        after.extend((num_tokens + 1..).zip(self.draft_states.iter().cloned()));
        States { before, after }
    }

    /// Has a slice also save its state after `num_tokens` for the prefix cache, if there is room.
    pub fn add_checkpoint(
        &mut self,
        pool: &mut BlockPool,
        states: &mut States,
        num_tokens: usize,
        hash: BlockHash,
    ) {
        if pool.num_free_blocks() < self.blocks_per_state
            || get_cached_state(pool, hash, self.blocks_per_state).is_some()
        {
            return;
        }
        let state = self.allocate(pool);
        let index = states
            .after
            .partition_point(|&(saved_after, _)| saved_after < num_tokens);
        states.after.insert(index, (num_tokens, state.clone()));
        self.retired.push(RetiredState {
            state,
            cache_as: Some(hash),
        });
    }

    pub fn accept_draft_token(&mut self) {
        if let Some(next) = self.draft_states.pop_front()
            && let Some(previous) = self.current.replace(next)
        {
            self.retire(previous);
        }
    }

    /// Caches the last step's checkpoints, and frees all but the current state. This waits for the
    /// next step because a state, unlike keys and values, cannot be read in the step that writes
    /// it.
    pub fn free_retired(&mut self, pool: &mut BlockPool) {
        while let Some(rejected) = self.draft_states.pop_front() {
            self.retire(rejected);
        }
        for retired in self.retired.drain(..) {
            for (index, &block) in retired.state.iter().enumerate() {
                if let Some(hash) = retired.cache_as {
                    pool.cache_block(block, state_key(hash, index));
                }
                pool.free(block);
            }
        }
    }

    pub fn free_all(&mut self, pool: &mut BlockPool) {
        if let Some(state) = self.current.take() {
            self.retire(state);
        }
        self.free_retired(pool);
    }

    fn allocate(&self, pool: &mut BlockPool) -> State {
        (0..self.blocks_per_state)
            .map(|_| pool.allocate())
            .collect()
    }

    fn retire(&mut self, state: State) {
        self.retired.push(RetiredState {
            state,
            cache_as: None,
        });
    }
}
