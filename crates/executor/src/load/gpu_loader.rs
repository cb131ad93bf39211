//! Loads onto GPUs: each rank loads its shard, and checks its GPU's kernels against the CPU's.

use std::sync::Arc;

use cpu::{Arena, Cpu, Level};
use cuda::{Cuda, Gpu, PlannedSizes, Settings, TensorParallelRank};
use ops::{Bytes, Result};
use plan::{Model, PlanReport, device};
use weight_cache::WeightCache;

use crate::distributed::{DistributedExecutor, load_runners};
use crate::lora::gpu_slots;
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;

/// The CPU back end that a GPU's kernels are checked against. Its arena takes memory only as it is
/// used.
pub fn reference() -> Result<Cpu> {
    Cpu::new(
        cpu::CpuSettings {
            level: Level::chosen()?,
            threads: 1,
            peers: None,
        },
        Arena::new(1 << 30)?,
    )
}

pub fn gpu_settings(threads: usize, cache: Option<&WeightCache>) -> Settings {
    Settings {
        threads,
        uses_graphs: true,
        quantizes_activations: true,
        kernel_cache: cache.map(|cache| Arc::new(cache.clone()) as _),
    }
}

/// Returns an executor for each replica.
pub fn load(model: &Model, report: &PlanReport) -> Result<Vec<DistributedExecutor<Cuda>>> {
    let config = &report.config;
    let settings = Settings {
        uses_graphs: config.use_cuda_graphs,
        quantizes_activations: model.is_w8a8(),
        ..gpu_settings(config.threads_per_rank, config.weight_cache.as_ref())
    };
    let mut replicas = Vec::new();
    for first_gpu in device::ordinals(&config.parallel).step_by(config.parallel.world_size()) {
        let parallel_states = super::parallel_states(&config.parallel);
        let runners = load_runners(&parallel_states, |parallel| {
            let ordinal = first_gpu + parallel.rank() - parallel_states[0].rank();
            let gpu = Gpu::open(ordinal)?;
            load_rank(gpu, settings.clone(), parallel, model, report)
                .map_err(|error| Gpu::blame(ordinal, error))
        })?;
        replicas.push(DistributedExecutor::start(runners)?);
    }
    Ok(replicas)
}

fn load_rank(
    gpu: &'static Gpu,
    settings: Settings,
    parallel: &ParallelState,
    model: &Model,
    report: &PlanReport,
) -> Result<ModelRunner<Cuda>> {
    let rank = &report.plan.ranks[parallel.rank()];
    let sizes = PlannedSizes {
        total: Some(rank.weights_bytes + rank.scratch_bytes + report.plan.kv_cache_bytes(rank)),
        workspace: rank.workspace,
        largest_tensor: rank.largest_tensor,
        offload: report.config.cpu_offload_bytes,
        largest_offloaded: rank.largest_offloaded,
    };
    let member = match parallel.tp_group() {
        Some(group) => Some(Arc::new(TensorParallelRank::join(gpu, group)?)),
        None => None,
    };
    let mut backend = Cuda::new(gpu, settings, sizes, member)?;
    let num_slots = model.architecture.lora_slots.count;
    let lora_slots = gpu_slots(&mut backend, num_slots, rank.lora_slot_bytes)?;
    let mut runner = super::load_runner(backend, parallel, model, report)?;
    runner.lora_slots = lora_slots;
    if runner.backend.unused_bytes() > 0 {
        tracing::warn!(
            "{} of the plan for GPU {} is unused; please report this",
            Bytes(runner.backend.unused_bytes() as u64),
            gpu.ordinal
        );
    }
    runner.backend.check(&reference)?;
    Ok(runner)
}
