//! One request's memory and CPU accounting.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ops::{Bytes, Error, Result, bail, error};

use crate::pool::Claim;
use crate::{MemoryPool, Priority, SetAside};

/// A request's total for tokenizing and for decoding images.
const CPU_LIMIT: Duration = Duration::from_secs(60);
/// How long a lease waits for other requests to release memory.
const LEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// Waiters poll. If each release woke them, low-priority threads would contend for the pool's lock
/// and stall the engine.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Clones share one account, whose charges end when the last is dropped.
///
/// The default has no limits. It is for the user's own input, from the command line or from Python.
#[derive(Clone, Default)]
pub struct Budget(Option<Arc<Account>>);

struct Account {
    pool: Arc<MemoryPool>,
    state: Mutex<AccountState>,
}

#[derive(Default)]
struct AccountState {
    held: usize,
    cpu_time: Duration,
    is_running: bool,
    is_cancelled: bool,
    shortage: Option<Shortage>,
}

/// Why a request was denied a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Other requests hold the memory, so a retry may succeed.
    Busy,
    /// It would not fit even alone.
    TooLarge { needed: usize, limit: usize },
    /// The system refused to start its worker process.
    NoWorker,
}

/// Memory that is charged until this is dropped.
#[must_use]
pub struct Lease {
    budget: Budget,
    bytes: usize,
}

/// Cancels the request when dropped, which happens when its client disconnects.
pub struct CancelOnDrop(pub Budget);

impl Budget {
    pub fn new(pool: &Arc<MemoryPool>) -> Self {
        Self(Some(Arc::new(Account {
            pool: pool.clone(),
            state: Mutex::default(),
        })))
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_none()
    }

    fn state(&self) -> Option<MutexGuard<'_, AccountState>> {
        self.0.as_deref().map(Account::state)
    }

    /// Charges memory until it is refunded or the request ends. It never waits, so any thread may
    /// call it.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        match &self.0 {
            Some(account) => account
                .take(bytes, false)
                .map_err(|shortage| account.deny(shortage)),
            None => Ok(()),
        }
    }

    pub fn refund(&self, bytes: usize) {
        if let Some(account) = &self.0 {
            let mut state = account.state();
            let bytes = bytes.min(state.held);
            state.held -= bytes;
            account.pool.release(bytes);
        }
    }

    /// Charges memory until the lease is dropped. It may block, so the engine and the listener must
    /// not call it.
    pub fn lease(&self, bytes: usize) -> Result<Lease> {
        if let Some(account) = &self.0 {
            self.retry(account, |has_waited| account.take(bytes, has_waited))?;
            if Priority::is_lowered() {
                account.pool.trim_early();
            }
        }
        Ok(Lease {
            budget: self.clone(),
            bytes,
        })
    }

    /// Tries again while other requests hold the memory. `attempt` is told whether it has waited.
    fn retry<T>(
        &self,
        account: &Account,
        attempt: impl Fn(bool) -> std::result::Result<T, Shortage>,
    ) -> Result<T> {
        let deadline = Instant::now() + LEASE_TIMEOUT;
        let mut waiter = None;
        loop {
            match attempt(waiter.is_some()) {
                Ok(granted) => return Ok(granted),
                Err(Shortage::Busy) if Instant::now() < deadline => {}
                Err(shortage) => return Err(account.deny(shortage)),
            }
            let held = account.state().held;
            waiter = waiter.or_else(|| account.pool.admit_waiter(held));
            if waiter.is_none() {
                return Err(account.deny(Shortage::Busy));
            }
            std::thread::sleep(RETRY_INTERVAL);
            self.check_cancelled()?;
        }
    }

    /// A lease of 0 bytes, to be resized.
    pub fn empty_lease(&self) -> Lease {
        Lease {
            budget: self.clone(),
            bytes: 0,
        }
    }

    /// Takes memory out of the pool, for something that later requests will share. It may block.
    pub fn set_aside(&self, bytes: usize) -> Result<Option<SetAside>> {
        let Some(account) = &self.0 else {
            return Ok(None);
        };
        self.retry(account, |_| account.pool.set_aside(bytes))
            .map(Some)
    }

    /// Lets the request use the memory that is reserved for running ones.
    pub fn mark_running(&self) {
        if let Some(mut state) = self.state() {
            state.is_running = true;
        }
    }

    /// Records that no worker could start, which is the server's fault and not the request's.
    pub fn note_no_worker(&self) {
        if let Some(mut state) = self.state() {
            state.shortage = Some(Shortage::NoWorker);
        }
    }

    /// The reason for its last denial.
    pub fn shortage(&self) -> Option<Shortage> {
        self.state()?.shortage
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.state().is_some_and(|state| state.is_cancelled) {
            bail!("cancelled", "its client has left");
        }
        Ok(())
    }

    pub(crate) fn spend(&self, cpu_time: Duration) -> Result<()> {
        if let Some(mut state) = self.state() {
            state.cpu_time += cpu_time;
            if state.cpu_time > CPU_LIMIT {
                bail!(
                    "over-budget",
                    "reading the request took over {CPU_LIMIT:?} of CPU time; send less at once"
                );
            }
        }
        self.check_cancelled()
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget")
            .field("held", &self.state().map(|state| state.held))
            .finish()
    }
}

