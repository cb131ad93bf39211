//! Ranks that are processes. Each has a thread that moves its messages on while it computes, and
//! watches the others.

mod wire;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use ops::{Error, Rank, Result, error};
use wire::Wire;

use crate::local::Inbox;
use crate::{Channel, Cluster, ENDED, REPORTED, Transport};

/// A channel's tag is its place here. The other tags follow.
const CHANNELS: [Channel; 4] = [
    Channel::Work,
    Channel::Stream,
    Channel::Picks,
    Channel::Gather,
];
const BEAT: i32 = 4;
/// With the cause as text.
const FAILED: i32 = 5;
const BYE: i32 = 6;

const BEAT_EVERY: Duration = Duration::from_millis(100);
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// When a rank dies, mpirun sends the others SIGTERM after a second, and kills them after another.
const SILENCE_AFTER_SIGTERM: Duration = Duration::from_millis(600);
/// After a failure, for open requests to get their errors.
const GRACE: Duration = Duration::from_secs(1);
/// A rank that waits spins this long before it sleeps.
const SPIN: Duration = Duration::from_millis(5);

struct State {
    wire: Option<Wire>,
    inbox: Inbox,
    /// When each rank was last heard from, until it says goodbye.
    heard: Vec<Option<Instant>>,
    last_work: Instant,
    is_in_step: bool,
    /// When the rank last began a step or looked for a message.
    last_call: Instant,
}

struct Mpi {
    rank: Rank,
    hosts: Vec<String>,
    state: Mutex<State>,
    failure: OnceLock<(Error, Instant)>,
}

