//! Who runs next, and in which KV blocks. No I/O, no clock and no tensors.
//!
//! A request has tokens that are *known* and tokens that are *computed*, and a step closes that gap within a budget.
//! Prefill, chunking, decode, prefix hits and preemption are all that one rule. Requests are served in order of
//! arrival and the newest is preempted first, so the oldest always advances.

mod pool;
mod sequence;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use ops::{BLOCK_TOKENS, Batch, CacheGroups, Slice};

use crate::pool::Pool;
use crate::sequence::Sequence;

pub type Id = u64;

pub struct Limits {
    pub step_tokens: usize,
    pub sequences: usize,
    /// At least `groups.blocks_for(length, step_tokens)` for the longest request.
    pub blocks: usize,
    pub groups: CacheGroups,
    pub prefix_caching: bool,
}

pub struct Request {
    pub prompt: Vec<u32>,
    /// The first position whose logits are wanted: the prompt's last, unless the prompt itself is scored.
    pub wanted_from: usize,
    pub rope_length: usize,
    /// Only requests with the same salt share prefixes.
    pub salt: Vec<u8>,
}

#[derive(Default)]
pub struct Step {
    pub batch: Batch,
    /// One for each of the batch's slices.
    pub parts: Vec<Part>,
    budget: usize,
}

impl Step {
    fn room(&self) -> usize {
        self.budget - self.batch.tokens.len()
    }
}

pub struct Part {
    pub id: Id,
    /// The positions whose logits are wanted. Each is asked for once, even across preemptions.
    pub wanted: Range<usize>,
    /// The guessed tokens that end the slice. They are not known or computed until each is confirmed.
    pub guess: Vec<u32>,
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
    limits: Limits,
    pool: Pool,
    sequences: HashMap<Id, Sequence>,
    running: Vec<Id>,
    /// May hold ids that have since been removed.
    waiting: VecDeque<Id>,
    preemptions: u64,
    confirmed_guesses: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let pool = Pool::new(limits.blocks);
        Self {
            limits,
            pool,
            sequences: HashMap::new(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            preemptions: 0,
            confirmed_guesses: 0,
        }
    }

    /// `id` must be new, and `wanted_from` within the prompt.
    pub fn add(&mut self, id: Id, request: Request) {
        let Request { prompt, wanted_from, rope_length, salt } = request;
        self.sequences
            .insert(id, Sequence::new(prompt, wanted_from, rope_length, salt, self.limits.groups.windows.len()));
        self.waiting.push_back(id);
    }

    /// Adds a sampled token. If it changes `rope_length`, all of the sequence is computed again.
    pub fn append(&mut self, id: Id, token: u32, rope_length: usize) {
        let sequence = sequence(&mut self.sequences, id);
        sequence.tokens.push(token);
        if rope_length != sequence.rope_length {
            sequence.release_all(&mut self.pool);
            sequence.change_rope(rope_length);
        }
    }

    /// Says that the token just appended is the one that the last step guessed, and so is already computed.
    pub fn confirm(&mut self, id: Id) {
        self.confirmed_guesses += 1;
        sequence(&mut self.sequences, id).advance(&mut self.pool, 1, self.limits.prefix_caching);
    }

    pub fn remove(&mut self, id: Id) {
        if let Some(mut sequence) = self.sequences.remove(&id) {
            sequence.release_all(&mut self.pool);
            self.running.retain(|&other| other != id);
        }
    }

    pub fn tokens(&self, id: Id) -> &[u32] {
        &self.sequences[&id].tokens
    }

    /// Prompt tokens that came from the prefix cache.
    pub fn cached_tokens(&self, id: Id) -> usize {
        self.sequences[&id].cached.unwrap_or(0)
    }

    pub fn stats(&self) -> Stats {
        let (running, used_blocks) = (self.running.len(), self.limits.blocks - self.pool.free());
        Stats {
            running,
            waiting: self.sequences.len() - running,
            used_blocks,
            preemptions: self.preemptions,
            confirmed_guesses: self.confirmed_guesses,
        }
    }

