//! The watchdog thread: sends heartbeats, and detects ranks that have died or stalled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::{Communicator, FAILED, GRACE, HEARTBEAT, MpiTransport, State};
use crate::ENDED;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// When a rank dies, mpirun sends the others SIGTERM after a second, and kills them after another.
const HEARTBEAT_TIMEOUT_AFTER_SIGTERM: Duration = Duration::from_millis(600);

pub struct Watchdog {
    mpi: Arc<MpiTransport>,
    /// Set by the SIGTERM handler.
    got_sigterm: Arc<AtomicBool>,
    stall_timeout: Duration,
    last_heartbeat: Instant,
    /// When this process last resumed from a long pause.
    resumed_at: Option<Instant>,
    sigterm_at: Option<Instant>,
}

impl Watchdog {
    pub(super) fn new(
        mpi: Arc<MpiTransport>,
        got_sigterm: Arc<AtomicBool>,
        stall_timeout: Duration,
    ) -> Self {
        Self {
            mpi,
            got_sigterm,
            stall_timeout,
            last_heartbeat: Instant::now(),
            resumed_at: None,
            sigterm_at: None,
        }
    }

    /// Runs until MPI is finalized.
    pub fn run(mut self) {
        let mpi = self.mpi.clone();
        loop {
            let mut state = mpi.state();
            if state.communicator.is_none() {
                return;
            }
            mpi.progress(&mut state);
            self.send_heartbeat(&mut state);
            self.poll_sigterm();
            self.check_heartbeats(&state);
            self.check_stall(&mut state);
            self.exit_after_failure();
            let is_active = state
                .communicator
                .as_ref()
                .is_some_and(Communicator::is_busy)
                && state.last_work.elapsed() < HEARTBEAT_TIMEOUT;
            drop(state);
            std::thread::sleep(Duration::from_micros(if is_active { 300 } else { 5000 }));
        }
    }

    fn send_heartbeat(&mut self, state: &mut State) {
        let elapsed = self.last_heartbeat.elapsed();
        if elapsed <= HEARTBEAT_INTERVAL || self.mpi.failure.get().is_some() {
            return;
        }
        // If this process was itself paused, the others' silence means nothing.
        if elapsed > HEARTBEAT_TIMEOUT / 2 {
            self.resumed_at = Some(Instant::now());
            for time in state.last_heard.iter_mut().flatten() {
                *time = Instant::now();
            }
        }
        self.mpi.broadcast(state, HEARTBEAT, "");
        self.last_heartbeat = Instant::now();
    }

    fn poll_sigterm(&mut self) {
        if self.got_sigterm.swap(false, Ordering::Relaxed) {
            self.sigterm_at = Some(Instant::now());
        }
        let expired = self
            .sigterm_at
            .take_if(|time| time.elapsed() > HEARTBEAT_TIMEOUT);
        let rank = self.mpi.rank.index;
        if expired.is_some() && rank > 0 {
            tracing::warn!(
                "rank {rank} goes on after SIGTERM; to drain the server, send it to rank 0"
            );
        }
    }

    fn check_heartbeats(&self, state: &State) {
        let (timeout, cause) = match self.sigterm_at {
            Some(_) => (
                HEARTBEAT_TIMEOUT_AFTER_SIGTERM,
                "it has died; see its host's log, for a lack of memory above all",
            ),
            None => (
                HEARTBEAT_TIMEOUT,
                "it has not answered for 5 s; check that host and the network",
            ),
        };
        let is_silent =
            |&rank: &usize| state.last_heard[rank].is_some_and(|time| time.elapsed() > timeout);
        let Some(silent_rank) = self.mpi.others().find(is_silent) else {
            return;
        };
        // After a pause, the others are silent because they have reported this rank as lost.
        let was_paused = self
            .resumed_at
            .is_some_and(|time| time.elapsed() < 2 * HEARTBEAT_TIMEOUT);
        let lost_rank = if was_paused {
            self.mpi.rank.index
        } else {
            silent_rank
        };
        self.mpi.record_failure(lost_rank, cause, true);
    }

    fn check_stall(&self, state: &mut State) {
        let timeout = self.stall_timeout;
        let is_stalled = state.is_in_step && state.last_call.elapsed() > timeout;
        if is_stalled && self.mpi.failure.get().is_none() {
            let cause =
                format!("it has been stuck in one step for {timeout:?}; see --stall-timeout");
            self.mpi.broadcast(state, FAILED, &cause);
            self.mpi.record_failure(self.mpi.rank.index, &cause, false);
        }
    }

    /// A process that is loading weights would not notice a failure by itself.
    fn exit_after_failure(&self) {
        let Some((error, failed_at)) = self.mpi.failure.get() else {
            return;
        };
        let grace = if error.code == ENDED {
            HEARTBEAT_TIMEOUT
        } else {
            GRACE
        };
        if failed_at.elapsed() > grace {
            signal_hook::low_level::exit(1);
        }
    }
}
