//! NUMA placement: the nodes that a CPU rank runs on, and those that hold its memory.

use cpu::{Cpu, NumaNode};
use ops::{Rank, Result};

/// An empty list leaves the choice to the system.
#[derive(Debug, Default)]
pub struct Placement {
    /// The CPUs that the rank is pinned to.
    pub cpus: Vec<usize>,
    /// The nodes that its weights are interleaved over: those of all replicas that read them.
    weight_nodes: Vec<usize>,
    /// The same for its KV cache and activations.
    private_nodes: Vec<usize>,
}

impl Placement {
    /// `rank` is among all ranks of this process, which are in the order of their replicas.
    pub fn new(rank: Rank, ranks_per_replica: usize, nodes: &[NumaNode]) -> Self {
        let mut placement = Self::on(nodes, rank, ranks_per_replica);
        if cpu::has_memory_policy() {
            // The user has chosen, with `numactl`.
            placement.weight_nodes.clear();
            placement.private_nodes.clear();
        }
        placement
    }

    fn on(nodes: &[NumaNode], rank: Rank, ranks_per_replica: usize) -> Self {
        if nodes.len() < 2 {
            return Self::default();
        }
        // A rank has its share of the nodes, or one node that it shares with other ranks.
        let nodes_of = |rank: Rank| {
            let share = rank.shard(nodes.len());
            &nodes[share.start..share.end.max(share.start + 1)]
        };
        let own_nodes = nodes_of(rank);
        let readers = Rank::all(rank.count)
            .skip(rank.index % ranks_per_replica)
            .step_by(ranks_per_replica);
        let cpus = own_nodes.iter().flat_map(|node| &node.cpus);
        Self {
            cpus: cpus.copied().collect(),
            weight_nodes: ids_if_several(readers.flat_map(nodes_of)),
            private_nodes: ids_if_several(own_nodes.iter()),
        }
    }

    /// Call on the loading thread, before it starts the back end's threads.
    pub fn before_load(&self) {
        cpu::pin_thread(&self.cpus);
        if !self.weight_nodes.is_empty() {
            cpu::interleave_memory(&self.weight_nodes);
        }
    }

    /// The KV cache and the activations take their pages later, as they are written.
    pub fn after_load(&self, backend: &mut Cpu) -> Result<()> {
        if self.private_nodes != self.weight_nodes {
            cpu::interleave_memory(&self.private_nodes);
            backend.restart_threads()?;
        }
        Ok(())
    }
}

fn ids_if_several<'a>(nodes: impl Iterator<Item = &'a NumaNode>) -> Vec<usize> {
    let mut ids: Vec<_> = nodes.map(|node| node.id).collect();
    ids.dedup();
    if ids.len() > 1 { ids } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node `2n` has CPU `n`.
    fn place(replicas: usize, ranks_per_replica: usize, num_nodes: usize) -> Vec<Placement> {
        let node = |index| NumaNode {
            id: 2 * index,
            cpus: vec![index],
        };
        let nodes: Vec<_> = (0..num_nodes).map(node).collect();
        Rank::all(replicas * ranks_per_replica)
            .map(|rank| Placement::on(&nodes, rank, ranks_per_replica))
            .collect()
    }

    #[test]
    fn ranks_share_out_the_nodes() {
        let cpus = |ranks, nodes| -> Vec<_> {
            let placements = place(1, ranks, nodes).into_iter();
            placements.map(|placement| placement.cpus).collect()
        };
        assert_eq!(cpus(2, 4), [[0, 1], [2, 3]]);
        assert_eq!(cpus(4, 2), [[0], [0], [1], [1]]);
        assert_eq!(cpus(3, 2), [[0], [0], [1]]);
        assert!(cpus(2, 1).concat().is_empty());
    }

    #[test]
    fn memory_is_interleaved_over_the_nodes_that_read_it() {
        let only = &place(1, 1, 2)[0];
        assert_eq!(only.weight_nodes, [0, 2]);
        assert_eq!(only.private_nodes, [0, 2]);
        for shard in place(1, 2, 2) {
            assert!(shard.weight_nodes.is_empty() && shard.private_nodes.is_empty());
        }
        for replica in place(4, 1, 2) {
            assert_eq!(replica.weight_nodes, [0, 2]);
            assert!(replica.private_nodes.is_empty());
        }
        let shards_of_replicas = place(2, 2, 4);
        assert_eq!(shards_of_replicas[0].weight_nodes, [0, 4]);
        assert_eq!(shards_of_replicas[3].weight_nodes, [2, 6]);
    }
}
