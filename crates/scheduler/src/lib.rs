//! Who runs next, and in which KV blocks. No I/O, no clock and no tensors.
//!
//! A request has tokens that are *known* and tokens that are *computed*, and a step closes that gap
//! within a budget. Prefill, chunking, decode, prefix hits and preemption are all that one rule.
//! Requests are served in order of priority and then of arrival, and the last is preempted first,
//! so the first always advances, or waits only for its image.

mod pool;
mod recurrence;
mod sequence;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use ops::{Batch, CacheGroups, Slice};

use crate::pool::Pool;
use crate::sequence::Sequence;

pub type RequestId = u64;

pub struct SchedulerConfig {
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    /// At least `groups.blocks_for(length, step_tokens)` for the longest request.
    pub num_blocks: usize,
    pub groups: CacheGroups,
    pub enable_prefix_caching: bool,
    /// For an encoder, whose tokens see each other: no prompt is cut, so each must fit
    /// `max_num_batched_tokens`.
    pub whole_prompts: bool,
}

pub struct Request {
    pub prompt: Vec<u32>,
    /// The first position whose logits are wanted: the prompt's last, unless the prompt itself is
    /// scored.
    pub logits_start: usize,
    pub rope_length: usize,
    /// Only requests with the same salt share prefixes.
    pub cache_salt: Vec<u8>,
    /// The lowest goes first.
    pub priority: i64,
    /// In the prompt's order.
    pub images: Vec<ImageSpan>,
}

/// Prompt tokens that stand for an image. They are alike for all images, so a prefix is also found
/// by `mm_hash`.
#[derive(Clone, Debug)]
pub struct ImageSpan {
    pub tokens: Range<usize>,
    pub mm_hash: [u8; 32],
}

/// What a step needs to know from outside.
pub trait SchedulerHooks {
    /// Offered a decoding request's tokens and the room that is left, it may return tokens that are
    /// likely to follow.
    fn draft_tokens(&mut self, _id: RequestId, _tokens: &[u32], _room: usize) -> Vec<u32> {
        Vec::new()
    }

    /// Whether a request's image, which it has reached, can go into this step. If not, the request
    /// stops before it.
    fn is_image_ready(&mut self, _id: RequestId, _image: usize) -> bool {
        true
    }
}

impl SchedulerHooks for () {}

#[derive(Default)]
pub struct SchedulerOutput {
    pub batch: Batch,
    /// One for each of the batch's slices.
    pub requests: Vec<ScheduledRequest>,
    budget: usize,
}

impl SchedulerOutput {
    fn room(&self) -> usize {
        self.budget - self.batch.tokens.len()
    }
}

pub struct ScheduledRequest {
    pub id: RequestId,
    /// The positions whose logits are wanted. Each is asked for once, even across preemptions.
    pub logit_positions: Range<usize>,
    /// The guessed tokens that end the slice. They are not known or computed until each is
    /// confirmed.
    pub draft_tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub used_blocks: usize,
    pub preemptions: u64,
    pub confirmed_guesses: u64,
}

