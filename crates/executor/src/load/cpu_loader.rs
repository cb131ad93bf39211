//! Loads onto the CPU: each rank packs its shard, or restores it from the weight cache.

use std::sync::Arc;

use config::Options;
use cpu::{AllGatherBuffers, Arena, Cpu, CpuSettings, NumaNode, Peers, Topology};
use ops::{Rank, Result};
use plan::{Model, PlanReport};
use weight_cache::Access;

use super::cache_key;
use super::placement::Placement;
use crate::distributed::{DistributedExecutor, load_runners};
use crate::lora::cpu_slots;
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;

/// Less than this packs in a few milliseconds, unless it is quantized on load.
const MIN_CACHED_BYTES: u64 = 16 << 20;

struct CpuLoader<'a> {
    model: &'a Model,
    options: &'a Options,
    report: &'a PlanReport,
}

/// Returns an executor for each replica. Replicas share their weights.
pub fn load(
    model: &Model,
    options: &Options,
    report: &PlanReport,
) -> Result<Vec<DistributedExecutor<Cpu>>> {
    let loader = CpuLoader {
        model,
        options,
        report,
    };
    let numa_nodes = Topology::of_this_thread().numa_nodes();
    let mut replicas = Vec::new();
    let mut weights = Vec::new();
    for dp_rank in 0..report.config.parallel.data_parallel_size {
        let runners = loader.load_replica(dp_rank, &numa_nodes, &weights)?;
        weights = runners
            .iter()
            .map(|runner| runner.backend.weights().share())
            .collect();
        replicas.push(DistributedExecutor::start(runners)?);
    }
    Ok(replicas)
}

impl CpuLoader<'_> {
    /// `weights` has each rank's packed weights, once another replica has loaded them.
    fn load_replica(
        &self,
        dp_rank: usize,
        numa_nodes: &[NumaNode],
        weights: &[Arena],
    ) -> Result<Vec<ModelRunner<Cpu>>> {
        let config = &self.report.config;
        let parallel_states = super::parallel_states(&config.parallel);
        let tp_size = config.parallel.tensor_parallel_size;
        // Ranks in one process all-gather through shared memory, of which each stage has its own.
        let mut tables = Vec::new();
        if parallel_states.len() > 1 && tp_size > 1 {
            for rank in self.report.plan.ranks.iter().step_by(tp_size) {
                tables.push(Arc::new(AllGatherBuffers::new(rank.largest_tensor)?));
            }
        }
        load_runners(&parallel_states, |parallel| {
            let local_rank = Rank {
                index: dp_rank * parallel_states.len() + parallel.rank()
                    - parallel_states[0].rank(),
                count: config.parallel.num_local_ranks(),
            };
            let placement = Placement::new(local_rank, parallel_states.len(), numa_nodes);
            placement.before_load();
            let peers = parallel.tp_group().map(|link| Peers {
                group: link,
                buffers: tables.get(parallel.pp_rank().index).cloned(),
            });
            let settings = CpuSettings {
                level: config.cpu_level,
                threads: config.threads_per_rank,
                peers,
            };
            let mut runner = match weights.get(parallel.rank()) {
                Some(arena) => self.load_into(arena.share(), settings, parallel)?,
                None => self.load_through_cache(settings, parallel)?,
            };
            placement.after_load(&mut runner.backend)?;
            let lora_slots = cpu_slots(
                config.cpu_level,
                self.model.architecture.lora_slots.count,
                self.report.plan.ranks[parallel.rank()].lora_slot_bytes,
            )?;
            Ok(ModelRunner {
                cpus: placement.cpus,
                lora_slots,
                ..runner
            })
        })
    }

    fn load_into(
        &self,
        arena: Arena,
        settings: CpuSettings,
        parallel: &ParallelState,
    ) -> Result<ModelRunner<Cpu>> {
        super::load_runner(
            Cpu::new(settings, arena)?,
            parallel,
            self.model,
            self.report,
        )
    }

    fn load_through_cache(
        &self,
        settings: CpuSettings,
        parallel: &ParallelState,
    ) -> Result<ModelRunner<Cpu>> {
        let Self {
            model,
            options,
            report,
        } = *self;
        let config = &report.config;
        let rank = parallel.transport.rank();
        let sizes: Vec<_> = report
            .plan
            .ranks
            .iter()
            .map(|rank| rank.packed_bytes)
            .collect();
        let is_mapped = report.is_mapped();
        let is_costly = config.quantization.is_some() || is_mapped;
        if (is_costly || sizes.iter().sum::<u64>() >= MIN_CACHED_BYTES)
            && let Some(cache) = &config.weight_cache
            && let Some(identity) = cache_key::identity(model, config)
        {
            let label = cache_key::label(model, options, config, rank);
            let mut slot = cache.slot(&identity, label, &sizes, rank.index);
            let access = if is_mapped {
                Access::Mapped
            } else {
                Access::Leased
            };
            let arena = match slot.restore(access, config.threads_per_rank) {
                Some(arena) => arena,
                None if is_mapped => slot.map_new()?,
                None => Arena::new(sizes[rank.index])?,
            };
            let mut runner = self.load_into(arena, settings, parallel)?;
            let weights = runner.backend.weights();
            // A checkpoint that changed while it was read must not be cached.
            if !weights.is_packed() && cache_key::identity(model, config) == Some(identity) {
                if is_costly {
                    slot.store(weights.bytes());
                } else {
                    // Writing takes longer than packing did, and a container may never start again.
                    runner.cache_writer = Some(slot.store_in_background(weights.share()));
                }
            }
            return Ok(runner);
        }
        self.load_into(Arena::new(sizes[rank.index])?, settings, parallel)
    }
}
