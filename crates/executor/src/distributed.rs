//! The distributed executor. The driver (rank 0) runs on the engine's thread, and sends each step
//! to the workers, which are threads or other processes.

use std::sync::Arc;
use std::thread::JoinHandle;

use cluster::{Channel, ENDED, Transport};
use models::{EncoderStage, Patches};
use ops::{Backend, Batch, Error, Result, SamplerOutput, SamplingMetadata, error};

use crate::messages::{Work, decode, encode};
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;
use crate::{AdapterFile, Executor, Overlap};

/// The fields are dropped in this order, so that no rank waits for one that has gone.
pub struct DistributedExecutor<B: Backend> {
    _guard: ShutdownOnDrop,
    pub driver: ModelRunner<B>,
    workers: Vec<JoinOnDrop>,
}

struct ShutdownOnDrop(Arc<dyn Transport>);

impl Drop for ShutdownOnDrop {
    fn drop(&mut self) {
        let error = if std::thread::panicking() {
            error!("internal", "a rank has panicked; please report it")
        } else {
            Error::new(ENDED, "")
        };
        self.0.fail(error);
    }
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.join().ok();
        }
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
        let driver = runners.remove(0);
        let mut executor = Self {
            _guard: ShutdownOnDrop(driver.parallel.transport.clone()),
            driver,
            workers: Vec::new(),
        };
        for mut runner in runners {
            let rank = runner.parallel.rank();
            let run = move || {
                let _guard = ShutdownOnDrop(runner.parallel.transport.clone());
                if let Err(error) = runner.run_worker_loop() {
                    runner.parallel.transport.fail(error);
                }
            };
            let thread = std::thread::Builder::new()
                .name(format!("rank-{rank}"))
                .spawn(run)
                .map_err(|cause| error!("out-of-threads", "cannot start rank {rank}: {cause}"))?;
            executor.workers.push(JoinOnDrop(Some(thread)));
        }
        Ok(executor)
    }

    /// Starts the work on the first `num_ranks` ranks.
    fn dispatch(
        &mut self,
        work: Work,
        num_ranks: usize,
        sampling: &[SamplingMetadata],
    ) -> Result<()> {
        if num_ranks > 1 {
            let message = encode(&work);
            let transport = &self.driver.parallel.transport;
            for rank in 1..num_ranks {
                transport.send(rank, Channel::Work, message.clone());
            }
        }
        self.with_watchdog(|driver| driver.execute_model(&work, sampling))
    }

    /// Runs `work` under the stall timeout. Its failure ends all ranks.
    fn with_watchdog<T>(
        &mut self,
        work: impl FnOnce(&mut ModelRunner<B>) -> Result<T>,
    ) -> Result<T> {
        self.driver.parallel.transport.set_in_step(true);
        let result = work(&mut self.driver);
        self.driver.parallel.transport.set_in_step(false);
        result.map_err(|error| self.driver.parallel.transport.fail(error))
    }

    fn collect_driver(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        self.with_watchdog(|driver| driver.backend.collect())
    }
}

impl<B: Backend + Send + 'static> Executor for DistributedExecutor<B> {
    fn pin_thread(&self) {
        cpu::pin_thread(&self.driver.cpus);
    }

    fn overlap(&self) -> Overlap {
        match self.driver.parallel.pp_rank().count {
            1 if B::STEPS_IN_FLIGHT == 1 => Overlap::None,
            1 => Overlap::Async,
            pp_size => Overlap::Pipeline(pp_size),
        }
    }

    fn submit(
        &mut self,
        batch: Batch,
        rows: Vec<u32>,
        sampling: &[SamplingMetadata],
    ) -> Result<()> {
        let parallel = &self.driver.parallel;
        let output_rank = parallel.output_rank();
        if output_rank > 0 {
            parallel
                .transport
                .send(output_rank, Channel::Sampling, encode(sampling));
        }
        self.dispatch(
            Work::Generate { batch, rows },
            parallel.world_size(),
            sampling,
        )
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        let outputs = self.collect_driver()?;
        let parallel = &self.driver.parallel;
        match parallel.output_rank() {
            0 => Ok(outputs),
            rank => decode(&parallel.transport.receive(rank, Channel::Sampling)?),
        }
    }

    fn hidden_states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>> {
        self.dispatch(
            Work::Pool { batch, rows },
            self.driver.parallel.tp_size,
            &[],
        )?;
        self.collect_driver()?;
        Ok(std::mem::take(&mut self.driver.hidden_states))
    }

    fn encode_image(&mut self, patches: Arc<Patches>, stage: EncoderStage) -> Result<()> {
        let current = self.driver.image.as_ref();
        let is_new = current.is_none_or(|current| !Arc::ptr_eq(current, &patches));
        let work = Work::EncodeImage {
            patches: is_new.then_some(patches),
            stage,
        };
        self.dispatch(work, self.driver.parallel.tp_size, &[])?;
        self.collect_driver()?;
        Ok(())
    }

    fn load_lora(&mut self, slot: usize, adapter: &AdapterFile, layer: usize) -> Result<()> {
        let is_first = layer == 0;
        self.with_watchdog(|driver| {
            let bytes = adapter.read_layer(layer)?;
            let transport = driver.parallel.transport.clone();
            let mut workers = 1..driver.parallel.world_size();
            for rank in workers.clone() {
                transport.send(
                    rank,
                    Channel::Work,
                    encode(&Work::LoadLora { slot, is_first }),
                );
                transport.send(rank, Channel::Work, bytes.clone());
            }
            driver.load_lora_layer(slot, is_first, &bytes)?;
            // Otherwise layers would pile up in the channels.
            workers.try_for_each(|rank| transport.receive(rank, Channel::Sampling).map(drop))
        })
    }

    fn run_worker_loop(&mut self) -> Result<()> {
        self.with_watchdog(ModelRunner::run_worker_loop)
    }
}
