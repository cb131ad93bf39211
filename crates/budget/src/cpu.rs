//! Measures a request's CPU time, and lowers the priority of expensive work.

use std::time::Duration;

use ops::Result;
use rustix::process::{Pid, getpriority_process, setpriority_process};
use rustix::time::{ClockId, clock_gettime};

use crate::Budget;

/// Charges the calling thread's CPU time to a budget.
pub struct CpuMeter<'a> {
    budget: &'a Budget,
    last_reading: Duration,
}

impl<'a> CpuMeter<'a> {
    pub fn start(budget: &'a Budget) -> Self {
        Self {
            budget,
            last_reading: thread_cpu_time(),
        }
    }

    /// Fails once the request has used all of its time, or its client has left.
    pub fn check(&mut self) -> Result<()> {
        let reading = thread_cpu_time();
        let spent = reading - self.last_reading;
        self.last_reading = reading;
        self.budget.spend(spent)
    }
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// Nice values for expensive work, which must yield to the engine's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// About a tenth of a busy core.
    Low = 10,
    /// About a seventieth of a busy core.
    Lowest = 19,
}

impl Priority {
    /// Lowers a thread's priority permanently, since only a privileged process could raise it
    /// again.
    pub fn apply_to(self, thread: Pid) {
        let niceness = self as i32;
        if getpriority_process(Some(thread)).is_ok_and(|current| current < niceness) {
            setpriority_process(Some(thread), niceness).ok();
        }
    }

    pub fn is_lowered() -> bool {
        getpriority_process(None).is_ok_and(|niceness| niceness >= Self::Low as i32)
    }
}
