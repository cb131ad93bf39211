//! Carries out a plan on the CPU: each rank packs its shard, or finds it in the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use config::Options;
use cpu::{Arena, Cpu, Peers, Settings, Tables};
use ops::{Rank, Result};
use plan::{Host, Model, PlanReport, Planner};

use crate::distributed::{DistributedExecutor, load_runners};
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;

struct Load<'a> {
    model: &'a Model,
    host: &'a Host,
    options: &'a Options,
    report: &'a PlanReport,
}

pub fn load(
    planner: &Planner,
    options: &Options,
    report: &PlanReport,
) -> Result<Vec<DistributedExecutor<Cpu>>> {
    let load = Load {
        model: &planner.model,
        host: &planner.host,
        options,
        report,
    };
    let nodes = cpu::numa_nodes();
    let mut replicas = Vec::new();
    let mut shared = Vec::<Arena>::new();
    for replica in 0..options.data_parallel_size {
        let parallel_states = super::parallel_states(options);
        let width = options.tensor_parallel_size;
        let stages = report
            .plan
            .ranks
            .iter()
            .step_by(width)
            .filter(|_| parallel_states.len() > 1 && width > 1);
        let tables = stages
            .map(|rank| Tables::new(rank.largest_tensor).map(Arc::new))
            .collect::<Result<Vec<_>>>()?;
        let runners = load_runners(&parallel_states, |parallel| {
            let here = Rank {
                index: replica * parallel_states.len() + parallel.index()
                    - parallel_states[0].index(),
                count: options.ranks_here(),
            };
            let cpus = cpus_for(here, &nodes);
            let peers = parallel.tp_group().map(|link| Peers {
                link,
                tables: tables.get(parallel.stage().index).cloned(),
            });
            cpu::pin_thread(&cpus);
            Ok(ModelRunner {
                cpus,
                ..load.runner(
                    parallel,
                    peers,
                    shared.get(parallel.index()).map(Arena::share),
                )?
            })
        })?;
        shared = runners
            .iter()
            .map(|runner| runner.backend.weights().share())
            .collect();
        replicas.push(DistributedExecutor::start(runners)?);
    }
    Ok(replicas)
}

impl Load<'_> {
    /// `packed` has the weights, if another replica has loaded them.
    fn runner(
        &self,
        parallel: &ParallelState,
        peers: Option<Peers>,
        packed: Option<Arena>,
    ) -> Result<ModelRunner<Cpu>> {
        let Self {
            model,
            host,
            options,
            report,
        } = self;
        let plan = &self.report.plan;
        let rank = parallel.transport.rank();
        let threads = host.threads_per_rank(options);
        let load = |settings, arena| {
            super::load_runner(Cpu::new(settings, arena)?, parallel, model, options, plan)
        };
        let settings = Settings {
            level: host.level,
            threads,
            shared: peers,
        };
        if let Some(arena) = packed {
            return load(settings, arena);
        }
        let sizes: Vec<_> = plan.ranks.iter().map(|rank| rank.packed_bytes).collect();
        // Other weights pack about as fast as a cached copy reads.
        let cache = options
            .weight_cache
            .as_ref()
            .filter(|_| model.on_load.is_some() || report.is_mapped());
        let identity = cache.and_then(|_| self.identity());
        let mut slot = cache
            .zip(identity.as_ref())
            .map(|(cache, identity)| cache.slot(identity, self.label(rank), &sizes, rank.index));
        let arena = match (
            slot.as_ref()
                .and_then(|slot| slot.restore(report.is_mapped(), threads)),
            &mut slot,
        ) {
            (Some(arena), _) => arena,
            (None, Some(slot)) if report.is_mapped() => slot.map_new()?,
            (None, _) => Arena::new(sizes[rank.index])?,
        };
        let runner = load(settings, arena)?;
        // A checkpoint that changed while it was read must not be remembered.
        if let Some(slot) =
            slot.filter(|_| !runner.backend.weights().is_packed() && self.identity() == identity)
        {
            slot.store(runner.backend.weights().bytes());
        }
        Ok(runner)
    }

    /// An entry with the same label is for an older state of the same files, and is replaced.
    fn label(&self, Rank { index, count }: Rank) -> String {
        let Options {
            model,
            hub,
            dtype,
            hf_overrides,
            quantization,
            adapters,
            ..
        } = self.options;
        let mut settings = DefaultHasher::new();
        (
            self.options.pipeline_parallel_size,
            std::path::absolute(model).ok(),
            &hub.revision,
            dtype,
            hf_overrides.entries(),
            adapters,
            self.model.pooler.is_some(),
        )
            .hash(&mut settings);
        let method = quantization.as_deref().unwrap_or("as stored");
        let level = self.host.level.name();
        format!(
            "{model} ({method}, rank {index} of {count}, {level}) {:04x}",
            settings.finish() as u16
        )
    }

    /// All that shapes the ranks' packed weights. Dummy weights have none.
    fn identity(&self) -> Option<String> {
        let Self { model, host, .. } = self;
        // Two builds of one version may pack differently.
        let program = program_file().and_then(|path| path.metadata().ok());
        let build = (
            env!("CARGO_PKG_VERSION"),
            program.map(|file| (file.len(), file.mtime(), file.mtime_nsec())),
        );
        let files = model.checkpoint.as_ref()?.identity()?;
        let flags = (
            model.on_load,
            self.options.dtype,
            model.mm_processor.is_some(),
            model.architecture.task,
        );
        let adapters: Vec<_> = model
            .architecture
            .adapters
            .iter()
            .map(|adapter| adapter.identity())
            .collect::<Option<_>>()?;
        Some(format!(
            "{build:?} {:?} {:?} {flags:?} {:?} {files} {adapters:?}",
            host.level,
            (
                self.options.tensor_parallel_size,
                self.options.pipeline_parallel_size
            ),
            model.config.entries()
        ))
    }
}

/// The file that holds this code, which under Python is not the process's executable.
fn program_file() -> Option<PathBuf> {
    let here = program_file as fn() -> _ as usize;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let holder = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let holds = (usize::from_str_radix(start, 16).ok()?
            ..usize::from_str_radix(end, 16).ok()?)
            .contains(&here);
        holds.then_some(line[line.find('/')?..].into())
    });
    holder.or_else(|| std::env::current_exe().ok())
}

/// The CPUs that a rank keeps to: a share of the NUMA nodes, or one that it shares. None if there
/// is only one node.
fn cpus_for(rank: Rank, nodes: &[Vec<usize>]) -> Vec<usize> {
    let share = rank.shard(nodes.len());
    if nodes.len() > 1 && rank.count > 1 {
        nodes[share.start..share.end.max(share.start + 1)].concat()
    } else {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_out_the_nodes() {
        let cpus = |ranks, nodes| {
            Rank::all(ranks)
                .map(|rank| cpus_for(rank, &Vec::from_iter((0..nodes).map(|node| vec![node]))))
                .collect::<Vec<_>>()
        };
        assert_eq!(cpus(2, 4), [[0, 1], [2, 3]]);
        assert_eq!(cpus(4, 2), [[0], [0], [1], [1]]);
        assert_eq!(cpus(3, 2), [[0], [0], [1]]);
        assert!(cpus(2, 1).concat().is_empty() && cpus(1, 2).concat().is_empty());
    }
}
