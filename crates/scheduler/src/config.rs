//! The scheduler's limits.

use ops::{CacheGroups, RopeScaling};

pub struct SchedulerConfig {
    pub max_num_batched_tokens: usize,
    /// Counts running and preempted requests together.
    pub max_num_seqs: usize,
    /// At least `groups.blocks_for(length, max_num_batched_tokens)` for the longest request.
    pub num_blocks: usize,
    pub groups: CacheGroups,
    pub enable_prefix_caching: bool,
    /// Whether cached blocks are also saved to disk, and restored from it.
    pub has_disk_cache: bool,
    /// Whether blocks also hold a draft head's keys and values. Those of a position depend on the
    /// next token, so a block's hash then covers the token after it.
    pub has_draft_head: bool,
    /// For an encoder, whose attention is bidirectional. It turns chunked prefill off, so each
    /// prompt must fit `max_num_batched_tokens`.
    pub is_bidirectional: bool,
    /// A sequence is recomputed when its length changes the RoPE frequencies.
    pub rope_rule: RopeScaling,
    /// Whether prompts may have images.
    pub is_multimodal: bool,
    pub uses_mrope: bool,
}
