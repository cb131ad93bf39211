//! The distributed executor. The driver (rank 0) runs on the engine's thread, and sends each step
//! to the workers, which are threads or other processes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use cluster::{Channel, ENDED, Transport};
use models::{DraftPass, EncoderStage, Patches};
use ops::{Backend, Batch, Error, Result, SamplerOutput, SamplingMetadata, error};

use crate::messages::{Work, decode, encode};
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;
use crate::{AdapterFile, BlockShards, Executor, Overlap};

/// The fields are dropped in this order, so that no rank waits for one that has gone.
pub struct DistributedExecutor<B: Backend> {
    _guard: ShutdownOnDrop,
    pub driver: ModelRunner<B>,
    workers: Vec<JoinOnDrop>,
    /// The copies that `read_blocks` has started, each with the shards that have arrived.
    block_copies: VecDeque<BlockShards>,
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
            block_copies: VecDeque::new(),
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
        self.send_to_workers(&work, num_ranks);
        self.with_watchdog(|driver| driver.execute_model(&work, sampling))
    }

    fn send_to_workers(&self, work: &Work, num_ranks: usize) {
        if num_ranks > 1 {
            let message = encode(work);
            let transport = &self.driver.parallel.transport;
            for rank in 1..num_ranks {
                transport.send(rank, Channel::Work, message.clone());
            }
        }
    }

    /// Receives the workers' shards of the copy at `index`. Returns whether it has them all.
    fn receive_shards(&mut self, index: usize, should_wait: bool) -> Result<bool> {
        let Some(shards) = self.block_copies.get_mut(index) else {
            return Ok(false);
        };
        let parallel = &self.driver.parallel;
        let timeout = if should_wait {
            Duration::MAX
        } else {
            Duration::ZERO
        };
        for rank in shards.len()..parallel.world_size() {
            match parallel
                .transport
                .receive_timeout(rank, Channel::Blocks, timeout)?
            {
                Some(shard) => shards.push(shard),
                None => return Ok(false),
            }
        }
        Ok(true)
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

    fn draft(
        &mut self,
        pass: DraftPass,
        sampling: &[SamplingMetadata],
    ) -> Result<Vec<Option<SamplerOutput>>> {
        self.dispatch(Work::Draft(pass), self.driver.parallel.tp_size, sampling)?;
        self.collect_driver()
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

    fn read_blocks(&mut self, blocks: Vec<u32>) -> Result<()> {
        let world_size = self.driver.parallel.world_size();
        self.send_to_workers(&Work::ReadBlocks(blocks.clone()), world_size);
        let shard =
            self.with_watchdog(|driver| driver.backend.read_blocks(&driver.kv_cache, &blocks))?;
        self.block_copies.push_back(vec![shard]);
        Ok(())
    }

    fn collect_blocks(&mut self, should_wait: bool) -> Result<Option<BlockShards>> {
        if self.receive_shards(0, should_wait)? {
            Ok(self.block_copies.pop_front())
        } else {
            Ok(None)
        }
    }

    fn write_blocks(&mut self, blocks: Vec<u32>, mut shards: BlockShards) -> Result<()> {
        let transport = self.driver.parallel.transport.clone();
        let world_size = shards.len();
        self.send_to_workers(&Work::WriteBlocks(blocks.clone()), world_size);
        for (shard, rank) in shards.drain(1..).zip(1..) {
            transport.send(rank, Channel::Blocks, shard);
        }
        self.with_watchdog(|driver| {
            let cache = &mut driver.kv_cache;
            driver.backend.write_blocks(cache, &blocks, &shards[0])
        })?;
        // Waiting for the replies keeps shards from piling up at a busy worker. Those to earlier
        // reads come first.
        for index in 0..self.block_copies.len() {
            self.receive_shards(index, true)?;
        }
        for rank in 1..world_size {
            transport.receive(rank, Channel::Blocks)?;
        }
        Ok(())
    }

    fn run_worker_loop(&mut self) -> Result<()> {
        self.with_watchdog(ModelRunner::run_worker_loop)
    }
}
