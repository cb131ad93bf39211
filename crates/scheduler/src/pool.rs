//! The KV blocks: who holds each, and which still hold a prefix worth finding.

use std::collections::{BTreeMap, HashMap};

/// A hash of every token up to the end of a block, and of all else that shaped their keys and
/// values.
pub type PrefixHash = [u8; 32];
/// A prefix and a cache group.
pub type Key = (PrefixHash, u32);

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    /// When it was last released, if it is idle.
    released: u64,
}

pub struct Pool {
    capacity: usize,
    /// Those used so far. The rest have never been written, and take no memory.
    blocks: Vec<Block>,
    empty: Vec<u32>,
    /// Blocks that hold a prefix and have no holder, the longest idle first.
    idle: BTreeMap<u64, u32>,
    by_key: HashMap<Key, u32>,
    clock: u64,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            empty: Vec::new(),
            idle: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.blocks.len() + self.empty.len() + self.idle.len()
    }

    /// The caller has checked that one is free.
    pub fn allocate(&mut self) -> u32 {
        let block = self.empty.pop().unwrap_or_else(|| {
            if self.blocks.len() < self.capacity {
                self.blocks.push(Block::default());
                return self.blocks.len() as u32 - 1;
            }
            let (_, block) = self.idle.pop_first().expect("a block is free");
            self.blocks[block as usize]
                .key
                .take()
                .map(|key| self.by_key.remove(&key));
            block
        });
        self.blocks[block as usize].holders = 1;
        block
    }

    pub fn find(&self, key: &Key) -> Option<u32> {
        self.by_key.get(key).copied()
    }

    pub fn is_idle(&self, block: u32) -> bool {
        self.blocks[block as usize].holders == 0
    }

    pub fn share(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        if state.holders == 0 {
            self.idle.remove(&state.released);
        }
        state.holders += 1;
    }

    /// Makes a full block findable, unless another already holds the same.
    pub fn publish(&mut self, block: u32, key: Key) {
        self.by_key.entry(key).or_insert_with(|| {
            self.blocks[block as usize].key = Some(key);
            block
        });
    }

    pub fn release(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        state.holders -= 1;
        if state.holders == 0 && state.key.is_some() {
            self.clock += 1;
            state.released = self.clock;
            self.idle.insert(self.clock, block);
        } else if state.holders == 0 {
            self.empty.push(block);
        }
    }
}
