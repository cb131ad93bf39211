//! The scheduling policy: running requests first, preemption when blocks run out, then admission.

use std::collections::HashMap;
use std::ops::Range;

use ops::{Batch, Slice};

use crate::block_pool::{BlockKey, BlockPool};
use crate::config::SchedulerConfig;
use crate::disk_tier::{DiskTier, DiskWrite};
use crate::hooks::SchedulerHooks;
use crate::multimodal::{mrope_position, overlapping};
use crate::output::{NewRequest, ScheduledRequest, SchedulerOutput, Stats};
use crate::request::{RequestId, SchedulerRequest};
use crate::sequence::Sequence;
use crate::waiting_queue::{RequestGroup, Waiter, WaitingQueue};

/// A request *starts* when its turn first comes, and is *admitted* once its blocks fit. Methods
/// that take an id need a request that has started and has not been removed.
///
/// `T` is the payload that each request carries for the caller.
pub struct Scheduler<T> {
    config: SchedulerConfig,
    pool: BlockPool,
    disk: Option<DiskTier>,
    /// All started requests.
    sequences: HashMap<RequestId, Sequence>,
    /// By priority, and then in order of admission.
    running: Vec<RequestId>,
    waiting: WaitingQueue<T>,
    num_preemptions: u64,
    num_accepted_tokens: u64,
}

/// A step that is being scheduled.
struct StepBuilder<T> {
    output: SchedulerOutput<T>,
    /// The tokens that it still has room for.
    token_budget: usize,
    /// The blocks that are kept free for requests whose prefixes are being restored.
    num_restoring_blocks: usize,
}

enum Admission {
    Admitted,
    /// It waits for the disk, and lets others pass.
    Restoring,
    NoRoom,
}

