//! What the scheduler returns: a step, and its statistics.

use std::ops::{Add, Range};

use ops::Batch;

use crate::block_pool::BlockKey;
use crate::request::RequestId;

/// All that one step needs.
pub struct SchedulerOutput<T> {
    pub batch: Batch,
    /// One for each of the batch's slices.
    pub requests: Vec<ScheduledRequest>,
    /// The requests that started in this step. Some may have no tokens in it yet.
    pub new_requests: Vec<NewRequest<T>>,
    /// The entries on disk that requests now wait for. Each must get its
    /// [`crate::Scheduler::finish_restore`].
    pub restores: Vec<BlockKey>,
}

pub struct NewRequest<T> {
    pub id: RequestId,
    pub payload: T,
}

/// One request's part of a step.
pub struct ScheduledRequest {
    pub id: RequestId,
    /// The positions of the known tokens that the step computes.
    pub positions: Range<usize>,
    /// They follow `positions`, and count as computed only once they are accepted.
    pub draft_tokens: Vec<u32>,
    /// The positions whose logits are needed. Each comes once, even across preemptions.
    pub logit_positions: Range<usize>,
    /// The batch's row for the first of `positions`.
    pub first_row: usize,
}

impl ScheduledRequest {
    /// The batch's row for one of its positions.
    pub fn row(&self, position: usize) -> u32 {
        (self.first_row + position - self.positions.start) as u32
    }

    /// Zero for a decode, which computes one known token.
    pub fn num_prefill_tokens(&self) -> usize {
        match self.positions.len() {
            1 => 0,
            num_tokens => num_tokens,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    pub used_blocks: usize,
    pub preemptions: u64,
    /// Draft tokens that were accepted.
    pub num_accepted_tokens: u64,
}

impl Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
            used_blocks: self.used_blocks + other.used_blocks,
            preemptions: self.preemptions + other.preemptions,
            num_accepted_tokens: self.num_accepted_tokens + other.num_accepted_tokens,
        }
    }
}
