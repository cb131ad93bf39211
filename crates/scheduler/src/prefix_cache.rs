//! Automatic prefix caching: chained block hashes, and the longest hit over all cache groups.

use ops::{BLOCK_TOKENS, CacheGroups, State};

use crate::block_pool::{BlockHash, BlockKey, BlockPool};
use crate::block_table::{SlidingWindows, visible_blocks};
use crate::multimodal::{ImageSpan, overlapping};
use crate::recurrent_state::{get_cached_state, state_key};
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

/// The hash of a sequence's block at `index`, which must be full. It also covers the next
/// `num_lookahead_tokens`.
pub fn hash_block(
    parent: &BlockHash,
    tokens: &[u32],
    images: &[ImageSpan],
    index: usize,
    num_lookahead_tokens: usize,
) -> BlockHash {
    let positions = index * BLOCK_TOKENS..(index + 1) * BLOCK_TOKENS;
    let token_bytes: Vec<u8> = tokens[positions.start..positions.end + num_lookahead_tokens]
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

/// The blocks of an *entry*: one block of a cache group, or all those of a state checkpoint.
pub fn get_cached_entry(pool: &BlockPool, groups: &CacheGroups, key: &BlockKey) -> Option<State> {
    if key.is_state() {
        get_cached_state(pool, key.hash, groups.state_blocks)
    } else {
        pool.get_cached_block(key).map(|block| [block].into())
    }
}

/// The longest prefix of `hashes` for which every cache group has its visible blocks, and recurrent
/// layers have a state checkpoint.
pub fn find_longest_cache_hit(
    pool: &BlockPool,
    groups: &CacheGroups,
    hashes: &[BlockHash],
) -> CacheHit {
    let state_after = |hash: &BlockHash| get_cached_state(pool, *hash, groups.state_blocks);
    let HitLength {
        num_blocks,
        num_kv_blocks,
    } = longest_hit(groups, hashes, &mut |key| match key.is_state() {
        true => state_after(&key.hash).is_some(),
        false => pool.get_cached_block(key).is_some(),
    });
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
        state: hashes[..num_blocks].last().and_then(state_after),
    }
}

/// As in [`CacheHit`].
pub struct HitLength {
    pub num_blocks: usize,
    pub num_kv_blocks: usize,
}

/// How long a hit would be in a cache that has the entries for which `has_entry` holds.
pub fn longest_hit(
    groups: &CacheGroups,
    hashes: &[BlockHash],
    has_entry: &mut impl FnMut(&BlockKey) -> bool,
) -> HitLength {
    let num_kv_blocks = longest_kv_hit(&groups.windows, hashes, has_entry);
    let mut num_blocks = num_kv_blocks;
    while groups.state_blocks > 0 && num_blocks > 0 {
        let checkpoint = (1..=num_blocks)
            .rfind(|&len| has_entry(&state_key(hashes[len - 1], 0)))
            .unwrap_or(0);
        if checkpoint == num_blocks {
            break;
        }
        num_blocks = longest_kv_hit(&groups.windows, &hashes[..checkpoint], has_entry);
    }
    HitLength {
        num_blocks,
        num_kv_blocks,
    }
}

fn longest_kv_hit(
    windows: &SlidingWindows,
    hashes: &[BlockHash],
    has_entry: &mut impl FnMut(&BlockKey) -> bool,
) -> usize {
    let mut num_blocks = hashes.len();
    // A shorter prefix moves the sliding windows back, so all groups are checked again.
    while let Some((miss, _)) =
        visible_keys(windows, &hashes[..num_blocks]).find(|(_, key)| !has_entry(key))
    {
        num_blocks = miss;
    }
    num_blocks
}

/// The index and key of each block that the token after a prefix attends to.
pub fn visible_keys(
    windows: &SlidingWindows,
    hashes: &[BlockHash],
) -> impl Iterator<Item = (usize, BlockKey)> {
    windows
        .iter()
        .zip(0..)
        .flat_map(move |(&window, cache_group)| {
            visible_blocks(window, hashes.len()).map(move |index| {
                let hash = hashes[index];
                (index, BlockKey { hash, cache_group })
            })
        })
}