pub struct Scheduler {
    config: SchedulerConfig,
    pool: Pool,
    sequences: HashMap<RequestId, Sequence>,
    running: Vec<RequestId>,
    /// With their priorities. May hold ids that have since been removed.
    waiting: VecDeque<(i64, RequestId)>,
    preemptions: u64,
    confirmed_guesses: u64,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig) -> Self {
        let pool = Pool::new(config.num_blocks);
        Self {
            config,
            pool,
            sequences: HashMap::new(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            preemptions: 0,
            confirmed_guesses: 0,
        }
    }

    /// `id` must be new, and `logits_start` within the prompt.
    pub fn add(&mut self, id: RequestId, request: Request) {
        let place = self
            .waiting
            .partition_point(|&(other, _)| other <= request.priority);
        self.waiting.insert(place, (request.priority, id));
        self.sequences
            .insert(id, Sequence::new(request, &self.config.groups));
    }

    /// Adds a sampled token, in place of the last if that is [`ops::PENDING`]. If it changes
    /// `rope_length`, all of the sequence is computed again.
    pub fn append(&mut self, id: RequestId, token: u32, rope_length: usize) {
        let sequence = sequence(&mut self.sequences, id);
        sequence.append(&mut self.pool, token, self.config.enable_prefix_caching);
        if rope_length != sequence.rope_length {
            sequence.release_all(&mut self.pool);
            sequence.change_rope(rope_length);
        }
    }

    /// Says that the token just appended is the one that the last step guessed, and so is already
    /// computed.
    pub fn accept_draft_token(&mut self, id: RequestId) {
        self.confirmed_guesses += 1;
        let sequence = sequence(&mut self.sequences, id);
        sequence.advance(&mut self.pool, 1, self.config.enable_prefix_caching);
        sequence.recurrence.confirm_guess();
    }

    pub fn remove(&mut self, id: RequestId) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.release_all(&mut self.pool);
            self.running.retain(|&other| other != id);
        }
    }

    pub fn tokens(&self, id: RequestId) -> &[u32] {
        &self.sequences[&id].tokens
    }

    /// Prompt tokens that came from the prefix cache.
    pub fn cached_tokens(&self, id: RequestId) -> usize {
        self.sequences[&id].cached.unwrap_or(0)
    }

    /// Whether no running request has more than its last token to compute.
    pub fn is_only_decoding(&self) -> bool {
        self.running.iter().all(|id| self.sequences[id].gap() <= 1)
    }

    pub fn stats(&self) -> Stats {
        let running = self.running.len();
        let used_blocks = self.config.num_blocks - self.pool.free();
        Stats {
            running,
            waiting: self.sequences.len() - running,
            used_blocks,
            preemptions: self.preemptions,
            confirmed_guesses: self.confirmed_guesses,
        }
    }

    /// The next step, whose tokens then count as computed. It has at most `budget` tokens, which
    /// must be at least 1.
    ///
    /// It is empty only if no request has a gap, or the oldest waits for an image.
    pub fn schedule(&mut self, budget: usize, hooks: &mut impl SchedulerHooks) -> SchedulerOutput {
        let mut step = SchedulerOutput {
            budget: budget.min(self.config.max_num_batched_tokens),
            ..SchedulerOutput::default()
        };
        let preemptions = self.preemptions;
        for &id in &self.running {
            sequence(&mut self.sequences, id)
                .release_unseen(&mut self.pool, &self.config.groups.windows);
        }
        let mut next = 0;
        while let Some(&id) = self.running.get(next) {
            // One that is computed again from its start leaves a token for each that comes after
            // it.
            let others = self.running.len() - next - 1;
            let count = self.sequences[&id]
                .gap()
                .min(step.room().saturating_sub(others).max(1))
                .min(step.room());
            let count = self.sequences[&id].ready(count, |image| hooks.is_image_ready(id, image));
            if self.sequences[&id].blocks_wanted(count, 0) > self.pool.free() {
                self.preempt_last();
            } else {
                // A guess may not take the tokens or the blocks that the requests after it need.
                let sequence = &self.sequences[&id];
                let is_decoding =
                    count == 1 && sequence.gap() == 1 && sequence.wanted_from == sequence.computed;
                let mut guess = if is_decoding {
                    hooks.draft_tokens(id, &sequence.tokens, step.room().saturating_sub(1 + others))
                } else {
                    Vec::new()
                };
                if sequence.blocks_wanted(count, guess.len()) + others * sequence.tables.len()
                    > self.pool.free()
                {
                    guess.clear();
                }
                self.run(id, count, guess, &mut step);
                next += 1;
            }
        }
        // Admitting just after a preemption would only preempt again.
        while self.preemptions == preemptions
            && step.room() > 0
            && self.running.len() < self.config.max_num_seqs
            && self.admit_first(&mut step, hooks)
        {}
        // These come last, so that they take no block that a request needs.
        if self.config.enable_prefix_caching && self.config.groups.state_blocks > 0 {
            for (part, slice) in step.requests.iter().zip(&mut step.batch.slices) {
                sequence(&mut self.sequences, part.id).keep_landmarks(&mut self.pool, slice);
            }
        }
        step
    }

    fn preempt_last(&mut self) {
        if let Some(id) = self.running.pop() {
            let sequence = sequence(&mut self.sequences, id);
            sequence.release_all(&mut self.pool);
            let place = self
                .waiting
                .partition_point(|&(other, _)| other < sequence.priority);
            self.waiting.insert(place, (sequence.priority, id));
            self.preemptions += 1;
        }
    }

    /// Admits a request only if all that it knows would fit, so that a long prompt is not begun
    /// just to be preempted.
    fn admit_first(&mut self, step: &mut SchedulerOutput, hooks: &mut impl SchedulerHooks) -> bool {
        let SchedulerConfig {
            ref groups,
            max_num_batched_tokens: step_tokens,
            enable_prefix_caching: prefix_caching,
            ..
        } = self.config;
        let running = || self.running.iter().map(|id| &self.sequences[id]);
        // One that will find another's image or state in the prefix cache waits for that, and lets
        // others pass.
        let follows = |own: &Sequence| {
            prefix_caching
                && (!own.images.is_empty() || groups.state_blocks > 0)
                && running().any(|other| own.could_follow(other))
        };
        let Some(place) = self
            .waiting
            .iter()
            .position(|(_, id)| !self.sequences.get(id).is_some_and(follows))
        else {
            return false;
        };
        // Those that wait for an image have not yet taken the blocks that they were admitted for.
        let owed = |own: &Sequence| {
            own.blocks_wanted(own.gap(), 0)
                .min(groups.blocks_for(own.tokens.len(), step_tokens))
        };
        let (priority, id) = self.waiting[place];
        let promised: usize = running()
            .filter(|own| !own.images.is_empty())
            .map(owed)
            .sum();
        let Some(sequence) = self.sequences.get_mut(&id) else {
            return self.waiting.remove(place).is_some();
        };
        let hit = if prefix_caching {
            sequence.longest_hit(&self.pool, &groups.windows)
        } else {
            0
        };
        let blocks = sequence.hit_blocks(&self.pool, &groups.windows, hit);
        let state = sequence.hit_state(&self.pool, hit).unwrap_or_default();
        let shared = blocks.iter().map(|(_, block)| block).chain(&*state);
        let in_use = shared.filter(|&&block| !self.pool.is_idle(block)).count();
        if groups.blocks_for(sequence.tokens.len(), step_tokens) + promised
            > self.pool.free() + in_use
            || self.config.whole_prompts && sequence.gap() > step.room()
        {
            return false;
        }
        sequence.adopt(&mut self.pool, &groups.windows, hit, &blocks);
        let count = sequence.ready(sequence.gap().min(step.room()), |image| {
            hooks.is_image_ready(id, image)
        });
        self.waiting.remove(place);
        let place = self
            .running
            .partition_point(|other| self.sequences[other].priority <= priority);
        self.running.insert(place, id);
        self.run(id, count, Vec::new(), step);
        true
    }

    fn run(&mut self, id: RequestId, count: usize, guess: Vec<u32>, step: &mut SchedulerOutput) {
        if count == 0 {
            return;
        }
        let sequence = sequence(&mut self.sequences, id);
        let len = count + guess.len();
        let wanted_from = sequence.wanted_from;
        sequence.reserve(&mut self.pool, len);
        let positions = sequence.advance(&mut self.pool, count, self.config.enable_prefix_caching);
        step.batch
            .tokens
            .extend(sequence.tokens[positions.clone()].iter().chain(&guess));
        let rope_length = sequence.rope_length;
        let blocks = sequence.tables.clone();
        let states = sequence.recurrence.step(&mut self.pool, count, guess.len());
        let sees = self.config.whole_prompts.then_some(len);
        step.batch.slices.push(Slice {
            rope_length,
            states,
            bidirectional_len: sees,
            ..Slice::causal(positions.start, len, blocks)
        });
        step.requests.push(ScheduledRequest {
            id,
            logit_positions: wanted_from.min(positions.end)..positions.start + len,
            draft_tokens: guess,
        });
    }
}

fn sequence(sequences: &mut HashMap<RequestId, Sequence>, id: RequestId) -> &mut Sequence {
    sequences.get_mut(&id).expect("the request is scheduled")
}
