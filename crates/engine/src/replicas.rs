//! Data parallelism: a thread and an engine core for each replica, and prefix-aware load balancing.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use ops::{BLOCK_TOKENS, Result, error};

use crate::command::{Command, CommandSender, LoadToken};
use crate::engine_core::{EngineCore, EngineCoreParts};
use crate::request::Request;
use crate::run_loop::run_busy_loop;
use crate::status::{CoreStatus, SharedStatus};

/// Requests that begin with the same blocks, up to this many, go to the same replica while that is
/// not much busier.
const AFFINITY_BLOCKS: usize = 4;

/// Dropping it stops all threads and waits for them.
pub struct Replicas {
    replicas: Vec<Replica>,
    /// One for each replica.
    pub senders: Arc<[CommandSender]>,
}

struct Replica {
    thread: JoinHandle<()>,
    status: SharedStatus,
    load: LoadToken,
}

/// When one replica's thread ends, even by a panic, they all do.
struct StopAllOnDrop(Arc<[CommandSender]>);

impl Drop for StopAllOnDrop {
    fn drop(&mut self) {
        stop_all(&self.0);
    }
}

fn stop_all(senders: &[CommandSender]) {
    for sender in senders {
        sender.send(Command::Stop);
    }
}

impl Replica {
    fn spawn(
        parts: EngineCoreParts,
        sender: CommandSender,
        commands: mpsc::Receiver<Command>,
        stop_all: StopAllOnDrop,
    ) -> Result<Self> {
        let status = SharedStatus::default();
        let core = EngineCore::new(parts, sender, status.clone())?;
        let run = move || {
            // Locals drop in reverse order, so the core ends before the other replicas are stopped.
            let _stop_all = stop_all;
            let commands = commands;
            let mut core = core;
            if let Err(error) = run_busy_loop(&mut core, &commands)
                && error.code != cluster::REPORTED
            {
                tracing::error!("{error}");
            }
        };
        let thread = std::thread::Builder::new()
            .name("engine".into())
            .spawn(run)
            .map_err(|cause| {
                error!(
                    "out-of-threads",
                    "cannot start the engine's thread: {cause}"
                )
            })?;
        Ok(Self {
            thread,
            status,
            load: LoadToken::default(),
        })
    }

    fn num_unfinished_requests(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

impl Replicas {
    pub fn spawn(cores: Vec<EngineCoreParts>) -> Result<Self> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            cores.iter().map(|_| CommandSender::channel()).unzip();
        let mut spawned = Self {
            replicas: Vec::new(),
            senders: senders.into(),
        };
        for (rank, (parts, commands)) in cores.into_iter().zip(receivers).enumerate() {
            let sender = spawned.senders[rank].clone();
            let stop_all = StopAllOnDrop(spawned.senders.clone());
            spawned
                .replicas
                .push(Replica::spawn(parts, sender, commands, stop_all)?);
        }
        Ok(spawned)
    }

    pub fn are_running(&self) -> bool {
        self.replicas
            .iter()
            .all(|replica| !replica.thread.is_finished())
    }

    pub fn statuses(&self) -> impl Iterator<Item = CoreStatus> {
        self.replicas.iter().map(|replica| replica.status.get())
    }

    /// The data-parallel rank for a request, and the token that counts it in that rank's load.
    pub fn assign(&self, request: &Request) -> (usize, LoadToken) {
        let rank = match request.params.data_parallel_rank {
            // Expert parallelism may have merged the replicas that the client counts.
            Some(rank) => rank % self.replicas.len(),
            None => self.balance(&request.prompt.tokens),
        };
        (rank, self.replicas[rank].load.clone())
    }

    fn balance(&self, prompt: &[u32]) -> usize {
        let num_blocks = (prompt.len() / BLOCK_TOKENS).min(AFFINITY_BLOCKS);
        let prefix = &prompt[..num_blocks * BLOCK_TOKENS];
        let prefix_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(prefix);
        let preferred = prefix_hash as usize % self.replicas.len();

        let load = |rank: usize| self.replicas[rank].num_unfinished_requests();
        let least_loaded = (0..self.replicas.len())
            .min_by_key(|&rank| load(rank))
            .unwrap_or(preferred);
        if load(preferred) <= load(least_loaded) * 9 / 8 {
            preferred
        } else {
            least_loaded
        }
    }
}

impl Drop for Replicas {
    fn drop(&mut self) {
        stop_all(&self.senders);
        for replica in self.replicas.drain(..) {
            _ = replica.thread.join();
        }
    }
}