impl Account {
    fn state(&self) -> MutexGuard<'_, AccountState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, bytes: usize, has_waited: bool) -> std::result::Result<(), Shortage> {
        let mut state = self.state();
        if bytes > 0 {
            self.pool.take(Claim {
                bytes,
                already_held: state.held,
                is_running: state.is_running,
                has_waited,
            })?;
            state.held += bytes;
        }
        Ok(())
    }

    fn deny(&self, shortage: Shortage) -> Error {
        self.state().shortage = Some(shortage);
        error!("over-budget", "{shortage}")
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let held = self.state().held;
        self.pool.release(held);
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Busy => write!(
                f,
                "other requests hold the memory that this one needs; try again shortly"
            ),
            Self::NoWorker => write!(f, "a worker process cannot start"),
            Self::TooLarge { needed, limit } => write!(
                f,
                "the request needs at least {} of memory, and one request may take {}; ask for \
                 less at once, or start the server with a higher --memory-limit, or a lower \
                 --max-model-len or --kv-cache-memory-bytes",
                Bytes(needed as u64),
                Bytes(limit as u64)
            ),
        }
    }
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// It never waits.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            self.budget.charge(bytes - self.bytes)?;
        } else if bytes < self.bytes {
            self.budget.refund(self.bytes - bytes);
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Leaves its memory charged until the request ends.
    pub fn keep(mut self) {
        self.bytes = 0;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.refund(self.bytes);
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(mut state) = self.0.state() {
            state.is_cancelled = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_room_for_small_ones_and_those_for_running_ones() {
        let pool = MemoryPool::new(16_000);
        let running = Budget::new(&pool);
        running.mark_running();
        let mut admitted = Vec::new();
        for bytes in [5000, 500, 10] {
            let before = admitted.len();
            loop {
                let budget = Budget::new(&pool);
                if budget.charge(bytes).is_err() {
                    assert_eq!(budget.shortage(), Some(Shortage::Busy));
                    break;
                }
                admitted.push(budget);
            }
            assert!(admitted.len() > before);
        }
        running.charge(500).unwrap();
        drop((admitted, running));
        assert_eq!(pool.used(), 0);
    }

    #[test]
    fn what_could_never_fit_is_refused_without_a_wait() {
        let budget = Budget::new(&MemoryPool::new(16_000));
        assert!(budget.lease(usize::MAX).is_err());
        assert_eq!(
            budget.shortage(),
            Some(Shortage::TooLarge {
                needed: usize::MAX,
                limit: 10_000
            })
        );
    }

    #[test]
    fn requests_do_not_wait_for_each_others_memory() {
        let pool = MemoryPool::new(16_000);
        let grow = |budget: Budget| std::thread::spawn(move || budget.lease(4000).is_ok());
        let budgets = [Budget::new(&pool), Budget::new(&pool)];
        for budget in &budgets {
            budget.charge(5000).unwrap();
        }
        let other = pool.admit_waiter(5000);
        assert!(other.is_some() && pool.admit_waiter(5000).is_none());
        drop(other);
        let grew = budgets.map(grow).map(|thread| thread.join().unwrap());
        assert!(grew[0] != grew[1]);
    }

    #[test]
    fn requests_that_are_queued_behind_a_lease_do_not_block_it() {
        let pool = MemoryPool::new(16_000);
        let queued = Budget::new(&pool);
        queued.charge(4000).unwrap();
        let first = Budget::new(&pool);
        assert!(first.charge(8000).is_err());
        let _lease = first.lease(8000).unwrap();
        Budget::new(&pool).charge(1000).unwrap();
    }

    #[test]
    fn a_lease_waits_until_memory_is_released_or_its_client_leaves() {
        let pool = MemoryPool::new(16_000);
        let first = Budget::new(&pool).lease(10_000).unwrap();
        let abandoned = Budget::new(&pool);
        drop(CancelOnDrop(abandoned.clone()));
        assert_eq!(abandoned.lease(10_000).err().unwrap().code, "cancelled");
        let second = Budget::new(&pool);
        let waiter = std::thread::spawn(move || second.lease(10_000));
        drop(first);
        let _second = waiter.join().unwrap().unwrap();
        assert_eq!(pool.used(), 10_000);
    }
}