impl<T> Scheduler<T> {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            pool: BlockPool::new(config.num_blocks, config.has_disk_cache),
            disk: config.has_disk_cache.then(|| DiskTier::new(&config)),
            config,
            sequences: HashMap::new(),
            running: Vec::new(),
            waiting: WaitingQueue::new(),
            num_preemptions: 0,
            num_accepted_tokens: 0,
        }
    }

    /// Queues the requests of one call. The lowest priority goes first, and calls of equal priority
    /// take turns.
    pub fn add_requests(&mut self, requests: Vec<SchedulerRequest<T>>, priority: i64) {
        if let Some(first) = requests.first() {
            self.waiting.push_group(RequestGroup {
                id: first.id,
                priority,
                requests: requests.into(),
            });
        }
    }

    /// Drops the requests that have not started, of each call whose first id is among `ids`.
    pub fn remove_unstarted(&mut self, ids: &Range<RequestId>) {
        self.waiting.remove_groups(ids);
    }

    /// Removes a started request and frees its blocks. Any other id is ignored.
    pub fn remove(&mut self, id: RequestId) {
        let Some(mut sequence) = self.sequences.remove(&id) else {
            return;
        };
        sequence.free_blocks(&mut self.pool);
        if let Some(disk) = &mut self.disk {
            disk.queue_touch(&mut self.pool, sequence.into_block_hashes());
        }
        match self.running.iter().position(|&other| other == id) {
            Some(index) => _ = self.running.remove(index),
            None => self.waiting.remove_started(id),
        }
    }

    /// Adds a sampled token, or a placeholder ([`ops::PENDING`]) that the next call replaces.
    pub fn append_token(&mut self, id: RequestId, token: u32) {
        started(&mut self.sequences, id).append_token(&mut self.pool, token, &self.config);
    }

    /// Says that the token just appended equals the next draft token, and so is already computed.
    pub fn accept_draft_token(&mut self, id: RequestId) {
        self.num_accepted_tokens += 1;
        started(&mut self.sequences, id).accept_draft_token(&mut self.pool, &self.config);
    }

    /// For a draft head, which writes keys and values before its tokens are scheduled: up to `len`
    /// positions of a decoding request, from its last computed one on.
    pub fn allocate_lookahead(&mut self, id: RequestId, len: usize) -> Option<Slice> {
        let num_reserved = self.running.len() * self.config.groups.windows.len();
        let max_blocks = self.pool.num_free_blocks().saturating_sub(num_reserved);
        started(&mut self.sequences, id).allocate_lookahead(&mut self.pool, len, max_blocks)
    }

    pub fn tokens(&self, id: RequestId) -> &[u32] {
        &self.sequences[&id].tokens
    }

    /// Prompt tokens that came from the prefix cache.
    pub fn num_cached_tokens(&self, id: RequestId) -> usize {
        self.sequences[&id].num_cached_tokens.unwrap_or(0)
    }

    /// Those of them that were restored from disk.
    pub fn num_restored_tokens(&self, id: RequestId) -> usize {
        self.sequences[&id].num_restored_tokens
    }

    pub fn has_unfinished_requests(&self) -> bool {
        !self.running.is_empty() || self.waiting.num_requests() > 0
    }

    /// Whether a running request has more than its last token to compute.
    pub fn has_running_prefill(&self) -> bool {
        self.running_sequences()
            .any(|sequence| sequence.num_uncomputed_tokens() > 1)
    }

    /// Whether a new request may start as soon as a step has room for it.
    pub fn has_startable_request(&self) -> bool {
        self.sequences.len() < self.config.max_num_seqs
            && self
                .waiting
                .iter()
                .any(|waiter| matches!(waiter, Waiter::Group(group) if self.may_start(group)))
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.num_requests(),
            used_blocks: self.config.num_blocks - self.pool.num_free_blocks(),
            preemptions: self.num_preemptions,
            num_accepted_tokens: self.num_accepted_tokens,
        }
    }

    /// Preempts all running requests.
    pub fn preempt_all(&mut self) {
        while !self.running.is_empty() {
            self.preempt_last();
        }
    }

    /// Empties the prefix cache in memory. No request may be running.
    pub fn reset_prefix_cache(&mut self) {
        self.pool.reset_prefix_cache();
        if let Some(disk) = &mut self.disk {
            disk.cancel_restores();
        }
    }

    /// The next step, whose tokens then count as computed. It has at most `token_budget` tokens,
    /// which must be at least 1.
    ///
    /// It is empty only if all known tokens are computed, or the first request waits for an image
    /// or for the disk.
    pub fn schedule(
        &mut self,
        token_budget: usize,
        hooks: &mut impl SchedulerHooks,
    ) -> SchedulerOutput<T> {
        let mut step = StepBuilder {
            output: SchedulerOutput {
                batch: Batch::default(),
                requests: Vec::new(),
                new_requests: Vec::new(),
                restores: Vec::new(),
            },
            token_budget: token_budget.min(self.config.max_num_batched_tokens),
            num_restoring_blocks: 0,
        };
        for &id in &self.running {
            started(&mut self.sequences, id)
                .begin_step(&mut self.pool, &self.config.groups.windows);
        }
        let preemptions_before = self.num_preemptions;
        self.schedule_running(&mut step, hooks);
        // Admitting just after a preemption would only preempt again.
        if self.num_preemptions == preemptions_before {
            self.schedule_waiting(&mut step, hooks);
        }
        let mut output = step.output;
        // Checkpoints come last, so that they take no block that a request needs.
        self.add_state_checkpoints(&mut output);
        self.attach_mm_embeddings(&mut output, hooks);
        output
    }

    fn schedule_running(&mut self, step: &mut StepBuilder<T>, hooks: &mut impl SchedulerHooks) {
        let mut index = 0;
        while let Some(&id) = self.running.get(index) {
            let sequence = &self.sequences[&id];
            // Chunked prefill leaves a token for each later request, so that their decodes go on.
            let num_later = self.running.len() - index - 1;
            let max_chunk = step.token_budget.saturating_sub(num_later).max(1);
            let num_tokens = sequence
                .num_uncomputed_tokens()
                .min(max_chunk)
                .min(step.token_budget);
            let num_tokens = sequence.num_ready_tokens(num_tokens, hooks);
            if sequence.num_blocks_to_allocate(num_tokens, 0) > self.pool.num_free_blocks() {
                self.preempt_last();
                continue;
            }
            let mut draft_tokens = Vec::new();
            if num_tokens == 1 && sequence.is_decoding() {
                // Draft tokens must not take the tokens or blocks that later requests need.
                draft_tokens = hooks.draft_tokens(id);
                draft_tokens.truncate(max_chunk - 1);
                let num_blocks = sequence.num_blocks_to_allocate(1, draft_tokens.len())
                    + num_later * self.config.groups.windows.len();
                if num_blocks > self.pool.num_free_blocks()
                    || sequence.would_change_rope(draft_tokens.len(), &self.config)
                {
                    draft_tokens.clear();
                }
            }
            self.add_to_step(id, num_tokens, draft_tokens, step);
            index += 1;
        }
    }

    /// Preemption by recomputation: the last running request frees its blocks and waits again.
    fn preempt_last(&mut self) {
        if let Some(id) = self.running.pop() {
            let sequence = started(&mut self.sequences, id);
            sequence.free_blocks(&mut self.pool);
            self.waiting.push_preempted(id, sequence.priority);
            self.num_preemptions += 1;
        }
    }

    /// Admits requests in the queue's order, up to the first that does not fit.
    fn schedule_waiting(&mut self, step: &mut StepBuilder<T>, hooks: &mut impl SchedulerHooks) {
        let mut index = 0;
        while step.token_budget > 0 && self.running.len() < self.config.max_num_seqs {
            match self.waiting.get(index) {
                None => break,
                Some(Waiter::Group(group)) if self.may_start(group) => self.start(index, step),
                Some(Waiter::Group(_)) => index += 1,
                Some(&Waiter::Started(id)) if self.waits_for_prefix(id) => index += 1,
                Some(&Waiter::Started(id)) => match self.try_admit(id, step, hooks) {
                    Admission::Admitted => self.waiting.remove(index),
                    Admission::Restoring => {
                        step.num_restoring_blocks += self.peak_blocks(&self.sequences[&id]);
                        index += 1;
                    }
                    Admission::NoRoom => break,
                },
            }
        }
    }

    fn may_start(&self, group: &RequestGroup<T>) -> bool {
        if self.sequences.len() >= self.config.max_num_seqs {
            return false;
        }
        if !group.requests[0].uses_structured_output {
            return true;
        }
        // A request keeps its slot while it waits for a grammar's mask, so one call with a slow
        // grammar could hold them all. Past half of the slots, a call gets only one.
        let num_structured = self
            .sequences
            .values()
            .filter(|sequence| sequence.uses_structured_output)
            .count();
        num_structured < self.config.max_num_seqs.div_ceil(2)
            || self
                .sequences
                .values()
                .all(|sequence| sequence.group != group.id)
    }

    /// Starts the next request of the group at `index` in the queue.
    fn start(&mut self, index: usize, step: &mut StepBuilder<T>) {
        if let Some(started) = self.waiting.start_next(index) {
            let id = started.request.id;
            let (sequence, payload) = Sequence::new(started, &self.config);
            self.sequences.insert(id, sequence);
            step.output.new_requests.push(NewRequest { id, payload });
        }
    }

    /// Whether a running request is about to cache an image or a state checkpoint that this one can
    /// use. It then waits, and lets others pass.
    fn waits_for_prefix(&self, id: RequestId) -> bool {
        let sequence = &self.sequences[&id];
        self.config.enable_prefix_caching
            && (!sequence.images.is_empty() || self.config.groups.state_blocks > 0)
            && self
                .running_sequences()
                .any(|other| sequence.will_hit_prefix_of(other))
    }

    /// Admits a request only if all its known tokens would fit, so that a long prefill does not
    /// begin just to be preempted.
    fn try_admit(
        &mut self,
        id: RequestId,
        step: &mut StepBuilder<T>,
        hooks: &mut impl SchedulerHooks,
    ) -> Admission {
        let num_blocks = self.peak_blocks(&self.sequences[&id])
            + self.num_reserved_blocks()
            + step.num_restoring_blocks;
        let sequence = started(&mut self.sequences, id);
        if let (Some(disk), Some(lookup)) = (&self.disk, &sequence.disk_lookup)
            && disk.is_restoring(lookup)
        {
            return Admission::Restoring;
        }
        let hit = sequence.find_cache_hit(&self.pool, &self.config);
        if num_blocks > self.pool.num_free_blocks() + hit.num_blocks_in_use(&self.pool) {
            return Admission::NoRoom;
        }
        if self.config.is_bidirectional && sequence.num_uncomputed_tokens() > step.token_budget {
            return Admission::NoRoom;
        }
        if let Some(disk) = &mut self.disk {
            let lookup = sequence.disk_lookup.take().unwrap_or_else(|| {
                let hashes = sequence.reusable_hashes(&self.config);
                let restores = &mut step.output.restores;
                disk.look_up(&mut self.pool, hashes, hit.num_blocks, hooks, restores)
            });
            let lookup = sequence.disk_lookup.insert(lookup);
            if disk.is_restoring(lookup) {
                return Admission::Restoring;
            }
        }
        sequence.apply_cache_hit(&mut self.pool, hit);
        let num_tokens = sequence.num_uncomputed_tokens().min(step.token_budget);
        let num_tokens = sequence.num_ready_tokens(num_tokens, hooks);

        let priority = sequence.priority;
        let index = self
            .running
            .partition_point(|other| self.sequences[other].priority <= priority);
        self.running.insert(index, id);
        self.add_to_step(id, num_tokens, Vec::new(), step);
        Admission::Admitted
    }

    /// The most blocks that a sequence holds at once while its known tokens are computed.
    fn peak_blocks(&self, sequence: &Sequence) -> usize {
        self.config
            .groups
            .blocks_for(sequence.tokens.len(), self.config.max_num_batched_tokens)
    }

    /// Blocks that requests were admitted for, but have not taken because they stop at images.
    fn num_reserved_blocks(&self) -> usize {
        self.running_sequences()
            .filter(|sequence| !sequence.images.is_empty())
            .map(|sequence| {
                let remaining =
                    sequence.num_blocks_to_allocate(sequence.num_uncomputed_tokens(), 0);
                remaining.min(self.peak_blocks(sequence))
            })
            .sum()
    }

    fn add_to_step(
        &mut self,
        id: RequestId,
        num_tokens: usize,
        draft_tokens: Vec<u32>,
        step: &mut StepBuilder<T>,
    ) {
        if num_tokens == 0 {
            return;
        }
        let sequence = started(&mut self.sequences, id);
        let logits_start = sequence.logits_start();
        let slice =
            sequence.next_slice(&mut self.pool, num_tokens, draft_tokens.len(), &self.config);
        let positions = slice.start..slice.start + num_tokens;
        let logit_positions = logits_start.min(positions.end)..slice.start + slice.len;
        step.token_budget -= slice.len;

        let batch = &mut step.output.batch;
        let first_row = batch.tokens.len();
        batch.tokens.extend(&sequence.tokens[positions.clone()]);
        batch.tokens.extend(&draft_tokens);
        batch.slices.push(slice);
        step.output.requests.push(ScheduledRequest {
            id,
            positions,
            draft_tokens,
            logit_positions,
            first_row,
        });
    }

    fn add_state_checkpoints(&mut self, output: &mut SchedulerOutput<T>) {
        if !self.config.enable_prefix_caching || self.config.groups.state_blocks == 0 {
            return;
        }
        for (request, slice) in output.requests.iter().zip(&mut output.batch.slices) {
            started(&mut self.sequences, request.id).add_state_checkpoints(&mut self.pool, slice);
        }
    }

    /// Maps the batch's placeholder tokens to rows of the encoder cache, and sets M-RoPE positions.
    fn attach_mm_embeddings(&self, output: &mut SchedulerOutput<T>, hooks: &impl SchedulerHooks) {
        let has_images =
            |request: &ScheduledRequest| !self.sequences[&request.id].images.is_empty();
        if !self.config.is_multimodal || !output.requests.iter().any(has_images) {
            return;
        }
        let batch = &mut output.batch;
        for (request, slice) in output.requests.iter().zip(&batch.slices) {
            let sequence = &self.sequences[&request.id];
            let positions = slice.start..slice.start + slice.len;
            for image in overlapping(&sequence.images, positions.clone()) {
                let cache_rows = hooks.encoder_cache_rows(image, &sequence.cache_salt);
                let start = positions.start.max(image.positions.start);
                let end = positions.end.min(image.positions.end);
                for position in start..end {
                    let cache_row = cache_rows[position - image.positions.start];
                    batch
                        .mm_embedding_rows
                        .push((cache_row, request.row(position)));
                }
            }
            if self.config.uses_mrope {
                let mrope_positions =
                    positions.map(|position| mrope_position(&sequence.images, position));
                batch.mrope_positions.extend(mrope_positions);
            }
        }
    }

    fn running_sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().map(|id| &self.sequences[id])
    }
}

