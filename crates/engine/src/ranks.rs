//! Runs a step on every rank. The first runs on the engine's thread and samples; the others follow on their own.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use cpu::{Cpu, Peers};
use models::{Network, Patches, Stage};
use ops::{Backend, Batch, Device, Pick, Picked, Result, error};

pub trait Execute: Send {
    /// Called once, on the thread that will execute.
    fn enter(&self);

    /// Runs the batch, and applies one pick to the logits of each of `rows`.
    fn execute(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Vec<Option<Picked>>;

    /// Runs one of the tower's stages on a picture.
    fn look(&mut self, patches: Arc<Patches>, stage: Stage);
}

/// One device and its share of the model.
pub struct Shard {
    pub backend: Cpu,
    pub network: Network<Cpu>,
    pub cache: <Cpu as Device>::Cache,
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

pub struct Ranks {
    leader: Shard,
    followers: Vec<(mpsc::Sender<Arc<Work>>, JoinHandle<()>)>,
    peers: AbandonOnDrop,
}

/// However a rank's thread ends, the others must not wait for it.
struct AbandonOnDrop(Option<Arc<Peers>>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|peers| peers.abandon());
    }
}

impl Shard {
    /// Samples only if it is given picks.
    fn run(&mut self, work: &Work, picks: &[Pick]) -> Vec<Option<Picked>> {
        let Self { backend, network, cache, .. } = self;
        let (batch, rows) = match work {
            Work::Step(batch, rows) => (batch, rows),
            Work::Look(patches, stage) => {
                network.look(backend, patches, *stage);
                return Vec::new();
            }
        };
        network.embed(backend, batch);
        network.layers(backend, batch, cache, 0..self.layers, Some(rows));
        let (mut picked, mut picks) = (Vec::with_capacity(picks.len()), picks.chunks(self.logit_rows));
        for first in (0..rows.len()).step_by(self.logit_rows) {
            let logits = network.head(backend, first..rows.len().min(first + self.logit_rows));
            if let Some(picks) = picks.next() {
                picked.extend(backend.sample(logits, picks));
            }
        }
        picked
    }
}

impl Ranks {
    pub fn start(mut shards: Vec<Shard>, peers: Option<Arc<Peers>>) -> Result<Self> {
        let mut ranks = Self { leader: shards.remove(0), followers: Vec::new(), peers: AbandonOnDrop(peers.clone()) };
        for (mut shard, index) in shards.into_iter().zip(1..) {
            let ((sender, inbox), guard) = (mpsc::channel::<Arc<Work>>(), AbandonOnDrop(peers.clone()));
            let thread = std::thread::Builder::new().name(format!("rank-{index}")).spawn(move || {
                let _guard = guard;
                cpu::pin_thread(&shard.cpus);
                inbox.iter().for_each(|work| drop(shard.run(&work, &[])));
            });
            ranks.followers.push((
                sender,
                thread.map_err(|cause| error!("out-of-threads", "cannot start rank {index}: {cause}"))?,
            ));
        }
        Ok(ranks)
    }

    /// Runs on the threads of the other's first rank, where two sets would wait for each other's cores.
    pub fn take_turns_with(&mut self, other: &Self) {
        self.leader.backend.use_threads_of(&other.leader.backend);
    }

    fn run(&mut self, work: Work, picks: &[Pick]) -> Vec<Option<Picked>> {
        let work = Arc::new(work);
        self.followers.iter().for_each(|(follower, _)| drop(follower.send(work.clone())));
        let picked = self.leader.run(&work, picks);
        if self.peers.0.as_ref().is_some_and(|peers| peers.is_abandoned()) {
            // The rank that failed has said why, so this ends the engine without a second message.
            std::panic::resume_unwind(Box::new(()));
        }
        picked
    }
}

impl Execute for Ranks {
    fn enter(&self) {
        cpu::pin_thread(&self.leader.cpus);
    }

    fn execute(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Vec<Option<Picked>> {
        self.run(Work::Step(batch, rows), picks)
    }

    fn look(&mut self, patches: Arc<Patches>, stage: Stage) {
        self.run(Work::Look(patches, stage), &[]);
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.peers = AbandonOnDrop(None);
        for (sender, thread) in self.followers.drain(..) {
            drop(sender);
            thread.join().ok();
        }
    }
}
