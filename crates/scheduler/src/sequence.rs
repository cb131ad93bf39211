//! One request's tokens and blocks.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, BlockTables, CacheGroups, PENDING, Slice, State};

use crate::pool::{Pool, PrefixHash};
use crate::recurrence::Recurrence;
use crate::{ImageSpan, Request};

/// Blocks between the regular landmarks of a long sequence.
const LANDMARK_BLOCKS: usize = 64;

pub type Windows = [Option<usize>];

pub struct Sequence {
    /// The known tokens.
    pub tokens: Vec<u32>,
    /// How many of them are in the cache.
    pub computed: usize,
    /// How many were computed before the step that is being scheduled. States up to there have been
    /// published.
    settled: usize,
    /// The first position whose logits are still wanted. A prefix hit may not pass it.
    pub wanted_from: usize,
    pub rope_length: usize,
    pub salt: Vec<u8>,
    pub priority: i64,
    pub images: Vec<ImageSpan>,
    /// Prompt tokens that the prefix cache had at the first admission.
    pub cached: Option<usize>,
    pub tables: BlockTables,
    /// In each group, the first block that is still held.
    first_held: Vec<usize>,
    hashes: Vec<PrefixHash>,
    pub recurrence: Recurrence,
    /// In blocks: its prompt's last whole one, and where its prompt parts from those that came
    /// before.
    landmarks: [usize; 2],
}

/// The first block that the token at `position` can see.
fn first_visible(window: Option<usize>, position: usize) -> usize {
    window.map_or(0, |window| {
        (position + 1).saturating_sub(window) / BLOCK_TOKENS
    })
}

impl Sequence {
    pub fn new(
        Request {
            prompt: tokens,
            logits_start: wanted_from,
            rope_length,
            cache_salt: salt,
            priority,
            images,
        }: Request,
        CacheGroups {
            windows,
            state_blocks,
        }: &CacheGroups,
    ) -> Self {
        let tables = Arc::new(vec![Vec::new(); windows.len()]);
        let first_held = vec![0; windows.len()];
        Self {
            landmarks: [(tokens.len() - 1) / BLOCK_TOKENS, 0],
            recurrence: Recurrence::new(*state_blocks),
            tokens,
            computed: 0,
            settled: 0,
            wanted_from,
            rope_length,
            salt,
            priority,
            images,
            cached: None,
            tables,
            first_held,
            hashes: Vec::new(),
        }
    }

