//! The transport between ranks that are MPI processes. Each has a watchdog thread, which advances
//! its transfers while it computes, and exchanges heartbeats with the others.

mod communicator;
mod watchdog;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use communicator::Communicator;
use ops::{Error, Rank, Result, error};
use watchdog::Watchdog;

use crate::local::Inbox;
use crate::{Channel, Cluster, ENDED, REPORTED, Transport};

/// A channel's tag is its index here. The other tags follow.
const CHANNELS: [Channel; 5] = [
    Channel::Work,
    Channel::IntermediateTensors,
    Channel::Sampling,
    Channel::AllGather,
    Channel::Blocks,
];
const HEARTBEAT: i32 = 5;
/// Its payload is the cause, as text.
const FAILED: i32 = 6;
const BYE: i32 = 7;

/// After a failure, for open requests to get their errors.
const GRACE: Duration = Duration::from_secs(1);
/// A rank that waits spins this long before it sleeps.
const SPIN: Duration = Duration::from_millis(5);

struct State {
    communicator: Option<Communicator>,
    inbox: Inbox,
    /// When each rank was last heard from, until it says goodbye.
    last_heard: Vec<Option<Instant>>,
    last_work: Instant,
    is_in_step: bool,
    /// When the rank last began a step or looked for a message.
    last_call: Instant,
}

struct MpiTransport {
    rank: Rank,
    hosts: Vec<String>,
    state: Mutex<State>,
    failure: OnceLock<(Error, Instant)>,
}

impl MpiTransport {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.rank.count).filter(|&rank| rank != self.rank.index)
    }

    fn broadcast(&self, state: &mut State, tag: i32, text: &str) {
        for rank in self.others() {
            if let Some(communicator) = &mut state.communicator {
                communicator.send(rank, tag, text.into());
            }
        }
    }

    /// Rank 0 logs the cause. If rank 0 is the one that is lost, rank 1 does.
    fn record_failure(&self, rank: usize, cause: &str, is_lost: bool) {
        self.failure.get_or_init(|| {
            let message = format!("rank {rank} on {}: {cause}", self.hosts[rank]);
            let logging_rank = if is_lost && rank == 0 { 1 } else { 0 };
            if self.rank.index == logging_rank {
                tracing::error!("{message}");
            }
            (Error::new(REPORTED, message), Instant::now())
        });
    }

    fn record_shutdown(&self) {
        self.failure
            .get_or_init(|| (Error::new(ENDED, ""), Instant::now()));
    }

    fn progress(&self, state: &mut State) {
        let State {
            communicator,
            inbox,
            last_heard,
            last_work,
            ..
        } = state;
        let deliver = |from: usize, tag, bytes: Vec<u8>| {
            if tag == BYE {
                last_heard[from] = None;
            } else if let Some(time) = &mut last_heard[from] {
                *time = Instant::now();
            }
            match tag {
                HEARTBEAT => {}
                BYE => self.record_shutdown(),
                FAILED => self.record_failure(from, &String::from_utf8_lossy(&bytes), false),
                _ => {
                    inbox
                        .entry((from, CHANNELS[tag as usize]))
                        .or_default()
                        .push_back(bytes);
                    *last_work = Instant::now();
                }
            }
        };
        if let Some(rank) = communicator
            .as_mut()
            .and_then(|communicator| communicator.progress(deliver))
        {
            self.record_failure(rank, "it cannot be reached", true);
        }
    }

    /// MPI must have no transfer open when it is closed, so each rank says goodbye and waits to
    /// hear the same.
    fn finalize(&self) {
        self.record_shutdown();
        self.broadcast(&mut self.state(), BYE, "");
        loop {
            let mut state = self.state();
            self.progress(&mut state);
            if self.others().all(|rank| state.last_heard[rank].is_none())
                && let Some(communicator) = state
                    .communicator
                    .take_if(|communicator| !communicator.is_busy())
            {
                return communicator.close();
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Transport for MpiTransport {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>) {
        let mut state = self.state();
        state.last_work = Instant::now();
        if self.check().is_ok()
            && state
                .communicator
                .as_mut()
                .is_some_and(|communicator| !communicator.send(to, channel as i32, bytes))
        {
            self.record_failure(to, "it cannot be reached, or a step is over 2 GiB", true);
        }
    }

    fn receive_timeout(
        &self,
        from: usize,
        channel: Channel,
        timeout: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let began = Instant::now();
        loop {
            let mut state = self.state();
            state.last_call = Instant::now();
            self.progress(&mut state);
            self.check()?;
            let bytes = state.inbox.entry((from, channel)).or_default().pop_front();
            let idle = state.last_work.elapsed();
            if bytes.is_some() || began.elapsed() > timeout {
                return Ok(bytes);
            }
            drop(state);
            if idle < SPIN {
                std::thread::yield_now()
            } else {
                std::thread::sleep((idle / 100).min(SPIN))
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
            self.record_shutdown();
        } else if self.failure.get().is_none() {
            self.broadcast(&mut self.state(), FAILED, &error.message);
            self.record_failure(self.rank.index, &error.message, false);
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
    let (communicator, rank, hosts) = Communicator::open()?;
    let is_terminated = Arc::new(AtomicBool::new(false));
    let now = Instant::now();
    let state = State {
        communicator: Some(communicator),
        inbox: Inbox::new(),
        last_heard: vec![Some(now); rank.count],
        last_work: now,
        is_in_step: false,
        last_call: now,
    };
    let mpi = Arc::new(MpiTransport {
        rank,
        hosts: hosts.clone(),
        state: state.into(),
        failure: OnceLock::new(),
    });
    let watchdog = Watchdog::new(mpi.clone(), is_terminated.clone(), stall_timeout);
    let refused = |cause| error!("out-of-threads", "cannot watch the other ranks: {cause}");
    signal_hook::flag::register(signal_hook::consts::SIGTERM, is_terminated).map_err(refused)?;
    std::thread::Builder::new()
        .name("watch".into())
        .spawn(move || watchdog.run())
        .map_err(refused)?;
    let result = work(Cluster {
        transport: mpi.clone(),
        hosts,
    });
    let error = mpi.fail(result.err().unwrap_or(Error::new(ENDED, "")));
    if error.code == ENDED {
        mpi.finalize();
        return Ok(());
    }
    // The watchdog ends the process, once the others have had time to hear why.
    std::thread::sleep(2 * GRACE);
    Err(error)
}
