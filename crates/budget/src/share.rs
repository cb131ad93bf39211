//! The CPU time that costly work may take at the engine's priority.
//!
//! An engine on a CPU keeps every core busy, so work below it runs ten times slower. A long
//! conversation now and then should not pay that, and a flood of costly requests should.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// What costly work earns, in seconds of CPU time a second.
const RATE: f64 = 0.1;
/// It can save up this many seconds, and owe as many.
const MAX_BALANCE: f64 = 0.5;

pub struct CpuShare(Mutex<Balance>);

struct Balance {
    seconds: f64,
    as_of: Instant,
}

impl Default for CpuShare {
    fn default() -> Self {
        Self(Mutex::new(Balance {
            seconds: MAX_BALANCE,
            as_of: Instant::now(),
        }))
    }
}

impl CpuShare {
    /// How long work that starts now may keep the engine's priority.
    pub fn available(&self) -> Duration {
        Duration::from_secs_f64(self.balance().seconds.max(0.0))
    }

    /// Time at a low priority counts too, so that a flood earns nothing.
    pub fn spend(&self, cpu_time: Duration) {
        let mut balance = self.balance();
        balance.seconds = (balance.seconds - cpu_time.as_secs_f64()).max(-MAX_BALANCE);
    }

    fn balance(&self) -> MutexGuard<'_, Balance> {
        let mut balance = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earned = RATE * balance.as_of.elapsed().as_secs_f64();
        *balance = Balance {
            seconds: (balance.seconds + earned).min(MAX_BALANCE),
            as_of: Instant::now(),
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
        share.balance().as_of -= Duration::from_secs(11);
        assert_eq!(share.available(), Duration::from_secs_f64(MAX_BALANCE));
    }
}
