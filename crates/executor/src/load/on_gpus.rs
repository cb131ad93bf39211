//! Each rank loads its shard onto a GPU, and checks that GPU's kernels against the CPU's.

use std::sync::Arc;

use config::Options;
use cpu::{Arena, Cpu, Level};
use cuda::{Cuda, Gpu, Member, Settings, Sizes};
use ops::{Bytes, Result};
use plan::{PlanReport, Planner, device};
use weight_cache::WeightCache;

use crate::distributed::{DistributedExecutor, load_runners};
use crate::parallel_state::ParallelState;

/// For one of the checks' cases. What it does not use takes no memory.
pub fn reference() -> Result<Cpu> {
    Cpu::new(
        cpu::Settings {
            level: Level::chosen()?,
            threads: 1,
            shared: None,
        },
        Arena::new(1 << 30)?,
    )
}

pub fn gpu_settings(threads: usize, cache: Option<&WeightCache>) -> Settings {
    Settings {
        threads,
        uses_graphs: true,
        rounds_activations: true,
        kernel_cache: cache.map(|cache| Arc::new(cache.clone()) as _),
    }
}

pub fn load(
    Planner { model, host, .. }: &Planner,
    options: &Options,
    report: &PlanReport,
) -> Result<Vec<DistributedExecutor<Cuda>>> {
    let settings = Settings {
        uses_graphs: options.uses_graphs(),
        rounds_activations: model.declares_narrow_activations(),
        ..gpu_settings(
            host.threads_per_rank(options),
            options.weight_cache.as_ref(),
        )
    };
    let load = |parallel: &ParallelState, gpu: &'static Gpu| {
        let plan = &report.plan;
        let rank = &report.plan.ranks[parallel.index()];
        let sizes = Sizes {
            total: Some(rank.weights_bytes + rank.scratch_bytes + plan.kv_cache_bytes(rank)),
            workspace: rank.workspace,
            largest_tensor: rank.largest_tensor,
            offload: options.cpu_offload_bytes,
            largest_offloaded: rank.largest_offloaded,
        };
        let member = parallel
            .tp_group()
            .map(|link| Member::join(gpu, link).map(Arc::new))
            .transpose()?;
        let mut runner = super::load_runner(
            Cuda::new(gpu, settings.clone(), sizes, member)?,
            parallel,
            model,
            options,
            plan,
        )?;
        if runner.backend.unused_bytes() > 0 {
            tracing::warn!(
                "{} of the plan for GPU {} is unused; please report this",
                Bytes(runner.backend.unused_bytes() as u64),
                gpu.ordinal
            );
        }
        runner.backend.check(&reference).map(|()| runner)
    };
    let replica = |first_gpu: usize| {
        let parallel_states = super::parallel_states(options);
        let ordinal =
            |parallel: &ParallelState| first_gpu + parallel.index() - parallel_states[0].index();
        DistributedExecutor::start(load_runners(&parallel_states, |parallel| {
            load(parallel, Gpu::open(ordinal(parallel))?)
                .map_err(|error| Gpu::blame(ordinal(parallel), error))
        })?)
    };
    device::ordinals(options)
        .step_by(options.ranks())
        .map(replica)
        .collect()
}
