//! Runs a step on every rank. The first runs on the engine's thread and samples; the others follow on their own.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use models::{Network, Patches, Stage};
use ops::{Backend, Batch, Failure, Pick, Picked, Result, error};

/// After this long with no new step, a follower waits for its last, to learn whether that failed.
const LULL: Duration = Duration::from_millis(100);

pub trait Execute: Send {
    /// Called once, on the thread that will execute.
    fn enter(&self);

    /// See [`Backend::STEPS_IN_FLIGHT`].
    fn steps_in_flight(&self) -> usize;

    /// Begins to run the batch, and to apply one pick to the logits of each of `rows`.
    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Result<()>;

    /// Waits for the oldest step.
    fn collect(&mut self) -> Result<Vec<Option<Picked>>>;

    /// Runs one of the tower's stages on a picture. No step may be in flight.
    fn look(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()>;
}

/// One device and its share of the model.
pub struct Shard<B: Backend> {
    pub backend: B,
    pub network: Network<B>,
    pub cache: B::Cache,
    pub layers: usize,
    pub logit_rows: usize,
    /// The CPUs that it keeps to, or none for any.
    pub cpus: Vec<usize>,
}

enum Work {
    /// With the rows whose logits are wanted.
    Step(Batch, Vec<u32>),
    Look(Arc<Patches>, Stage),
}

/// The fields are dropped in this order, so that no rank waits for one that has gone.
pub struct Ranks<B: Backend> {
    _guard: FailOnDrop,
    inboxes: Vec<mpsc::Sender<Arc<Work>>>,
    pub leader: Shard<B>,
    followers: Vec<JoinOnDrop>,
}

struct FailOnDrop(Arc<Failure>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.report(error!("engine-stopped", "a rank has ended"));
    }
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl<B: Backend> Shard<B> {
    /// Samples only if it is given picks.
    fn submit(&mut self, work: &Work, picks: &[Pick]) -> Result<()> {
        let Self { backend, network, cache, .. } = self;
        match work {
            Work::Look(patches, stage) => network.look(backend, patches, *stage),
            Work::Step(batch, rows) => {
                network.embed(backend, batch);
                network.layers(backend, batch, cache, 0..self.layers, Some(rows));
                let mut picks = picks.chunks(self.logit_rows);
                for first in (0..rows.len()).step_by(self.logit_rows) {
                    let logits = network.head(backend, first..rows.len().min(first + self.logit_rows));
                    backend.sample(logits, picks.next().unwrap_or_default());
                }
            }
        }
        backend.submit()
    }

    fn follow(&mut self, inbox: &mpsc::Receiver<Arc<Work>>) -> Result<()> {
        cpu::pin_thread(&self.cpus);
        let mut in_flight = 0;
        loop {
            let work = if in_flight == 0 { inbox.recv().map_err(Into::into) } else { inbox.recv_timeout(LULL) };
            let kept = match work {
                Ok(work) => {
                    self.submit(&work, &[])?;
                    in_flight += 1;
                    B::STEPS_IN_FLIGHT - 1
                }
                Err(mpsc::RecvTimeoutError::Timeout) => 0,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
            };
            while in_flight > kept {
                self.backend.collect()?;
                in_flight -= 1;
            }
        }
    }
}

impl<B: Backend + Send + 'static> Ranks<B> {
    /// Loads each rank on a thread of its own. The first to fail ends the others.
    pub fn start(
        count: usize,
        failure: &Arc<Failure>,
        load: impl Fn(usize) -> Result<Shard<B>> + Sync,
    ) -> Result<Self> {
        let load = &|index| load(index).map_err(|error| failure.report(error));
        let shards: Result<Vec<_>> = std::thread::scope(|scope| {
            let loaders: Vec<_> = (0..count).map(|index| scope.spawn(move || load(index))).collect();
            loaders
                .into_iter()
                .map(|loader| loader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        let mut shards = shards?;
        let (guard, leader) = (FailOnDrop(failure.clone()), shards.remove(0));
        let mut ranks = Self { _guard: guard, inboxes: Vec::new(), leader, followers: Vec::new() };
        for (mut shard, index) in shards.into_iter().zip(1..) {
            let ((sender, inbox), failure) = (mpsc::channel(), failure.clone());
            let thread = std::thread::Builder::new().name(format!("rank-{index}")).spawn(move || {
                let guard = FailOnDrop(failure);
                shard.follow(&inbox).map_err(|error| guard.0.report(error)).ok();
            });
            let thread = thread.map_err(|cause| error!("out-of-threads", "cannot start rank {index}: {cause}"))?;
            ranks.inboxes.push(sender);
            ranks.followers.push(JoinOnDrop(Some(thread)));
        }
        Ok(ranks)
    }

    fn run(&mut self, work: Work, picks: &[Pick]) -> Result<()> {
        let work = Arc::new(work);
        self.inboxes.iter().for_each(|inbox| drop(inbox.send(work.clone())));
        self.leader.submit(&work, picks)
    }
}

impl<B: Backend + Send + 'static> Execute for Ranks<B> {
    fn enter(&self) {
        cpu::pin_thread(&self.leader.cpus);
    }

    fn steps_in_flight(&self) -> usize {
        B::STEPS_IN_FLIGHT
    }

    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Result<()> {
        self.run(Work::Step(batch, rows), picks)
    }

    fn collect(&mut self) -> Result<Vec<Option<Picked>>> {
        self.leader.backend.collect()
    }

    fn look(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()> {
        self.run(Work::Look(patches, stage), &[]).and_then(|()| self.collect()).map(drop)
    }
}
