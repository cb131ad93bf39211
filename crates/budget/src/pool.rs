//! The memory that all requests share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Shortage, allocator};

/// The capacity that [`SetAside`]s must leave, for connections and small requests.
const MIN_CAPACITY: usize = 6 << 20;

pub struct MemoryPool {
    usage: Mutex<PoolUsage>,
}

struct PoolUsage {
    capacity: usize,
    used: usize,
    /// Released since the last trim, so the allocator may still hold it.
    untrimmed: usize,
    /// The part of `used` that belongs to requests waiting for more memory.
    held_by_waiters: usize,
}

/// A request for more memory.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub bytes: usize,
    pub already_held: usize,
    pub is_running: bool,
    pub has_waited: bool,
}

/// Memory that is taken out of the pool's capacity until this is dropped.
pub struct SetAside {
    pool: Arc<MemoryPool>,
    bytes: usize,
}

/// Counts a waiting request's memory in `held_by_waiters` until it is dropped.
pub(crate) struct Waiter<'a> {
    pool: &'a MemoryPool,
    held: usize,
}

impl PoolUsage {
    /// A request must leave as much free as it holds, up to a quarter of the pool, so that smaller
    /// ones always fit. One that is not running yet must leave a sixteenth more, so that new
    /// arrivals cannot starve a running one.
    ///
    /// One that has waited need leave only half as much. Otherwise the requests that are queued
    /// behind it, and hold their bodies, could block it for good.
    fn check(&self, claim: Claim) -> Result<(), Shortage> {
        let held = claim.already_held.saturating_add(claim.bytes);
        let reserved = if claim.is_running {
            0
        } else {
            self.capacity / 16
        };
        let headroom = held.min(self.capacity / 4);
        let usable = self.capacity - headroom - reserved;
        // Connections always hold a little. Without this margin, a request that needs nearly all
        // would be told to retry for ever.
        let limit = usable - self.capacity / 16;
        let lent = if claim.has_waited { headroom / 2 } else { 0 };
        if held > limit {
            Err(Shortage::TooLarge {
                needed: held,
                limit,
            })
        } else if self.used + claim.bytes > usable + lent {
            Err(Shortage::Busy)
        } else {
            Ok(())
        }
    }
}

impl MemoryPool {
    pub fn new(capacity: usize) -> Arc<Self> {
        allocator::fix_thresholds();
        let usage = PoolUsage {
            capacity,
            used: 0,
            untrimmed: 0,
            held_by_waiters: 0,
        };
        Arc::new(Self {
            usage: Mutex::new(usage),
        })
    }

    pub fn capacity(&self) -> usize {
        self.usage().capacity
    }

    pub fn used(&self) -> usize {
        self.usage().used
    }

    fn usage(&self) -> MutexGuard<'_, PoolUsage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn take(&self, claim: Claim) -> Result<(), Shortage> {
        let mut usage = self.usage();
        usage.check(claim)?;
        usage.used += claim.bytes;
        drop(usage);
        self.trim_unless_free(0);
        Ok(())
    }

    /// Trimming blocks on every thread that is allocating. Low-priority threads do it early, so
    /// that the listener does not have to.
    pub(crate) fn trim_early(&self) {
        self.trim_unless_free(self.capacity() / 8);
    }

    fn trim_unless_free(&self, bytes: usize) {
        let mut usage = self.usage();
        if usage.untrimmed > bytes && usage.used + usage.untrimmed + bytes > usage.capacity {
            usage.untrimmed = 0;
            drop(usage);
            allocator::trim();
        }
    }

    pub(crate) fn release(&self, bytes: usize) {
        let mut usage = self.usage();
        usage.used -= bytes;
        usage.untrimmed += bytes;
    }

    /// Waiters that filled the pool would deadlock, so together they may hold a quarter of it. The
    /// first may hold more.
    pub(crate) fn admit_waiter(&self, held: usize) -> Option<Waiter<'_>> {
        let mut usage = self.usage();
        if usage.held_by_waiters > 0 && usage.held_by_waiters + held > usage.capacity / 4 {
            return None;
        }
        usage.held_by_waiters += held;
        Some(Waiter { pool: self, held })
    }

    pub(crate) fn set_aside(self: &Arc<Self>, bytes: usize) -> Result<SetAside, Shortage> {
        let mut usage = self.usage();
        let limit = usage.capacity.saturating_sub(MIN_CAPACITY);
        if bytes > limit {
            return Err(Shortage::TooLarge {
                needed: bytes,
                limit,
            });
        }
        if usage.used + bytes > usage.capacity {
            return Err(Shortage::Busy);
        }
        usage.capacity -= bytes;
        drop(usage);
        self.trim_unless_free(0);
        Ok(SetAside {
            pool: self.clone(),
            bytes,
        })
    }
}

impl SetAside {
    /// Replaces the estimate with the measured size.
    pub fn resize(&mut self, bytes: usize) {
        let mut usage = self.pool.usage();
        let total_capacity = usage.capacity + self.bytes;
        self.bytes = bytes.min(total_capacity);
        usage.capacity = total_capacity - self.bytes;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.pool.usage().held_by_waiters -= self.held;
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        self.pool.usage().capacity += self.bytes;
    }
}
