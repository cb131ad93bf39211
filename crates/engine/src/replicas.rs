//! The engine's loops, one for each replica, and which of them gets a request.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;

use ops::{BLOCK_TOKENS, Result, error};

use crate::Request;
use crate::run_loop::{Command, RunLoop, Status};

/// Requests that begin with the same blocks, up to this many, go to the same replica while that is
/// not much busier.
const PREFIX_BLOCKS: usize = 4;

/// Each of a replica's open requests holds one, so their count is its load.
pub type Load = Arc<()>;

pub struct Replica {
    thread: Option<JoinHandle<()>>,
    status: Arc<Mutex<Status>>,
    load: Load,
}

pub struct Replicas {
    pub all: Vec<Replica>,
    pub inboxes: Arc<[mpsc::Sender<Command>]>,
}

/// When one loop ends, they all do.
struct StopOnDrop(Arc<[mpsc::Sender<Command>]>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|inbox| drop(inbox.send(Command::Stop)));
    }
}

impl Replica {
    pub fn is_running(&self) -> bool {
        self.thread
            .as_ref()
            .is_some_and(|thread| !thread.is_finished())
    }

    pub fn status(&self) -> Status {
        *self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn load(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

impl Replicas {
    pub fn spawn(run_loops: Vec<RunLoop>) -> Result<Self> {
        let inboxes = run_loops
            .iter()
            .map(|run_loop| run_loop.inbox.clone())
            .collect();
        let mut replicas = Self {
            all: Vec::new(),
            inboxes,
        };
        for run_loop in run_loops {
            let status = run_loop.status.clone();
            let guard = StopOnDrop(replicas.inboxes.clone());
            let thread = std::thread::Builder::new()
                .name("engine".into())
                .spawn(move || {
                    let _guard = guard;
                    run_loop.run();
                });
            let thread = thread.map_err(|cause| {
                error!(
                    "out-of-threads",
                    "cannot start the engine's thread: {cause}"
                )
            })?;
            replicas.all.push(Replica {
                thread: Some(thread),
                status,
                load: Load::default(),
            });
        }
        Ok(replicas)
    }

    /// The replica for a request, and its part of that one's load.
    pub fn choose(&self, request: &Request) -> (usize, Load) {
        let tokens = &request.prompt.tokens;
        let load = |index: usize| self.all[index].load();
        let prefix = &tokens[..(tokens.len() / BLOCK_TOKENS).min(PREFIX_BLOCKS) * BLOCK_TOKENS];
        let home =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(prefix) as usize % self.all.len();
        let idlest = (0..self.all.len())
            .min_by_key(|&index| load(index))
            .unwrap_or(home);
        let index = request
            .rules
            .replica
            .unwrap_or(if load(home) <= load(idlest) * 9 / 8 {
                home
            } else {
                idlest
            });
        (index, self.all[index].load.clone())
    }
}

impl Drop for Replicas {
    fn drop(&mut self) {
        drop(StopOnDrop(self.inboxes.clone()));
        self.all
            .iter_mut()
            .for_each(|replica| drop(replica.thread.take().map(JoinHandle::join)));
    }
}
