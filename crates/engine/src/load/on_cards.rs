//! Each rank loads its shard onto a card, and checks that card's kernels against the CPU's.

use std::sync::{Arc, Mutex, PoisonError};

use cpu::{Arena, Cpu, Level};
use cuda::{Card, Cuda, Member, Settings, Sizes};
use ops::{Bytes, Result};

use crate::planning::{PlanReport, Planner};
use crate::ranks::Ranks;
use crate::{Options, WeightCache};

/// For one of the checks' cases. What it does not use takes no memory.
pub fn reference() -> Result<Cpu> {
    Cpu::new(cpu::Settings { level: Level::chosen()?, threads: 1, shared: None }, Arena::new(1 << 30)?)
}

pub fn card_settings(threads: usize, cache: Option<&WeightCache>) -> Settings {
    Settings {
        threads,
        uses_graphs: true,
        rounds_activations: true,
        kernel_cache: cache.map(|cache| Arc::new(cache.clone()) as _),
    }
}

pub fn load(Planner { model, host, .. }: &Planner, options: &Options, report: &PlanReport) -> Result<Ranks<Cuda>> {
    let (plan, failure) = (&report.plan, Arc::default());
    let cards = (0..plan.ranks.len()).map(Card::open).collect::<Result<Vec<_>>>()?;
    let members = if cards.len() > 1 { Member::team(&cards, &failure)? } else { Vec::new() };
    let members = Mutex::new(Vec::from_iter(members.into_iter().map(Some)));
    let settings = Settings {
        uses_graphs: options.uses_graphs(),
        rounds_activations: model.declares_narrow_activations(),
        ..card_settings(host.threads_per_rank(options), options.weight_cache.as_ref())
    };
    let load = |index: usize| {
        let (rank, member) = (
            &plan.ranks[index],
            members.lock().unwrap_or_else(PoisonError::into_inner).get_mut(index).and_then(Option::take),
        );
        let sizes = Sizes {
            total: Some(rank.weights_bytes + rank.scratch_bytes + plan.kv_cache_bytes(rank)),
            workspace: rank.workspace,
            largest_tensor: rank.largest_tensor,
            offload: options.cpu_offload_bytes,
            largest_offloaded: rank.largest_offloaded,
        };
        let mut shard = super::shard(
            Cuda::new(cards[index], settings.clone(), sizes, member.map(Arc::new))?,
            model,
            options,
            plan,
        )?;
        if shard.backend.unused_bytes() > 0 {
            tracing::warn!(
                "{} of the plan for card {index} is unused; please report this",
                Bytes(shard.backend.unused_bytes() as u64)
            );
        }
        shard.backend.check(&reference).map(|()| shard)
    };
    Ranks::start(cards.len(), &failure, |index| load(index).map_err(|error| Card::blame(index, error)))
}
