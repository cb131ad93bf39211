//! The sequences whose grammars are working out their next masks, and how long the loop waits for
//! them.
//!
//! A cheap mask arrives in time for the next step. A costly one costs the other sequences a short
//! wait, and its own sequence sits out steps until it comes.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use scheduler::RequestId;

const MIN_PATIENCE: Duration = Duration::from_micros(500);
/// The loop waits for at most one part in this many of a step's time.
const STEP_PARTS: u32 = 8;
/// With nothing else to run, the loop looks again after this long.
const IDLE_PATIENCE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct MaskWaits(HashMap<RequestId, Wait>);

struct Wait {
    /// Drawn, and kept from the scheduler so that the sequence has nothing to compute.
    token: u32,
    deadline: Instant,
}

impl MaskWaits {
    pub fn begin(&mut self, id: RequestId, token: u32, step_time: Duration) {
        let deadline = Instant::now() + MIN_PATIENCE.max(step_time / STEP_PARTS);
        self.0.insert(id, Wait { token, deadline });
    }

    /// Returns the token that was kept.
    pub fn end(&mut self, id: RequestId) -> Option<u32> {
        self.0.remove(&id).map(|wait| wait.token)
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.0.contains_key(&id)
    }

    /// How long to put off the next step.
    pub fn patience(&self, has_other_work: bool) -> Duration {
        match self.0.values().map(|wait| wait.deadline).max() {
            None => Duration::ZERO,
            Some(deadline) if has_other_work => deadline.saturating_duration_since(Instant::now()),
            Some(_) => IDLE_PATIENCE,
        }
    }
}