    /// The next step, whose tokens then count as computed. It is empty only if no request has a gap.
    ///
    /// It has at most `budget` tokens, which must be at least 1. `guess` is offered each decoding request's tokens and
    /// the room that is left, and may return tokens that are likely to follow.
    pub fn schedule(&mut self, budget: usize, mut guess: impl FnMut(Id, &[u32], usize) -> Vec<u32>) -> Step {
        let (mut step, preemptions) =
            (Step { budget: budget.min(self.limits.step_tokens), ..Step::default() }, self.preemptions);
        for &id in &self.running {
            sequence(&mut self.sequences, id).release_unseen(&mut self.pool, &self.limits.groups.windows);
        }
        let mut next = 0;
        while let Some(&id) = self.running.get(next) {
            // One that is computed again from its start leaves a token for each that comes after it.
            let others = self.running.len() - next - 1;
            let count = self.sequences[&id].gap().min(step.room().saturating_sub(others).max(1)).min(step.room());
            if self.sequences[&id].blocks_wanted(count) > self.pool.free() {
                self.preempt_newest();
            } else {
                // A guess may not take the tokens or the blocks that the requests after it need.
                let sequence = &self.sequences[&id];
                let is_decoding = count == 1 && sequence.gap() == 1 && sequence.wanted_from == sequence.computed;
                let mut guess = if is_decoding {
                    guess(id, &sequence.tokens, step.room().saturating_sub(1 + others))
                } else {
                    Vec::new()
                };
                if sequence.blocks_wanted(count + guess.len()) + others * sequence.tables.len() > self.pool.free() {
                    guess.clear();
                }
                self.run(id, count, guess, &mut step);
                next += 1;
            }
        }
        // Admitting just after a preemption would only preempt again.
        while self.preemptions == preemptions
            && step.room() > 0
            && self.running.len() < self.limits.sequences
            && self.admit_oldest(&mut step)
        {}
        step
    }

    fn preempt_newest(&mut self) {
        if let Some(id) = self.running.pop() {
            sequence(&mut self.sequences, id).release_all(&mut self.pool);
            self.waiting.push_front(id);
            self.preemptions += 1;
        }
    }

    /// Admits a request only if all that it knows would fit, so that a long prompt is not begun just to be preempted.
    fn admit_oldest(&mut self, step: &mut Step) -> bool {
        let Some(&id) = self.waiting.front() else {
            return false;
        };
        let Some(sequence) = self.sequences.get_mut(&id) else {
            return self.waiting.pop_front().is_some();
        };
        let Limits { ref groups, step_tokens, prefix_caching, .. } = self.limits;
        let hit = if prefix_caching { sequence.longest_hit(&self.pool, &groups.windows) } else { 0 };
        let blocks = sequence.hit_blocks(&self.pool, &groups.windows, hit);
        let in_use = blocks.iter().filter(|&&(_, block)| !self.pool.is_idle(block)).count();
        if groups.blocks_for(sequence.tokens.len(), step_tokens) > self.pool.free() + in_use {
            return false;
        }
        sequence.adopt(&mut self.pool, &groups.windows, hit, &blocks);
        let count = (sequence.tokens.len() - hit * BLOCK_TOKENS).min(step.room());
        self.waiting.pop_front();
        self.running.push(id);
        self.run(id, count, Vec::new(), step);
        true
    }

    fn run(&mut self, id: Id, count: usize, guess: Vec<u32>, step: &mut Step) {
        if count == 0 {
            return;
        }
        let sequence = sequence(&mut self.sequences, id);
        let (len, wanted_from) = (count + guess.len(), sequence.wanted_from);
        sequence.reserve(&mut self.pool, len);
        let positions = sequence.advance(&mut self.pool, count, self.limits.prefix_caching);
        step.batch.tokens.extend(sequence.tokens[positions.clone()].iter().chain(&guess));
        let (rope_length, blocks) = (sequence.rope_length, sequence.tables.clone());
        step.batch.slices.push(Slice { start: positions.start, len, rope_length, blocks });
        step.parts.push(Part { id, wanted: wanted_from.min(positions.end)..positions.start + len, guess });
    }
}

fn sequence(sequences: &mut HashMap<Id, Sequence>, id: Id) -> &mut Sequence {
    sequences.get_mut(&id).expect("the request is scheduled")
}
