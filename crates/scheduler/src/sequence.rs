//! A started request: its tokens, how many are computed, and the blocks that hold them.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, PENDING, Slice};

use crate::block_pool::{BlockHash, BlockPool};
use crate::block_table::{SequenceBlocks, SlidingWindows};
use crate::config::SchedulerConfig;
use crate::disk_tier::DiskLookup;
use crate::hooks::SchedulerHooks;
use crate::multimodal::{ImageSpan, overlapping};
use crate::prefix_cache::{CacheHit, find_longest_cache_hit, hash_block, root_hash};
use crate::recurrent_state::RecurrentState;
use crate::request::ActiveAdapter;
use crate::waiting_queue::{GroupId, StartedRequest};

/// Blocks between the regular state checkpoints of a long sequence.
const CHECKPOINT_INTERVAL: usize = 64;

pub struct Sequence {
    pub group: GroupId,
    pub priority: i64,
    pub uses_structured_output: bool,
    pub cache_salt: Arc<str>,
    pub images: Arc<[ImageSpan]>,
    adapter: Option<ActiveAdapter>,
    second_text: Option<usize>,

    /// The known tokens: the prompt, and then the output.
    pub tokens: Vec<u32>,
    num_prompt_tokens: usize,
    num_computed_tokens: usize,
    /// Those computed before the step that is being scheduled. State checkpoints up to there are in
    /// the prefix cache.
    num_settled_tokens: usize,
    /// Prompt tokens that the prefix cache had at the first admission.
    pub num_cached_tokens: Option<usize>,
    /// Those of them that came from disk.
    pub num_restored_tokens: usize,
    /// The first position whose logits are still needed. A prefix cache hit must not pass it.
    logits_start: usize,
    rope_length: usize,

    blocks: SequenceBlocks,
    block_hashes: Vec<BlockHash>,
    /// How many tokens after a block its hash covers.
    num_lookahead_tokens: usize,
    recurrent_state: RecurrentState,
    /// The length, in blocks, of the prefix that it shares with earlier requests.
    num_shared_blocks: usize,
    /// Set from the time that it would fit until it is admitted.
    pub disk_lookup: Option<DiskLookup>,
}

impl Sequence {
    /// Also gives the request's payload back.
    pub fn new<T>(started: StartedRequest<T>, config: &SchedulerConfig) -> (Self, T) {
        let StartedRequest {
            request,
            group,
            priority,
        } = started;
        let num_prompt_tokens = request.prompt.len();
        let sequence = Self {
            group,
            priority,
            uses_structured_output: request.uses_structured_output,
            cache_salt: request.cache_salt,
            images: request.images,
            adapter: request.adapter,
            second_text: request.second_text,
            tokens: request.prompt,
            num_prompt_tokens,
            num_computed_tokens: 0,
            num_settled_tokens: 0,
            num_cached_tokens: None,
            num_restored_tokens: 0,
            logits_start: request.logits_start,
            rope_length: config
                .rope_rule
                .rope_length(num_prompt_tokens, num_prompt_tokens),
            blocks: SequenceBlocks::new(config.groups.windows.len()),
            block_hashes: Vec::new(),
            num_lookahead_tokens: usize::from(config.has_draft_head),
            recurrent_state: RecurrentState::new(config.groups.state_blocks),
            num_shared_blocks: 0,
            disk_lookup: None,
        };
        (sequence, request.payload)
    }

    pub fn num_uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    /// Whether only its last token is left to compute, and that token's logits are needed.
    pub fn is_decoding(&self) -> bool {
        self.num_uncomputed_tokens() == 1 && self.logits_start == self.num_computed_tokens
    }

    pub fn logits_start(&self) -> usize {
        self.logits_start
    }

    /// Whether so many more tokens would change its RoPE frequencies.
    pub fn would_change_rope(&self, num_tokens: usize, config: &SchedulerConfig) -> bool {
        self.rope_length_at(self.tokens.len() + num_tokens, config) != self.rope_length
    }

    fn rope_length_at(&self, len: usize, config: &SchedulerConfig) -> usize {
        config.rope_rule.rope_length(self.num_prompt_tokens, len)
    }

    /// How many of the next `num_tokens` come before an image that is not ready.
    pub fn num_ready_tokens(&self, num_tokens: usize, hooks: &mut impl SchedulerHooks) -> usize {
        let start = self.num_computed_tokens;
        // Asking about the very next token, even with no budget, keeps its image from eviction.
        let end = start + num_tokens.max(1);
        for image in overlapping(&self.images, start..end) {
            if !hooks.is_image_ready(image, &self.cache_salt) {
                return image.positions.start.saturating_sub(start);
            }
        }
        num_tokens
    }

