//! Structured output: the requests whose next token mask a grammar's worker is still computing.
//!
//! A cheap mask arrives in time for the next step. A costly one delays the other requests briefly,
//! and its own request then skips steps until it arrives.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use scheduler::RequestId;

const MIN_WAIT: Duration = Duration::from_micros(500);
/// The next step is delayed by at most the last one's time over this.
const STEP_TIME_DIVISOR: u32 = 8;
/// Between attempts to schedule, while nothing else can run.
pub const STALLED_WAIT: Duration = Duration::from_millis(5);

/// When to stop waiting for the masks of draft tokens. A request by itself delays no other.
pub fn draft_deadline(step_time: Duration, num_requests: usize) -> Instant {
    let min_wait = if num_requests == 1 {
        STALLED_WAIT
    } else {
        MIN_WAIT
    };
    Instant::now() + min_wait.max(step_time / STEP_TIME_DIVISOR)
}

#[derive(Default)]
pub struct PendingMasks(HashMap<RequestId, PendingMask>);

struct PendingMask {
    /// Sampled, but held back from the scheduler so that the request has nothing to compute.
    token: u32,
    deadline: Instant,
}

impl PendingMasks {
    pub fn insert(&mut self, id: RequestId, token: u32, step_time: Duration) {
        let deadline = Instant::now() + MIN_WAIT.max(step_time / STEP_TIME_DIVISOR);
        self.0.insert(id, PendingMask { token, deadline });
    }

    /// Returns the token that was held back.
    pub fn remove(&mut self, id: RequestId) -> Option<u32> {
        self.0.remove(&id).map(|pending| pending.token)
    }

    /// The token that is held back.
    pub fn token(&self, id: RequestId) -> Option<u32> {
        self.0.get(&id).map(|pending| pending.token)
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.0.contains_key(&id)
    }

    /// How long the next step should wait for masks.
    pub fn step_delay(&self, is_stalled: bool) -> Duration {
        match self.0.values().map(|pending| pending.deadline).max() {
            None => Duration::ZERO,
            Some(_) if is_stalled => STALLED_WAIT,
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
        }
    }
}
