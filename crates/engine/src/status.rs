//! An engine core's statistics, as other threads read them.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use scheduler::Stats;

#[derive(Clone, Copy, Default)]
pub struct CoreStatus {
    pub stats: Stats,
    /// When its current step began, unless it is idle.
    pub busy_since: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct SharedStatus(Arc<Mutex<CoreStatus>>);

impl SharedStatus {
    pub fn get(&self) -> CoreStatus {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, status: CoreStatus) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = status;
    }
}