    /// Whether waiting for `other` will give a longer prefix cache hit: they share a prefix up to
    /// an image or a state checkpoint that `other` has yet to compute.
    pub fn will_hit_prefix_of(&self, other: &Self) -> bool {
        if self.cache_salt != other.cache_salt || self.adapter != other.adapter {
            return false;
        }
        let shares_prefix =
            |len: usize| len <= self.logits_start && self.tokens[..len] == other.tokens[..len];
        let next_shared_image_end = std::iter::zip(self.images.iter(), other.images.iter())
            .take_while(|(a, b)| a.mm_hash == b.mm_hash && a.positions == b.positions)
            .map(|(image, _)| image.positions.end)
            .find(|&end| end > other.num_computed_tokens);
        if next_shared_image_end.is_some_and(shares_prefix) {
            return true;
        }
        other.recurrent_state.has_recurrent_layers()
            && other
                .prompt_checkpoints()
                .map(|num_blocks| num_blocks * BLOCK_TOKENS)
                .into_iter()
                .any(|len| len > other.num_settled_tokens && shares_prefix(len))
    }

    /// Where other requests are likely to branch off, in blocks: at the end of its prompt, and
    /// where it branched off itself.
    fn prompt_checkpoints(&self) -> [usize; 2] {
        let num_prompt_blocks = (self.num_prompt_tokens - 1) / BLOCK_TOKENS;
        [num_prompt_blocks, self.num_shared_blocks]
    }

    /// Has its slice of this step save a state at each checkpoint that it passes.
    pub fn add_state_checkpoints(&mut self, pool: &mut BlockPool, slice: &mut Slice) {
        let first = slice.start / BLOCK_TOKENS + 1;
        let last = (self.num_computed_tokens / BLOCK_TOKENS).min(self.block_hashes.len());
        for num_blocks in first..=last {
            if self.prompt_checkpoints().contains(&num_blocks)
                || num_blocks.is_multiple_of(CHECKPOINT_INTERVAL)
            {
                let num_tokens = num_blocks * BLOCK_TOKENS - slice.start;
                let hash = self.block_hashes[num_blocks - 1];
                self.recurrent_state
                    .add_checkpoint(pool, &mut slice.states, num_tokens, hash);
            }
        }
    }

    pub fn find_cache_hit(&mut self, pool: &BlockPool, config: &SchedulerConfig) -> CacheHit {
        find_longest_cache_hit(pool, &config.groups, self.reusable_hashes(config))
    }

    /// The hashes of the blocks that a hit may cover.
    pub fn reusable_hashes(&mut self, config: &SchedulerConfig) -> &[BlockHash] {
        let max_blocks = if config.enable_prefix_caching {
            self.logits_start / BLOCK_TOKENS
        } else {
            0
        };
        self.hash_blocks(max_blocks);
        &self.block_hashes[..max_blocks]
    }

    pub fn into_block_hashes(self) -> Vec<BlockHash> {
        self.block_hashes
    }

    /// Counts the hit's tokens as computed. The sequence must hold no blocks.
    pub fn apply_cache_hit(&mut self, pool: &mut BlockPool, hit: CacheHit) {
        self.num_computed_tokens = hit.num_blocks * BLOCK_TOKENS;
        self.num_settled_tokens = self.num_computed_tokens;
        let lookup = self.disk_lookup.take();
        if self.num_cached_tokens.is_none() {
            self.num_cached_tokens = Some(self.num_computed_tokens);
            if let Some(lookup) = &lookup {
                self.num_restored_tokens =
                    lookup.num_restored_blocks(hit.num_blocks) * BLOCK_TOKENS;
            }
        }
        let num_disk_blocks = lookup.map(|lookup| lookup.num_kv_blocks);
        self.num_shared_blocks = hit.num_kv_blocks.max(num_disk_blocks.unwrap_or(0));
        if let Some(state) = hit.state {
            self.recurrent_state.share_cached(pool, state);
        }
        self.blocks.share_cached(pool, hit.num_blocks, &hit.blocks);
    }

    fn hash_blocks(&mut self, num_blocks: usize) {
        for index in self.block_hashes.len()..num_blocks {
            let parent = match self.block_hashes.last() {
                Some(hash) => *hash,
                None => root_hash(self.rope_length, self.adapter, &self.cache_salt),
            };
            let hash = hash_block(
                &parent,
                &self.tokens,
                &self.images,
                index,
                self.num_lookahead_tokens,
            );
            self.block_hashes.push(hash);
        }
    }

    /// Frees what only the last step needed.
    pub fn begin_step(&mut self, pool: &mut BlockPool, windows: &SlidingWindows) {
        self.recurrent_state.free_retired(pool);
        self.num_settled_tokens = self.num_computed_tokens;
        self.blocks
            .free_skipped(pool, windows, self.num_computed_tokens);
    }