impl Mpi {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.rank.count).filter(|&rank| rank != self.rank.index)
    }

    fn tell_all(&self, state: &mut State, tag: i32, text: &str) {
        for rank in self.others() {
            state
                .wire
                .as_mut()
                .map(|wire| wire.send(rank, tag, text.into()));
        }
    }

    /// The first rank logs the cause, unless it is the one that has gone.
    fn note_failure(&self, rank: usize, cause: &str, has_gone: bool) {
        self.failure.get_or_init(|| {
            let message = format!("rank {rank} on {}: {cause}", self.hosts[rank]);
            if self.rank.index == usize::from(has_gone && rank == 0) {
                tracing::error!("{message}");
            }
            (Error::new(REPORTED, message), Instant::now())
        });
    }

    fn note_end(&self) {
        self.failure
            .get_or_init(|| (Error::new(ENDED, ""), Instant::now()));
    }

    fn progress(&self, state: &mut State) {
        let State {
            wire,
            inbox,
            heard,
            last_work,
            ..
        } = state;
        let deliver = |from: usize, tag, bytes: Vec<u8>| {
            heard[from] = heard[from].filter(|_| tag != BYE).map(|_| Instant::now());
            match tag {
                BEAT => {}
                BYE => self.note_end(),
                FAILED => self.note_failure(from, &String::from_utf8_lossy(&bytes), false),
                _ => {
                    inbox
                        .entry((from, CHANNELS[tag as usize]))
                        .or_default()
                        .push_back(bytes);
                    *last_work = Instant::now();
                }
            }
        };
        if let Some(rank) = wire.as_mut().and_then(|wire| wire.progress(deliver)) {
            self.note_failure(rank, "it cannot be reached", true);
        }
    }

    /// Ends the process if that is still there a while after a failure, as it is in the middle of a
    /// load.
    fn watch(&self, is_terminated: &AtomicBool, stall_timeout: Duration) {
        let mut beaten = Instant::now();
        let mut held_up = None::<Instant>;
        let mut terminated = None::<Instant>;
        loop {
            let mut state = self.state();
            if state.wire.is_none() {
                return;
            }
            self.progress(&mut state);
            if beaten.elapsed() > BEAT_EVERY && self.failure.get().is_none() {
                // If this process was itself held up, the others' silence means nothing.
                if beaten.elapsed() > LONGEST_SILENCE / 2 {
                    held_up = Some(Instant::now());
                    state
                        .heard
                        .iter_mut()
                        .flatten()
                        .for_each(|heard| *heard = Instant::now());
                }
                self.tell_all(&mut state, BEAT, "");
                beaten = Instant::now();
            }
            if is_terminated.swap(false, Ordering::Relaxed) {
                terminated = Some(Instant::now());
            }
            if terminated
                .take_if(|since| since.elapsed() > LONGEST_SILENCE)
                .is_some()
                && self.rank.index > 0
            {
                tracing::warn!(
                    "rank {} goes on after SIGTERM; to drain the server, send it to rank 0",
                    self.rank.index
                );
            }
            let (limit, cause) = match terminated {
                Some(_) => (
                    SILENCE_AFTER_SIGTERM,
                    "it has died; see its host's log, for a lack of memory above all",
                ),
                None => (
                    LONGEST_SILENCE,
                    "it has not answered for 5 s; check that host and the network",
                ),
            };
            let silent = self
                .others()
                .find(|&rank| state.heard[rank].is_some_and(|heard| heard.elapsed() > limit));
            if let Some(rank) = silent {
                // The others have given this one up, and have said so.
                let is_to_blame =
                    held_up.is_some_and(|since| since.elapsed() < 2 * LONGEST_SILENCE);
                self.note_failure(
                    if is_to_blame { self.rank.index } else { rank },
                    cause,
                    true,
                );
            }
            if state.is_in_step
                && state.last_call.elapsed() > stall_timeout
                && self.failure.get().is_none()
            {
                let cause = format!(
                    "it has been stuck in one step for {stall_timeout:?}; see --stall-timeout"
                );
                self.tell_all(&mut state, FAILED, &cause);
                self.note_failure(self.rank.index, &cause, false);
            }
            if self.failure.get().is_some_and(|(error, since)| {
                since.elapsed()
                    > if error.code == ENDED {
                        LONGEST_SILENCE
                    } else {
                        GRACE
                    }
            }) {
                signal_hook::low_level::exit(1);
            }
            let is_active = state.wire.as_ref().is_some_and(Wire::is_busy)
                && state.last_work.elapsed() < LONGEST_SILENCE;
            drop(state);
            std::thread::sleep(Duration::from_micros(if is_active { 300 } else { 5000 }));
        }
    }

    /// MPI must have no transfer open when it is closed, so each rank says goodbye and waits to
    /// hear the same.
    fn leave(&self) {
        self.note_end();
        for rank in self.others() {
            self.state()
                .wire
                .as_mut()
                .map(|wire| wire.send(rank, BYE, Vec::new()));
        }
        loop {
            let mut state = self.state();
            self.progress(&mut state);
            if self.others().all(|rank| state.heard[rank].is_none())
                && let Some(wire) = state.wire.take_if(|wire| !wire.is_busy())
            {
                return wire.close();
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Transport for Mpi {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>) {
        let mut state = self.state();
        state.last_work = Instant::now();
        if self.check().is_ok()
            && state
                .wire
                .as_mut()
                .is_some_and(|wire| !wire.send(to, channel as i32, bytes))
        {
            self.note_failure(to, "it cannot be reached, or a step is over 2 GiB", true);
        }
    }

    fn receive_within(
        &self,
        from: usize,
        channel: Channel,
        patience: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let began = Instant::now();
        loop {
            let mut state = self.state();
            state.last_call = Instant::now();
            self.progress(&mut state);
            self.check()?;
            let bytes = state.inbox.entry((from, channel)).or_default().pop_front();
            let lull = state.last_work.elapsed();
            if bytes.is_some() || began.elapsed() > patience {
                return Ok(bytes);
            }
            drop(state);
            if lull < SPIN {
                std::thread::yield_now()
            } else {
                std::thread::sleep((lull / 100).min(SPIN))
            }
        }
    }

    fn set_in_step(&self, is_in_step: bool) {
        let mut state = self.state();
        state.is_in_step = is_in_step;
        state.last_call = Instant::now();
    }

    fn fail(&self, error: Error) -> Error {
        if error.code == ENDED {
            self.note_end();
        } else if self.failure.get().is_none() {
            self.tell_all(&mut self.state(), FAILED, &error.message);
            self.note_failure(self.rank.index, &error.message, false);
        }
        self.check().err().unwrap_or(error)
    }

    fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |(error, _)| Err(error.clone()))
    }
}

pub fn join(stall_timeout: Duration, work: impl FnOnce(Cluster) -> Result<()>) -> Result<()> {
    let (wire, rank, hosts) = Wire::open()?;
    let is_terminated = Arc::new(AtomicBool::new(false));
    let now = Instant::now();
    let state = State {
        wire: Some(wire),
        inbox: Inbox::new(),
        heard: vec![Some(now); rank.count],
        last_work: now,
        is_in_step: false,
        last_call: now,
    };
    let mpi = Arc::new(Mpi {
        rank,
        hosts: hosts.clone(),
        state: state.into(),
        failure: OnceLock::new(),
    });
    let watched = mpi.clone();
    let refused = |cause| error!("out-of-threads", "cannot watch the other ranks: {cause}");
    signal_hook::flag::register(signal_hook::consts::SIGTERM, is_terminated.clone())
        .map_err(refused)?;
    std::thread::Builder::new()
        .name("watch".into())
        .spawn(move || watched.watch(&is_terminated, stall_timeout))
        .map_err(refused)?;
    let error = mpi.fail(
        work(Cluster {
            transport: mpi.clone(),
            hosts,
        })
        .err()
        .unwrap_or(Error::new(ENDED, "")),
    );
    if error.code == ENDED {
        mpi.leave();
        return Ok(());
    }
    // The watching thread ends the process, once the others have had time to hear why.
    std::thread::sleep(2 * GRACE);
    Err(error)
}
