//! One sequence's PagedAttention block tables, one for each cache group.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, BlockTables};

use crate::block_pool::{BlockHash, BlockKey, BlockPool};

/// Each cache group's sliding window, or `None` for full attention.
pub type SlidingWindows = [Option<usize>];

/// Fills a table's entries that lie before its sliding window.
const NULL_BLOCK: u32 = u32::MAX;

/// The indices, within a table, of the blocks among the first `num_blocks` that the next token
/// attends to.
pub fn visible_blocks(window: Option<usize>, num_blocks: usize) -> Range<usize> {
    first_visible_block(window, num_blocks * BLOCK_TOKENS)..num_blocks
}

fn first_visible_block(window: Option<usize>, position: usize) -> usize {
    match window {
        Some(window) => (position + 1).saturating_sub(window) / BLOCK_TOKENS,
        None => 0,
    }
}

/// All groups' tables have the same length.
pub struct SequenceBlocks {
    tables: BlockTables,
    /// In each table, the first entry that has not been freed.
    first_held: Vec<usize>,
}

impl SequenceBlocks {
    pub fn new(num_groups: usize) -> Self {
        Self {
            tables: Arc::new(vec![Vec::new(); num_groups]),
            first_held: vec![0; num_groups],
        }
    }

    pub fn tables(&self) -> BlockTables {
        self.tables.clone()
    }

    fn table_len(&self) -> usize {
        self.tables[0].len()
    }

    /// How many more blocks it needs to hold `num_tokens` in all.
    pub fn num_blocks_to_allocate(&self, num_tokens: usize) -> usize {
        let table_len = num_tokens.div_ceil(BLOCK_TOKENS);
        table_len.saturating_sub(self.table_len()) * self.tables.len()
    }

    /// Grows the tables to hold `num_tokens` in all.
    pub fn allocate_slots(&mut self, pool: &mut BlockPool, num_tokens: usize) {
        let table_len = num_tokens.div_ceil(BLOCK_TOKENS);
        if table_len > self.table_len() {
            for table in Arc::make_mut(&mut self.tables) {
                table.resize_with(table_len, || pool.allocate());
            }
        }
    }

    /// Fills empty tables up to `table_len` from the prefix cache. `cached` has each group's
    /// visible blocks.
    pub fn share_cached(&mut self, pool: &mut BlockPool, table_len: usize, cached: &[Vec<u32>]) {
        let tables = Arc::make_mut(&mut self.tables);
        for (group, blocks) in cached.iter().enumerate() {
            self.first_held[group] = table_len - blocks.len();
            tables[group].resize(self.first_held[group], NULL_BLOCK);
            for &block in blocks {
                pool.touch(block);
                tables[group].push(block);
            }
        }
    }

    /// Puts each group's block at `index` in the prefix cache.
    pub fn cache_full_block(&self, pool: &mut BlockPool, index: usize, hash: BlockHash) {
        for (table, cache_group) in self.tables.iter().zip(0..) {
            pool.cache_block(table[index], BlockKey { hash, cache_group });
        }
    }

    /// Frees the blocks that are outside the sliding window of the token at `position`.
    pub fn free_skipped(
        &mut self,
        pool: &mut BlockPool,
        windows: &SlidingWindows,
        position: usize,
    ) {
        for (group, table) in self.tables.iter().enumerate() {
            let first_visible = first_visible_block(windows[group], position).min(table.len());
            for &block in &table[self.first_held[group]..first_visible] {
                pool.free(block);
            }
            self.first_held[group] = first_visible;
        }
    }

    /// Frees later blocks first, so that they are evicted before the prefixes that lead to them.
    pub fn free_all(&mut self, pool: &mut BlockPool) {
        for index in (0..self.table_len()).rev() {
            for (table, &first_held) in self.tables.iter().zip(&self.first_held) {
                if index >= first_held {
                    pool.free(table[index]);
                }
            }
        }
        for table in Arc::make_mut(&mut self.tables) {
            table.clear();
        }
        self.first_held.fill(0);
    }
}
