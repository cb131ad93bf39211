//! Automatic prefix caching: chained block hashes, and the longest hit over all cache groups.

use ops::{BLOCK_TOKENS, CacheGroups, State};

use crate::block_pool::{BlockHash, BlockKey, BlockPool};
use crate::block_table::{SlidingWindows, visible_blocks};
use crate::multimodal::{ImageSpan, overlapping};
use crate::recurrent_state::get_cached_state;
use crate::request::ActiveAdapter;

/// The parent of a sequence's first block. It covers what, besides tokens and images, shapes the
/// keys and values, or must keep requests apart.
pub fn root_hash(
    rope_length: usize,
    adapter: Option<ActiveAdapter>,
    cache_salt: &str,
) -> BlockHash {
    let adapter = adapter.map_or([0; 32], |adapter| adapter.hash);
    // Keyed, so that no salt can make it equal to a block's hash.
    blake3::Hasher::new_keyed(&[0; 32])
        .update(&(rope_length as u64).to_le_bytes())
        .update(&adapter)
        .update(cache_salt.as_bytes())
        .finalize()
        .into()
}

/// The hash of a sequence's block at `index`, which must be full.
pub fn hash_block(
    parent: &BlockHash,
    tokens: &[u32],
    images: &[ImageSpan],
    index: usize,
) -> BlockHash {
    let positions = index * BLOCK_TOKENS..(index + 1) * BLOCK_TOKENS;
    let token_bytes: Vec<u8> = tokens[positions.clone()]
        .iter()
        .flat_map(|token| token.to_le_bytes())
        .collect();
    let mut hasher = blake3::Hasher::new();
    hasher.update(parent).update(&token_bytes);
    for image in overlapping(images, positions) {
        hasher.update(&image.mm_hash);
        hasher.update(&(image.positions.start as u64).to_le_bytes());
    }
    hasher.finalize().into()
}

/// A prefix that need not be computed.
pub struct CacheHit {
    /// Its length in blocks.
    pub num_blocks: usize,
    /// How long it would be if recurrent layers needed no state.
    pub num_kv_blocks: usize,
    /// For each cache group, the blocks that the token after the prefix attends to.
    pub blocks: Vec<Vec<u32>>,
    /// The recurrent state after the prefix.
    pub state: Option<State>,
}

impl CacheHit {
    /// Its blocks that running requests hold, and that so cost no free block.
    pub fn num_blocks_in_use(&self, pool: &BlockPool) -> usize {
        let kv_blocks = self.blocks.iter().flatten();
        let state_blocks = self.state.as_deref().unwrap_or_default();
        kv_blocks
            .chain(state_blocks)
            .filter(|&&block| pool.is_in_use(block))
            .count()
    }
}

/// The longest prefix of `hashes` for which every cache group has its visible blocks, and recurrent
/// layers have a state checkpoint.
pub fn find_longest_cache_hit(
    pool: &BlockPool,
    groups: &CacheGroups,
    hashes: &[BlockHash],
) -> CacheHit {
    let state_after = |num_blocks: usize| {
        let hash = hashes[..num_blocks].last()?;
        get_cached_state(pool, *hash, groups.state_blocks)
    };
    let num_kv_blocks = longest_kv_hit(pool, &groups.windows, hashes);
    let mut num_blocks = num_kv_blocks;
    while num_blocks > 0 && state_after(num_blocks).is_none() {
        let checkpoint = (1..num_blocks).rfind(|&shorter| state_after(shorter).is_some());
        num_blocks = longest_kv_hit(pool, &groups.windows, &hashes[..checkpoint.unwrap_or(0)]);
    }
    let mut blocks = Vec::new();
    for (&window, cache_group) in groups.windows.iter().zip(0..) {
        let cached = hashes[visible_blocks(window, num_blocks)]
            .iter()
            .filter_map(|&hash| pool.get_cached_block(&BlockKey { hash, cache_group }));
        blocks.push(cached.collect());
    }
    CacheHit {
        num_blocks,
        num_kv_blocks,
        blocks,
        state: state_after(num_blocks),
    }
}

fn longest_kv_hit(pool: &BlockPool, windows: &SlidingWindows, hashes: &[BlockHash]) -> usize {
    let mut num_blocks = hashes.len();
    // A shorter prefix moves the sliding windows back, so all groups are checked again.
    while let Some(miss) = first_miss(pool, windows, &hashes[..num_blocks]) {
        num_blocks = miss;
    }
    num_blocks
}

fn first_miss(pool: &BlockPool, windows: &SlidingWindows, hashes: &[BlockHash]) -> Option<usize> {
    for (&window, cache_group) in windows.iter().zip(0..) {
        for index in visible_blocks(window, hashes.len()) {
            let key = BlockKey {
                hash: hashes[index],
                cache_group,
            };
            if pool.get_cached_block(&key).is_none() {
                return Some(index);
            }
        }
    }
    None
}