    /// How many more blocks its next `num_tokens` need, followed by draft tokens.
    pub fn num_blocks_to_allocate(&self, num_tokens: usize, num_draft_tokens: usize) -> usize {
        let end = self.num_computed_tokens + num_tokens + num_draft_tokens;
        let kv_blocks = self.blocks.num_blocks_to_allocate(end);
        if num_tokens == 0 {
            return kv_blocks;
        }
        kv_blocks
            + self
                .recurrent_state
                .num_blocks_to_allocate(num_draft_tokens)
    }

    /// Allocates for its next `num_tokens`, followed by draft tokens, and counts the former as
    /// computed.
    pub fn next_slice(
        &mut self,
        pool: &mut BlockPool,
        num_tokens: usize,
        num_draft_tokens: usize,
        config: &SchedulerConfig,
    ) -> Slice {
        let start = self.num_computed_tokens;
        let len = num_tokens + num_draft_tokens;
        self.blocks.allocate_slots(pool, start + len);
        self.mark_computed(pool, num_tokens, config);
        Slice {
            start,
            len,
            rope_length: self.rope_length,
            block_tables: self.blocks.tables(),
            bidirectional_len: config.is_bidirectional.then_some(len),
            adapter: self.adapter.map(|adapter| adapter.index),
            second_text: self.second_text,
            states: self
                .recurrent_state
                .allocate_for_step(pool, num_tokens, num_draft_tokens),
        }
    }

    /// See [`crate::Scheduler::allocate_lookahead`]. It takes at most `max_blocks`.
    pub fn allocate_lookahead(
        &mut self,
        pool: &mut BlockPool,
        len: usize,
        max_blocks: usize,
    ) -> Option<Slice> {
        let start = self
            .num_computed_tokens
            .checked_sub(1)
            .filter(|_| self.is_decoding())?;
        let len =
            (1..=len).rfind(|len| self.blocks.num_blocks_to_allocate(start + len) <= max_blocks)?;
        self.blocks.allocate_slots(pool, start + len);
        Some(Slice {
            rope_length: self.rope_length,
            ..Slice::causal(start, len, self.blocks.tables())
        })
    }

    /// Blocks that this fills are cached at once. A step writes a layer's keys and values before it
    /// reads any, so even a request in the same step can share them.
    fn mark_computed(&mut self, pool: &mut BlockPool, num_tokens: usize, config: &SchedulerConfig) {
        let start = self.num_computed_tokens;
        self.num_computed_tokens += num_tokens;
        self.logits_start = self.logits_start.max(self.num_computed_tokens);
        if config.enable_prefix_caching {
            self.cache_full_blocks(pool, start..self.num_computed_tokens);
        }
    }

    /// Caches the blocks that end within `positions`. One has no hash yet if it ends in a
    /// placeholder, or its lookahead token is unknown.
    fn cache_full_blocks(&mut self, pool: &mut BlockPool, positions: Range<usize>) {
        let num_hashable = self.num_sampled_tokens() - self.num_lookahead_tokens;
        let end_block = positions.end.min(num_hashable) / BLOCK_TOKENS;
        self.hash_blocks(end_block);
        for index in positions.start / BLOCK_TOKENS..end_block {
            self.blocks
                .cache_full_block(pool, index, self.block_hashes[index]);
        }
    }

    /// Its length without a trailing placeholder.
    fn num_sampled_tokens(&self) -> usize {
        match self.tokens.last() {
            Some(&token) if token >= PENDING => self.tokens.len() - 1,
            _ => self.tokens.len(),
        }
    }

    pub fn append_token(&mut self, pool: &mut BlockPool, token: u32, config: &SchedulerConfig) {
        self.tokens.truncate(self.num_sampled_tokens());
        self.tokens.push(token);
        let len = self.tokens.len();
        // The token replaced a placeholder that is already computed, or is a block's lookahead.
        let end = len - self.num_lookahead_tokens;
        if config.enable_prefix_caching && self.num_computed_tokens == end {
            self.cache_full_blocks(pool, end - 1..end);
        }
        let rope_length = self.rope_length_at(len, config);
        if rope_length != self.rope_length {
            self.free_blocks(pool);
            self.rope_length = rope_length;
            self.block_hashes.clear();
        }
    }

    pub fn accept_draft_token(&mut self, pool: &mut BlockPool, config: &SchedulerConfig) {
        self.mark_computed(pool, 1, config);
        self.recurrent_state.accept_draft_token();
    }

    /// Afterwards none of its tokens is computed.
    pub fn free_blocks(&mut self, pool: &mut BlockPool) {
        self.blocks.free_all(pool);
        self.recurrent_state.free_all(pool);
        self.num_computed_tokens = 0;
    }
}
