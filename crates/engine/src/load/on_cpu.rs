//! Carries out a plan on the CPU: each rank packs its shard, or finds it in the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use cpu::{Arena, Cpu, Peers, Settings};
use ops::{Rank, Result};

use crate::Options;
use crate::model::Model;
use crate::planning::{Host, PlanReport, Planner};
use crate::ranks::{Ranks, Shard};

struct Load<'a> {
    model: &'a Model,
    host: &'a Host,
    options: &'a Options,
    report: &'a PlanReport,
    peers: Option<Arc<Peers>>,
}

pub fn load(planner: &Planner, options: &Options, report: &PlanReport) -> Result<Ranks<Cpu>> {
    let (count, nodes, failure) = (report.plan.ranks.len(), cpu::numa_nodes(), Arc::default());
    let peers = (count > 1).then(|| Peers::new(count, report.plan.ranks[0].largest_tensor, Arc::clone(&failure)));
    let load =
        Load { model: &planner.model, host: &planner.host, options, report, peers: peers.transpose()?.map(Arc::new) };
    Ranks::start(count, &failure, |index| load.shard(Rank { index, count }, cpus_for(Rank { index, count }, &nodes)))
}

impl Load<'_> {
    fn shard(&self, rank: Rank, cpus: Vec<usize>) -> Result<Shard<Cpu>> {
        cpu::pin_thread(&cpus);
        let (Self { model, host, options, report, .. }, plan) = (self, &self.report.plan);
        let threads = host.threads_per_rank(options);
        let sizes: Vec<_> = plan.ranks.iter().map(|rank| rank.packed_bytes).collect();
        // Other weights pack about as fast as a cached copy reads.
        let cache = options.weight_cache.as_ref().filter(|_| model.on_load.is_some() || report.is_mapped());
        let identity = cache.and_then(|_| self.identity());
        let mut slot = cache
            .zip(identity.as_ref())
            .map(|(cache, identity)| cache.slot(identity, self.label(rank), &sizes, rank.index));
        let arena = match (slot.as_ref().and_then(|slot| slot.restore(report.is_mapped(), threads)), &mut slot) {
            (Some(arena), _) => arena,
            (None, Some(slot)) if report.is_mapped() => slot.map_new()?,
            (None, _) => Arena::new(sizes[rank.index])?,
        };
        let shared = self.peers.clone().map(|peers| (rank, peers));
        let settings = Settings { level: host.level, threads, shared };
        let shard = super::shard(Cpu::new(settings, arena)?, model, options, plan)?;
        // A checkpoint that changed while it was read must not be remembered.
        if let Some(slot) = slot.filter(|_| !shard.backend.weights().is_packed() && self.identity() == identity) {
            slot.store(shard.backend.weights().bytes());
        }
        Ok(Shard { cpus, ..shard })
    }

    /// An entry with the same label is for an older state of the same files, and is replaced.
    fn label(&self, Rank { index, count }: Rank) -> String {
        let Options { model, hub, dtype, hf_overrides, quantization, adapters, .. } = self.options;
        let mut settings = DefaultHasher::new();
        (std::path::absolute(model).ok(), &hub.revision, dtype, hf_overrides.entries(), adapters).hash(&mut settings);
        let (method, level) = (quantization.as_deref().unwrap_or("as stored"), self.host.level.name());
        format!("{model} ({method}, rank {index} of {count}, {level}) {:04x}", settings.finish() as u16)
    }

    /// All that shapes the ranks' packed weights. Dummy weights have none.
    fn identity(&self) -> Option<String> {
        let Self { model, host, .. } = self;
        // Two builds of one version may pack differently.
        let program = program_file().and_then(|path| path.metadata().ok());
        let build = (env!("CARGO_PKG_VERSION"), program.map(|file| (file.len(), file.mtime(), file.mtime_nsec())));
        let (files, flags) =
            (model.checkpoint.as_ref()?.identity()?, (model.on_load, self.options.dtype, model.sight.is_some()));
        let adapters: Vec<_> =
            model.architecture.adapters.iter().map(|adapter| adapter.identity()).collect::<Option<_>>()?;
        Some(format!(
            "{build:?} {:?} {} {flags:?} {:?} {files} {adapters:?}",
            host.level,
            self.options.tensor_parallel_size,
            model.config.entries()
        ))
    }
}

/// The file that holds this code, which under Python is not the process's executable.
fn program_file() -> Option<PathBuf> {
    let (here, maps) =
        (program_file as fn() -> _ as usize, std::fs::read_to_string("/proc/self/maps").unwrap_or_default());
    let holder = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let holds = (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?).contains(&here);
        holds.then_some(line[line.find('/')?..].into())
    });
    holder.or_else(|| std::env::current_exe().ok())
}

/// The CPUs that a rank keeps to: a share of the NUMA nodes, or one that it shares. None if there is only one node.
fn cpus_for(rank: Rank, nodes: &[Vec<usize>]) -> Vec<usize> {
    let share = rank.share(nodes.len());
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
