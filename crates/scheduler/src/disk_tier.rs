//! The prefix cache's second tier, on disk: which entries to save, and which to restore. The engine
//! moves their bytes between steps.
//!
//! Neither holds a block. A save is dropped if its block has been evicted meanwhile, and a restored
//! block enters the prefix cache as a free one. So a slow disk never takes a block from a request.

use std::collections::{HashMap, HashSet, VecDeque};

use ops::CacheGroups;

use crate::block_pool::{BlockHash, BlockKey, BlockPool};
use crate::config::SchedulerConfig;
use crate::hooks::SchedulerHooks;
use crate::prefix_cache::{get_cached_entry, longest_hit, visible_keys};
use crate::recurrent_state::state_key;

/// The backlog may name this many blocks more than the pool has.
const BACKLOG_MARGIN: usize = 1 << 16;

/// What the disk is to do next.
pub enum DiskWrite {
    /// Saves these blocks, as the steps that have been scheduled leave them.
    Save { key: BlockKey, blocks: Vec<u32> },
    /// Marks as used every entry that a request's prefixes may have, in the order of its tokens.
    /// Those that the disk lacks can go to [`crate::Scheduler::save_again`].
    Touch(Vec<BlockKey>),
}

enum Queued {
    Save(BlockKey),
    Touch(Vec<BlockHash>),
}

impl Queued {
    fn num_blocks(&self) -> usize {
        match self {
            Self::Save(_) => 1,
            Self::Touch(hashes) => hashes.len(),
        }
    }
}

/// What the disk had for a request that waits to be admitted.
pub struct DiskLookup {
    /// The length of its hit in memory alone, in blocks.
    num_local_blocks: usize,
    /// See [`crate::prefix_cache::CacheHit::num_kv_blocks`].
    pub num_kv_blocks: usize,
    /// The entries that it waits for.
    awaited: Vec<BlockKey>,
}

impl DiskLookup {
    /// How many blocks of the request's final hit it owes to the disk.
    pub fn num_restored_blocks(&self, num_hit_blocks: usize) -> usize {
        if self.awaited.is_empty() {
            return 0;
        }
        num_hit_blocks.saturating_sub(self.num_local_blocks)
    }
}

pub struct DiskTier {
    groups: CacheGroups,
    backlog: VecDeque<Queued>,
    num_backlog_blocks: usize,
    max_backlog_blocks: usize,
    /// The keys of the backlog's saves.
    queued_saves: HashSet<BlockKey>,
    restoring: HashSet<BlockKey>,
}

