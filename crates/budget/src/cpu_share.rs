//! A token bucket for the CPU time that preprocessing may take at the engine's priority.
//!
//! A CPU engine keeps every core busy, so work at a lower priority runs ten times slower. An
//! occasional long conversation should not be slowed, but a flood of expensive requests should.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The refill rate, in seconds of CPU time per second.
const RATE: f64 = 0.1;
/// The bucket's capacity in seconds, and also its largest debt.
const MAX_BALANCE: f64 = 0.5;

pub struct CpuShare(Mutex<Balance>);

struct Balance {
    seconds: f64,
    updated_at: Instant,
}

impl Default for CpuShare {
    fn default() -> Self {
        Self(Mutex::new(Balance {
            seconds: MAX_BALANCE,
            updated_at: Instant::now(),
        }))
    }
}

impl CpuShare {
    /// How long work that starts now may keep the engine's priority.
    pub fn available(&self) -> Duration {
        Duration::from_secs_f64(self.balance().seconds.max(0.0))
    }

    /// Time at a low priority counts too, so that the bucket does not refill during a flood.
    pub fn spend(&self, cpu_time: Duration) {
        let mut balance = self.balance();
        balance.seconds = (balance.seconds - cpu_time.as_secs_f64()).max(-MAX_BALANCE);
    }

    fn balance(&self) -> MutexGuard<'_, Balance> {
        let mut balance = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let refill = RATE * balance.updated_at.elapsed().as_secs_f64();
        *balance = Balance {
            seconds: (balance.seconds + refill).min(MAX_BALANCE),
            updated_at: Instant::now(),
        };
        balance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_paid_off_by_a_pause() {
        let share = CpuShare::default();
        share.spend(Duration::from_secs(100));
        assert_eq!(share.available(), Duration::ZERO);
        share.balance().updated_at -= Duration::from_secs(11);
        assert_eq!(share.available(), Duration::from_secs_f64(MAX_BALANCE));
    }
}
