//! The pool of PagedAttention's KV blocks: reference counts, and the LRU index of the prefix cache.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

/// A hash of every token up to the end of a block, and of all else that shaped their keys and
/// values.
pub type BlockHash = [u8; 32];

/// What the prefix cache finds a block by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub hash: BlockHash,
    pub cache_group: u32,
}

#[derive(Default)]
struct KvCacheBlock {
    ref_count: u32,
    key: Option<BlockKey>,
    /// Its key in `evictable`, while it is there.
    freed_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// The blocks used so far. The rest have never been written, and take no memory.
    blocks: Vec<KvCacheBlock>,
    /// Free blocks that cache nothing.
    empty: Vec<u32>,
    /// Free blocks that cache a prefix, the least recently freed first.
    evictable: BTreeMap<u64, u32>,
    cached: HashMap<BlockKey, u32>,
    clock: u64,
    /// The keys of newly computed blocks, if they are to be saved on disk.
    unsaved: Option<Vec<BlockKey>>,
}

impl BlockPool {
    pub fn new(capacity: usize, saves_to_disk: bool) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            empty: Vec::new(),
            evictable: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
            unsaved: saves_to_disk.then(Vec::new),
        }
    }

    pub fn num_free_blocks(&self) -> usize {
        self.capacity - self.blocks.len() + self.empty.len() + self.evictable.len()
    }

    /// The caller has checked that a block is free.
    pub fn allocate(&mut self) -> u32 {
        let block = if let Some(block) = self.empty.pop() {
            block
        } else if self.blocks.len() < self.capacity {
            self.blocks.push(KvCacheBlock::default());
            self.blocks.len() as u32 - 1
        } else {
            self.evict()
        };
        self.blocks[block as usize].ref_count = 1;
        block
    }

    fn evict(&mut self) -> u32 {
        let (_, block) = self.evictable.pop_first().expect("a block is free");
        if let Some(key) = self.blocks[block as usize].key.take() {
            self.cached.remove(&key);
        }
        block
    }

    pub fn get_cached_block(&self, key: &BlockKey) -> Option<u32> {
        self.cached.get(key).copied()
    }

    pub fn is_in_use(&self, block: u32) -> bool {
        self.blocks[block as usize].ref_count > 0
    }

    /// Adds a reference to a cached block, which protects it from eviction.
    pub fn touch(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        if state.ref_count == 0 {
            self.evictable.remove(&state.freed_at);
        }
        state.ref_count += 1;
    }

    /// Puts a newly computed, full block in the prefix cache, unless another has the same key.
    pub fn cache_block(&mut self, block: u32, key: BlockKey) {
        if self.set_key(block, key)
            && let Some(unsaved) = &mut self.unsaved
        {
            unsaved.push(key);
        }
    }

    /// Returns false if another block has the key.
    fn set_key(&mut self, block: u32, key: BlockKey) -> bool {
        let Entry::Vacant(entry) = self.cached.entry(key) else {
            return false;
        };
        entry.insert(block);
        self.blocks[block as usize].key = Some(key);
        true
    }

    /// Caches a free block under each key, for the caller to fill. There must be enough of them.
    pub fn cache_restored(&mut self, keys: &[BlockKey]) -> Vec<u32> {
        let blocks: Vec<_> = keys.iter().map(|_| self.allocate()).collect();
        for (&block, &key) in blocks.iter().zip(keys) {
            self.set_key(block, key);
            self.free(block);
        }
        blocks
    }

    pub fn take_unsaved(&mut self) -> Vec<BlockKey> {
        self.unsaved
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// Empties the prefix cache. No block may be in use.
    pub fn reset_prefix_cache(&mut self) {
        for (_, block) in self.cached.drain() {
            self.blocks[block as usize].key = None;
        }
        self.empty
            .extend(std::mem::take(&mut self.evictable).into_values());
    }

    /// Drops one reference.
    pub fn free(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        state.ref_count -= 1;
        if state.ref_count > 0 {
            return;
        }
        if state.key.is_some() {
            self.clock += 1;
            state.freed_at = self.clock;
            self.evictable.insert(self.clock, block);
        } else {
            self.empty.push(block);
        }
    }
}