impl DiskTier {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self {
            groups: config.groups.clone(),
            backlog: VecDeque::new(),
            num_backlog_blocks: 0,
            max_backlog_blocks: config.num_blocks + BACKLOG_MARGIN,
            queued_saves: HashSet::new(),
            restoring: HashSet::new(),
        }
    }

    /// Whether a hit can need this entry. No later token reads a window of 1.
    fn is_needed(&self, key: &BlockKey) -> bool {
        match self.groups.windows.get(key.cache_group as usize) {
            Some(&window) => window != Some(1),
            None => key.is_state() && self.groups.state_blocks > 0,
        }
    }

    pub fn queue_saves(&mut self, keys: impl IntoIterator<Item = BlockKey>) {
        for key in keys {
            if self.is_needed(&key) && self.queued_saves.insert(key) {
                self.push(Queued::Save(key));
            }
        }
    }

    /// Called when a request with these blocks has ended.
    pub fn queue_touch(&mut self, pool: &mut BlockPool, hashes: Vec<BlockHash>) {
        self.queue_saves(pool.take_unsaved());
        if !hashes.is_empty() {
            self.push(Queued::Touch(hashes));
        }
    }

    fn push(&mut self, queued: Queued) {
        while self.num_backlog_blocks > self.max_backlog_blocks {
            self.pop();
        }
        self.num_backlog_blocks += queued.num_blocks();
        self.backlog.push_back(queued);
    }

    fn pop(&mut self) -> Option<Queued> {
        let queued = self.backlog.pop_front()?;
        self.num_backlog_blocks -= queued.num_blocks();
        if let Queued::Save(key) = &queued {
            self.queued_saves.remove(key);
        }
        Some(queued)
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// The oldest write, unless it saves more than `max_blocks`.
    pub fn next_write(&mut self, pool: &BlockPool, max_blocks: usize) -> Option<DiskWrite> {
        loop {
            if let Queued::Save(key) = self.backlog.front()?
                && self.block_keys(key).len() > max_blocks
            {
                return None;
            }
            match self.pop()? {
                Queued::Touch(hashes) => return Some(DiskWrite::Touch(self.entry_keys(&hashes))),
                Queued::Save(key) => {
                    if let Some(blocks) = get_cached_entry(pool, &self.groups, &key) {
                        let blocks = blocks.to_vec();
                        return Some(DiskWrite::Save { key, blocks });
                    }
                }
            }
        }
    }

    fn entry_keys(&self, hashes: &[BlockHash]) -> Vec<BlockKey> {
        let mut keys = Vec::new();
        for &hash in hashes {
            let groups = 0..self.groups.windows.len() as u32;
            keys.extend(groups.map(|cache_group| BlockKey { hash, cache_group }));
            keys.push(state_key(hash, 0));
        }
        keys.retain(|key| self.is_needed(key));
        keys
    }

    /// The keys that an entry's blocks have in the pool.
    fn block_keys(&self, key: &BlockKey) -> Vec<BlockKey> {
        if !key.is_state() {
            return vec![*key];
        }
        (0..self.groups.state_blocks)
            .map(|index| state_key(key.hash, index))
            .collect()
    }

    /// Finds the longest hit that memory and the disk have between them. If that is longer than
    /// `num_local_blocks`, it adds the entries that memory lacks to `restores`.
    pub fn look_up(
        &mut self,
        pool: &mut BlockPool,
        hashes: &[BlockHash],
        num_local_blocks: usize,
        hooks: &impl SchedulerHooks,
        restores: &mut Vec<BlockKey>,
    ) -> DiskLookup {
        let mut answers = HashMap::new();
        let hit = longest_hit(&self.groups, hashes, &mut |key| {
            *answers.entry(*key).or_insert_with(|| {
                get_cached_entry(pool, &self.groups, key).is_some()
                    || self.restoring.contains(key)
                    || hooks.is_on_disk(key)
            })
        });
        let mut lookup = DiskLookup {
            num_local_blocks,
            num_kv_blocks: hit.num_kv_blocks,
            awaited: Vec::new(),
        };
        if hit.num_blocks <= num_local_blocks {
            return lookup;
        }
        let hashes = &hashes[..hit.num_blocks];
        let kv_keys = visible_keys(&self.groups.windows, hashes).map(|(_, key)| key);
        for key in kv_keys.chain([state_key(hashes[hit.num_blocks - 1], 0)]) {
            if let Some(blocks) = get_cached_entry(pool, &self.groups, &key) {
                // As if just used, so that the restored blocks do not evict them.
                for &block in blocks.iter() {
                    pool.touch(block);
                    pool.free(block);
                }
                continue;
            }
            lookup.awaited.push(key);
            if self.restoring.insert(key) {
                restores.push(key);
            }
        }
        lookup
    }

    pub fn is_restoring(&self, lookup: &DiskLookup) -> bool {
        let mut last_first = lookup.awaited.iter().rev();
        last_first.any(|key| self.restoring.contains(key))
    }

    /// The blocks for an entry that has been read, if it is still wanted and there is room.
    pub fn finish_restore(
        &mut self,
        pool: &mut BlockPool,
        key: &BlockKey,
        is_intact: bool,
    ) -> Option<Vec<u32>> {
        let was_awaited = self.restoring.remove(key);
        let block_keys = self.block_keys(key);
        let is_wanted = was_awaited && get_cached_entry(pool, &self.groups, key).is_none();
        (is_intact && is_wanted && block_keys.len() <= pool.num_free_blocks())
            .then(|| pool.cache_restored(&block_keys))
    }

    pub fn cancel_restores(&mut self) {
        self.restoring.clear();
    }
}