    pub fn gap(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The images that have tokens among `positions`, with their indices.
    fn images_in(&self, positions: Range<usize>) -> impl Iterator<Item = (usize, &ImageSpan)> {
        let first = self
            .images
            .partition_point(|image| image.tokens.end <= positions.start);
        (first..)
            .zip(&self.images[first..])
            .take_while(move |(_, image)| image.tokens.start < positions.end)
    }

    /// How many of the next `count` tokens come before an image that is not ready.
    ///
    /// The image at its very next token is asked about even with no room, so that it is not thrown
    /// away.
    pub fn ready(&self, count: usize, mut is_ready: impl FnMut(usize) -> bool) -> usize {
        let blocking = self
            .images_in(self.computed..self.computed + count.max(1))
            .find(|&(index, _)| !is_ready(index));
        blocking.map_or(count, |(_, image)| {
            image.tokens.start.saturating_sub(self.computed)
        })
    }

    /// Whether `other` has yet to finish an image or a state that both begin alike up to, so that
    /// waiting will give a prefix hit.
    pub fn could_follow(&self, other: &Self) -> bool {
        let alike = self
            .images
            .iter()
            .zip(&other.images)
            .take_while(|(a, b)| a.mm_hash == b.mm_hash && a.tokens == b.tokens);
        let images = alike
            .map(|(image, _)| image.tokens.end)
            .filter(|&end| other.computed < end);
        let states = other
            .landmarks
            .iter()
            .map(|blocks| blocks * BLOCK_TOKENS)
            .filter(|&end| other.recurrence.blocks > 0 && end > 0 && other.settled < end);
        let mut open = images
            .take(1)
            .chain(states)
            .filter(|&end| end <= self.wanted_from);
        self.salt == other.salt && open.any(|end| self.tokens[..end] == other.tokens[..end])
    }

    pub fn change_rope(&mut self, rope_length: usize) {
        self.rope_length = rope_length;
        self.hashes.clear();
    }

    fn hash_up_to(&mut self, blocks: usize) {
        for block in self.hashes.len()..blocks {
            let mut hasher = blake3::Hasher::new();
            match self.hashes.last() {
                Some(parent) => hasher.update(&[1]).update(parent),
                None => hasher
                    .update(&[0])
                    .update(&(self.rope_length as u64).to_le_bytes())
                    .update(&self.salt),
            };
            let tokens = &self.tokens[block * BLOCK_TOKENS..][..BLOCK_TOKENS];
            hasher.update(
                &tokens
                    .iter()
                    .flat_map(|token| token.to_le_bytes())
                    .collect::<Vec<_>>(),
            );
            for (_, image) in self.images_in(block * BLOCK_TOKENS..(block + 1) * BLOCK_TOKENS) {
                hasher
                    .update(&image.mm_hash)
                    .update(&(image.tokens.start as u64).to_le_bytes());
            }
            self.hashes.push(hasher.finalize().into());
        }
    }

    /// The longest run of blocks that need not be computed: each group has those that the token
    /// after it can see.
    pub fn longest_hit(&mut self, pool: &Pool, windows: &Windows) -> usize {
        let mut hit = self.wanted_from / BLOCK_TOKENS;
        self.hash_up_to(hit);
        let first_miss = |hit: usize| {
            windows.iter().zip(0..).find_map(|(&window, group)| {
                (first_visible(window, hit * BLOCK_TOKENS)..hit)
                    .find(|&block| pool.find(&(self.hashes[block], group)).is_none())
            })
        };
        let with_pages = |mut hit: usize| {
            while let Some(miss) = first_miss(hit) {
                hit = miss;
            }
            hit
        };
        hit = with_pages(hit);
        self.landmarks[1] = hit;
        while hit > 0 && self.hit_state(pool, hit).is_none() {
            hit = with_pages(
                (1..hit)
                    .rfind(|&hit| self.hit_state(pool, hit).is_some())
                    .unwrap_or(0),
            );
        }
        hit
    }

    pub fn hit_state(&self, pool: &Pool, hit: usize) -> Option<State> {
        self.recurrence.find(pool, self.hashes[hit.checked_sub(1)?])
    }

    /// Has a slice that it has just advanced over leave its states at the landmarks that it passes.
    pub fn keep_landmarks(&mut self, pool: &mut Pool, slice: &mut Slice) {
        for blocks in
            slice.start / BLOCK_TOKENS + 1..=self.hashes.len().min(self.computed / BLOCK_TOKENS)
        {
            if self.landmarks.contains(&blocks) || blocks.is_multiple_of(LANDMARK_BLOCKS) {
                self.recurrence.keep(
                    pool,
                    &mut slice.states,
                    blocks * BLOCK_TOKENS - slice.start,
                    self.hashes[blocks - 1],
                );
            }
        }
    }

    /// The cached blocks that a hit of `hit` blocks uses, with their groups.
    pub fn hit_blocks(&self, pool: &Pool, windows: &Windows, hit: usize) -> Vec<(usize, u32)> {
        let of_group = |(group, &window): (usize, &Option<usize>)| {
            let blocks = first_visible(window, hit * BLOCK_TOKENS)..hit;
            blocks.filter_map(move |block| {
                Some((group, pool.find(&(self.hashes[block], group as u32))?))
            })
        };
        windows.iter().enumerate().flat_map(of_group).collect()
    }

    pub fn adopt(
        &mut self,
        pool: &mut Pool,
        windows: &Windows,
        hit: usize,
        blocks: &[(usize, u32)],
    ) {
        self.computed = hit * BLOCK_TOKENS;
        self.settled = self.computed;
        self.cached.get_or_insert(self.computed);
        if let Some(state) = self.hit_state(pool, hit) {
            self.recurrence.borrow(pool, state);
        }
        let tables = Arc::make_mut(&mut self.tables);
        for (group, &window) in windows.iter().enumerate() {
            self.first_held[group] = first_visible(window, self.computed);
            tables[group].resize(self.first_held[group], u32::MAX);
        }
        for &(group, block) in blocks {
            pool.share(block);
            tables[group].push(block);
        }
    }

    pub fn release_unseen(&mut self, pool: &mut Pool, windows: &Windows) {
        self.recurrence.settle(pool);
        self.settled = self.computed;
        for ((first, table), &window) in self
            .first_held
            .iter_mut()
            .zip(self.tables.iter())
            .zip(windows)
        {
            let visible = first_visible(window, self.computed).min(table.len());
            table[*first..visible]
                .iter()
                .for_each(|&block| pool.release(block));
            *first = visible;
        }
    }

    /// How many more blocks the next `count` tokens need, with so many guesses after them.
    pub fn blocks_wanted(&self, count: usize, guesses: usize) -> usize {
        let pages = (self.computed + count + guesses)
            .div_ceil(BLOCK_TOKENS)
            .saturating_sub(self.tables[0].len());
        pages * self.tables.len()
            + if count > 0 {
                self.recurrence.blocks_wanted(guesses)
            } else {
                0
            }
    }

    /// Takes blocks for the keys and values of the next `count` tokens.
    pub fn reserve(&mut self, pool: &mut Pool, count: usize) {
        if self.computed + count > self.tables[0].len() * BLOCK_TOKENS {
            for table in Arc::make_mut(&mut self.tables) {
                table.resize_with((self.computed + count).div_ceil(BLOCK_TOKENS), || {
                    pool.allocate()
                });
            }
        }
    }

    /// Counts the next `count` tokens as computed, and returns their positions.
    ///
    /// Blocks that this fills are published at once. A step writes a layer's keys and values before
    /// it reads any, so even a request in the same step can share them.
    pub fn advance(&mut self, pool: &mut Pool, count: usize, publish: bool) -> Range<usize> {
        let positions = self.computed..self.computed + count;
        self.computed = positions.end;
        self.wanted_from = self.wanted_from.max(positions.end);
        if publish {
            self.publish(pool, positions.clone());
        }
        positions
    }

    /// Publishes the blocks that end within `positions`, but not yet one that ends in a pending
    /// token.
    fn publish(&mut self, pool: &mut Pool, positions: Range<usize>) {
        let end = positions
            .end
            .min(self.tokens.len() - usize::from(self.is_pending()))
            / BLOCK_TOKENS;
        self.hash_up_to(end);
        for block in positions.start / BLOCK_TOKENS..end {
            for (table, group) in self.tables.iter().zip(0..) {
                pool.publish(table[block], (self.hashes[block], group));
            }
        }
    }

    fn is_pending(&self) -> bool {
        self.tokens.last().is_some_and(|&token| token >= PENDING)
    }

    pub fn append(&mut self, pool: &mut Pool, token: u32, publish: bool) {
        self.tokens
            .truncate(self.tokens.len() - usize::from(self.is_pending()));
        self.tokens.push(token);
        if publish && self.gap() == 0 {
            self.publish(pool, self.computed - 1..self.computed);
        }
    }

    /// Later blocks go first, so that they are evicted before the prefixes that lead to them.
    pub fn release_all(&mut self, pool: &mut Pool) {
        for block in (0..self.tables[0].len()).rev() {
            let held = self
                .tables
                .iter()
                .zip(&self.first_held)
                .filter(|&(_, &first)| block >= first);
            held.for_each(|(table, _)| pool.release(table[block]));
        }
        Arc::make_mut(&mut self.tables)
            .iter_mut()
            .for_each(Vec::clear);
        self.recurrence.release_all(pool);
        self.first_held.fill(0);
        self.computed = 0;
    }
}
