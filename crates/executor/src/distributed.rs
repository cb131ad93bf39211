//! Runs a step on every rank. The first runs on the engine's thread; the others follow, on threads
//! or in other processes.

use std::sync::Arc;
use std::thread::JoinHandle;

use cluster::{Channel, ENDED, Transport};
use models::{Patches, Stage};
use ops::{Backend, Batch, Error, Result, SamplerOutput, SamplingMetadata, error};

use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;
use crate::wire::{Work, decode, encode};
use crate::{Executor, Overlap};

/// The fields are dropped in this order, so that no rank waits for one that has gone.
pub struct DistributedExecutor<B: Backend> {
    _guard: EndOnDrop,
    pub first: ModelRunner<B>,
    followers: Vec<JoinOnDrop>,
}

struct EndOnDrop(Arc<dyn Transport>);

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

/// Loads each rank's runner on a thread of its own. The first to fail ends the others.
pub fn load_runners<B: Backend + Send>(
    parallel_states: &[ParallelState],
    load: impl Fn(&ParallelState) -> Result<ModelRunner<B>> + Sync,
) -> Result<Vec<ModelRunner<B>>> {
    let load =
        &|parallel: &ParallelState| load(parallel).map_err(|error| parallel.transport.fail(error));
    std::thread::scope(|scope| {
        let loaders: Vec<_> = parallel_states
            .iter()
            .map(|parallel| scope.spawn(move || load(parallel)))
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

impl<B: Backend + Send + 'static> DistributedExecutor<B> {
    /// `runners` are those of this process.
    pub fn start(mut runners: Vec<ModelRunner<B>>) -> Result<Self> {
        let first = runners.remove(0);
        let mut ranks = Self {
            _guard: EndOnDrop(first.parallel.transport.clone()),
            first,
            followers: Vec::new(),
        };
        for mut runner in runners {
            let index = runner.parallel.index();
            let thread = std::thread::Builder::new()
                .name(format!("rank-{index}"))
                .spawn(move || {
                    let guard = EndOnDrop(runner.parallel.transport.clone());
                    runner.follow().map_err(|error| guard.0.fail(error)).ok();
                });
            let thread = thread
                .map_err(|cause| error!("out-of-threads", "cannot start rank {index}: {cause}"))?;
            ranks.followers.push(JoinOnDrop(Some(thread)));
        }
        Ok(ranks)
    }

    /// Runs the work on the first `count` ranks.
    fn run(&mut self, work: Work, count: usize, picks: &[SamplingMetadata]) -> Result<()> {
        let transport = self.first.parallel.transport.clone();
        if count > 1 {
            let message = encode(&work);
            (1..count).for_each(|rank| transport.send(rank, Channel::Work, message.clone()));
        }
        self.watched(|first| first.submit(&work, picks))
    }

    fn watched<T>(&mut self, work: impl FnOnce(&mut ModelRunner<B>) -> Result<T>) -> Result<T> {
        self.first.parallel.transport.set_in_step(true);
        let outcome = work(&mut self.first);
        self.first.parallel.transport.set_in_step(false);
        outcome.map_err(|error| self.first.parallel.transport.fail(error))
    }

    fn collect_own(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        self.watched(|first| first.backend.collect())
    }
}

impl<B: Backend + Send + 'static> Executor for DistributedExecutor<B> {
    fn pin_thread(&self) {
        cpu::pin_thread(&self.first.cpus);
    }

    fn overlap(&self) -> Overlap {
        match self.first.parallel.stage().count {
            1 if B::STEPS_IN_FLIGHT == 1 => Overlap::None,
            1 => Overlap::Async,
            stages => Overlap::Pipeline(stages),
        }
    }

    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[SamplingMetadata]) -> Result<()> {
        let sampler = self.first.parallel.sampler();
        let transport = &self.first.parallel.transport;
        if sampler > 0 {
            transport.send(sampler, Channel::Picks, encode(picks));
        }
        self.run(Work::Step(batch, rows), transport.rank().count, picks)
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        match (self.collect_own()?, self.first.parallel.sampler()) {
            (own, 0) => Ok(own),
            (_, sampler) => decode(
                &self
                    .first
                    .parallel
                    .transport
                    .receive(sampler, Channel::Picks)?,
            ),
        }
    }

    fn hidden_states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>> {
        self.run(Work::Pool(batch, rows), self.first.parallel.tp_size, &[])?;
        self.collect_own()
            .map(|_| std::mem::take(&mut self.first.states))
    }

    fn encode_image(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()> {
        let is_new = self
            .first
            .image
            .as_ref()
            .is_none_or(|last| !Arc::ptr_eq(last, &patches));
        self.run(
            Work::EncodeImage(is_new.then_some(patches), stage),
            self.first.parallel.tp_size,
            &[],
        )?;
        self.collect_own().map(drop)
    }

    fn follow(&mut self) -> Result<()> {
        self.watched(ModelRunner::follow)
    }
}