/// Prefixes on disk. These are called between steps.
impl<T> Scheduler<T> {
    /// How many saves and touches wait for [`Self::next_disk_write`].
    pub fn disk_backlog(&mut self) -> usize {
        self.disk.as_mut().map_or(0, |disk| {
            disk.queue_saves(self.pool.take_unsaved());
            disk.backlog_len()
        })
    }

    /// The oldest write, unless it saves more than `max_blocks`. Its blocks must be read before
    /// they are used for anything else.
    pub fn next_disk_write(&mut self, max_blocks: usize) -> Option<DiskWrite> {
        let disk = self.disk.as_mut()?;
        disk.queue_saves(self.pool.take_unsaved());
        disk.next_write(&self.pool, max_blocks)
    }

    /// Saves the entries that the disk turns out to lack, if memory still has them.
    pub fn save_again(&mut self, keys: Vec<BlockKey>) {
        if let Some(disk) = &mut self.disk {
            // The last first, since the disk evicts the oldest.
            disk.queue_saves(keys.into_iter().rev());
        }
    }

    /// Ends the wait for an entry. If that gives blocks, the caller must fill them with it before
    /// anything else.
    pub fn finish_restore(&mut self, key: &BlockKey, is_intact: bool) -> Option<Vec<u32>> {
        let disk = self.disk.as_mut()?;
        disk.finish_restore(&mut self.pool, key, is_intact)
    }
}

/// A function, not a method, so that the pool can be borrowed beside the sequence.
fn started(sequences: &mut HashMap<RequestId, Sequence>, id: RequestId) -> &mut Sequence {
    sequences.get_mut(&id).expect("the request has started")
}
