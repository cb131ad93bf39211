//! The LRU cache of CUDA graphs, keyed by the hash of a command list.

use std::collections::HashMap;

use crate::ffi::driver::Graph;

/// What the memory plan reserves for CUDA graphs.
pub const GRAPH_BYTES: u64 = 300 << 20;
/// An estimate of the driver's memory per graph node. NVIDIA gives no figure.
const NODE_BYTES: u64 = 16 << 10;
/// A command list is captured on this occurrence. The earlier, eager runs also make cuBLASLt load
/// its kernels.
const CAPTURE_AT_OCCURRENCE: u32 = 3;
const MAX_COUNTED_KEYS: usize = 4096;

struct CapturedGraph {
    key: u64,
    nodes: u64,
    graph: Graph,
}

#[derive(Default)]
pub struct GraphCache {
    /// The most recently used is last.
    graphs: Vec<CapturedGraph>,
    occurrences: HashMap<u64, u32>,
}

impl GraphCache {
    pub fn get(&mut self, key: u64) -> Option<&Graph> {
        let index = self.graphs.iter().position(|entry| entry.key == key)?;
        self.graphs[index..].rotate_left(1);
        self.graphs.last().map(|entry| &entry.graph)
    }

    /// Counts an occurrence of a list that has no graph. If it is time to capture one, evicts
    /// others until it fits and returns true.
    pub fn admit(&mut self, key: u64, nodes: u64) -> bool {
        if self.occurrences.len() == MAX_COUNTED_KEYS {
            self.occurrences.clear();
        }
        let occurrences = self.occurrences.entry(key).or_default();
        *occurrences = (*occurrences + 1) % CAPTURE_AT_OCCURRENCE;
        if *occurrences != 0 || nodes * NODE_BYTES > GRAPH_BYTES {
            return false;
        }
        while (self.total_nodes() + nodes) * NODE_BYTES > GRAPH_BYTES {
            self.graphs.remove(0);
        }
        true
    }

    pub fn insert(&mut self, key: u64, nodes: u64, graph: Graph) {
        self.graphs.push(CapturedGraph { key, nodes, graph });
    }

    fn total_nodes(&self) -> u64 {
        self.graphs.iter().map(|entry| entry.nodes).sum()
    }
}
