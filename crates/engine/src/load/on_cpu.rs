//! Carries out a plan on the CPU: each rank packs its shard, or finds it in the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use cpu::{Arena, Cpu, Peers, Settings, Tables};
use ops::{Rank, Result};

use crate::Options;
use crate::model::Model;
use crate::planning::{Host, PlanReport, Planner};
use crate::ranks::{Ranks, Seat, Shard, load_shards};

struct Load<'a> {
    model: &'a Model,
    host: &'a Host,
    options: &'a Options,
    report: &'a PlanReport,
}

pub fn load(planner: &Planner, options: &Options, report: &PlanReport) -> Result<Vec<Ranks<Cpu>>> {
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
        let seats = super::seats(options);
        let width = options.tensor_parallel_size;
        let stages = report
            .plan
            .ranks
            .iter()
            .step_by(width)
            .filter(|_| seats.len() > 1 && width > 1);
        let tables = stages
            .map(|rank| Tables::new(rank.largest_tensor).map(Arc::new))
            .collect::<Result<Vec<_>>>()?;
        let shards = load_shards(&seats, |seat| {
            let here = Rank {
                index: replica * seats.len() + seat.index() - seats[0].index(),
                count: options.ranks_here(),
            };
            let cpus = cpus_for(here, &nodes);
            let peers = seat.link().map(|link| Peers {
                link,
                tables: tables.get(seat.stage().index).cloned(),
            });
            cpu::pin_thread(&cpus);
            Ok(Shard {
                cpus,
                ..load.shard(seat, peers, shared.get(seat.index()).map(Arena::share))?
            })
        })?;
        shared = shards
            .iter()
            .map(|shard| shard.backend.weights().share())
            .collect();
        replicas.push(Ranks::start(shards)?);
    }
    Ok(replicas)
}

impl Load<'_> {
    /// `packed` has the weights, if another replica has loaded them.
    fn shard(
        &self,
        seat: &Seat,
        peers: Option<Peers>,
        packed: Option<Arena>,
    ) -> Result<Shard<Cpu>> {
        let Self {
            model,
            host,
            options,
            report,
        } = self;
        let plan = &self.report.plan;
        let rank = seat.post.rank();
        let threads = host.threads_per_rank(options);
        let load =
            |settings, arena| super::shard(Cpu::new(settings, arena)?, seat, model, options, plan);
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
        let shard = load(settings, arena)?;
        // A checkpoint that changed while it was read must not be remembered.
        if let Some(slot) =
            slot.filter(|_| !shard.backend.weights().is_packed() && self.identity() == identity)
        {
            slot.store(shard.backend.weights().bytes());
        }
        Ok(shard)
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
            model.sight.is_some(),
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
