//! Runs a step on every rank. The first runs on the engine's thread; the others follow, on threads
//! or in other processes.

mod shard;
pub mod wire;

use std::sync::Arc;
use std::thread::JoinHandle;

use cluster::{Channel, ENDED, Post};
use models::{Patches, Stage};
use ops::{Backend, Batch, Error, Result, SamplerOutput, SamplingMetadata, error};
pub use shard::{Seat, Shard};
use wire::{Work, decode, encode};

/// How steps may overlap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// The next step may be submitted while one runs, with [`ops::PENDING`] tokens.
    Ahead,
    /// This many may be on their way, with other tokens each.
    Stages(usize),
}

pub trait Execute: Send {
    /// Called once, on the thread that will execute.
    fn enter(&self);

    fn overlap(&self) -> Overlap;

    /// Begins to run the batch, and to apply one pick to the logits of each of `rows`.
    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[SamplingMetadata]) -> Result<()>;

    /// Waits for the oldest step.
    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>>;

    /// Runs a batch on a model that pools, and gives the states of `rows`. No step may be in
    /// flight.
    fn states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>>;
    /// Runs one of the tower's stages on an image. No step may be in flight.
    fn look(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()>;

    /// For the only rank of a process that is not the first.
    fn follow(&mut self) -> Result<()>;
}

/// The fields are dropped in this order, so that no rank waits for one that has gone.
pub struct Ranks<B: Backend> {
    _guard: EndOnDrop,
    pub first: Shard<B>,
    followers: Vec<JoinOnDrop>,
}

struct EndOnDrop(Arc<dyn Post>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.fail(if std::thread::panicking() {
            error!("internal", "a rank has panicked; please report it")
        } else {
            Error::new(ENDED, "")
        });
    }
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

/// Loads each seat's shard on a thread of its own. The first to fail ends the others.
pub fn load_shards<B: Backend + Send>(
    seats: &[Seat],
    load: impl Fn(&Seat) -> Result<Shard<B>> + Sync,
) -> Result<Vec<Shard<B>>> {
    let load = &|seat: &Seat| load(seat).map_err(|error| seat.post.fail(error));
    std::thread::scope(|scope| {
        let loaders: Vec<_> = seats
            .iter()
            .map(|seat| scope.spawn(move || load(seat)))
            .collect();
        loaders
            .into_iter()
            .map(|loader| {
                loader
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    })
}

impl<B: Backend + Send + 'static> Ranks<B> {
    /// `shards` are those of this process.
    pub fn start(mut shards: Vec<Shard<B>>) -> Result<Self> {
        let first = shards.remove(0);
        let mut ranks = Self {
            _guard: EndOnDrop(first.seat.post.clone()),
            first,
            followers: Vec::new(),
        };
        for mut shard in shards {
            let index = shard.seat.index();
            let thread = std::thread::Builder::new()
                .name(format!("rank-{index}"))
                .spawn(move || {
                    let guard = EndOnDrop(shard.seat.post.clone());
                    shard.follow().map_err(|error| guard.0.fail(error)).ok();
                });
            let thread = thread
                .map_err(|cause| error!("out-of-threads", "cannot start rank {index}: {cause}"))?;
            ranks.followers.push(JoinOnDrop(Some(thread)));
        }
        Ok(ranks)
    }

    /// Runs the work on the first `count` ranks.
    fn run(&mut self, work: Work, count: usize, picks: &[SamplingMetadata]) -> Result<()> {
        let post = self.first.seat.post.clone();
        if count > 1 {
            let message = encode(&work);
            (1..count).for_each(|rank| post.send(rank, Channel::Work, message.clone()));
        }
        self.watched(|first| first.submit(&work, picks))
    }

    fn watched<T>(&mut self, work: impl FnOnce(&mut Shard<B>) -> Result<T>) -> Result<T> {
        self.first.seat.post.set_in_step(true);
        let outcome = work(&mut self.first);
        self.first.seat.post.set_in_step(false);
        outcome.map_err(|error| self.first.seat.post.fail(error))
    }

    fn collect_own(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        self.watched(|first| first.backend.collect())
    }
}

impl<B: Backend + Send + 'static> Execute for Ranks<B> {
    fn enter(&self) {
        cpu::pin_thread(&self.first.cpus);
    }

    fn overlap(&self) -> Overlap {
        match self.first.seat.stage().count {
            1 if B::STEPS_IN_FLIGHT == 1 => Overlap::None,
            1 => Overlap::Ahead,
            stages => Overlap::Stages(stages),
        }
    }

    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[SamplingMetadata]) -> Result<()> {
        let sampler = self.first.seat.sampler();
        let post = &self.first.seat.post;
        if sampler > 0 {
            post.send(sampler, Channel::Picks, encode(picks));
        }
        self.run(Work::Step(batch, rows), post.rank().count, picks)
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        match (self.collect_own()?, self.first.seat.sampler()) {
            (own, 0) => Ok(own),
            (_, sampler) => decode(&self.first.seat.post.receive(sampler, Channel::Picks)?),
        }
    }

    fn states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>> {
        self.run(Work::Pool(batch, rows), self.first.seat.width, &[])?;
        self.collect_own()
            .map(|_| std::mem::take(&mut self.first.states))
    }

    fn look(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()> {
        let is_new = self
            .first
            .image
            .as_ref()
            .is_none_or(|last| !Arc::ptr_eq(last, &patches));
        self.run(
            Work::Look(is_new.then_some(patches), stage),
            self.first.seat.width,
            &[],
        )?;
        self.collect_own().map(drop)
    }

    fn follow(&mut self) -> Result<()> {
        self.watched(Shard::follow)
    }
}
