//! Each rank loads its shard onto a GPU, and checks that GPU's kernels against the CPU's.

use std::sync::Arc;

use cpu::{Arena, Cpu, Level};
use cuda::{Cuda, Gpu, Member, Settings, Sizes};
use ops::{Bytes, Result};

use crate::planning::{PlanReport, Planner};
use crate::ranks::{Ranks, Seat, load_shards};
use crate::{Options, WeightCache, device};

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
) -> Result<Vec<Ranks<Cuda>>> {
    let settings = Settings {
        uses_graphs: options.uses_graphs(),
        rounds_activations: model.declares_narrow_activations(),
        ..gpu_settings(
            host.threads_per_rank(options),
            options.weight_cache.as_ref(),
        )
    };
    let load = |seat: &Seat, gpu: &'static Gpu| {
        let plan = &report.plan;
        let rank = &report.plan.ranks[seat.index()];
        let sizes = Sizes {
            total: Some(rank.weights_bytes + rank.scratch_bytes + plan.kv_cache_bytes(rank)),
            workspace: rank.workspace,
            largest_tensor: rank.largest_tensor,
            offload: options.cpu_offload_bytes,
            largest_offloaded: rank.largest_offloaded,
        };
        let member = seat
            .link()
            .map(|link| Member::join(gpu, link).map(Arc::new))
            .transpose()?;
        let mut shard = super::shard(
            Cuda::new(gpu, settings.clone(), sizes, member)?,
            seat,
            model,
            options,
            plan,
        )?;
        if shard.backend.unused_bytes() > 0 {
            tracing::warn!(
                "{} of the plan for GPU {} is unused; please report this",
                Bytes(shard.backend.unused_bytes() as u64),
                gpu.ordinal
            );
        }
        shard.backend.check(&reference).map(|()| shard)
    };
    let replica = |first_gpu: usize| {
        let seats = super::seats(options);
        let ordinal = |seat: &Seat| first_gpu + seat.index() - seats[0].index();
        Ranks::start(load_shards(&seats, |seat| {
            load(seat, Gpu::open(ordinal(seat))?).map_err(|error| Gpu::blame(ordinal(seat), error))
        })?)
    };
    device::ordinals(options)
        .step_by(options.ranks())
        .map(replica)
        .collect()
}
