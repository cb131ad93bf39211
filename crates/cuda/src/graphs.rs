//! Which lists of commands are kept as graphs.

use std::collections::HashMap;

use crate::ffi::driver::Graph;

/// What the plan sets aside for graphs.
pub const GRAPH_BYTES: u64 = 300 << 20;
/// What the driver is taken to keep for each command. NVIDIA gives no figure.
const NODE_BYTES: u64 = 16 << 10;
/// A list is captured once it has come this often. Its first run also loads the kernels that
/// cuBLASLt needs for it.
const SIGHTINGS: u32 = 3;
const MOST_SIGHTED: usize = 4096;

#[derive(Default)]
pub struct Graphs {
    /// The most recently used last, each with its key and its size.
    kept: Vec<(u64, u64, Graph)>,
    sightings: HashMap<u64, u32>,
}

impl Graphs {
    pub fn find(&mut self, key: u64) -> Option<&Graph> {
        let at = self.kept.iter().position(|(own, ..)| *own == key)?;
        self.kept[at..].rotate_left(1);
        self.kept.last().map(|(.., graph)| graph)
    }

    /// Says whether a list that has no graph should get one, and makes room for it.
    pub fn wants(&mut self, key: u64, nodes: u64) -> bool {
        if self.sightings.len() == MOST_SIGHTED {
            self.sightings.clear();
        }
        let sightings = self.sightings.entry(key).or_default();
        *sightings = (*sightings + 1) % SIGHTINGS;
        let is_wanted = *sightings == 0 && nodes * NODE_BYTES <= GRAPH_BYTES;
        while is_wanted
            && self
                .kept
                .iter()
                .fold(nodes, |all, (_, nodes, _)| all + nodes)
                * NODE_BYTES
                > GRAPH_BYTES
        {
            self.kept.remove(0);
        }
        is_wanted
    }

    pub fn keep(&mut self, key: u64, nodes: u64, graph: Graph) {
        self.kept.push((key, nodes, graph));
    }
}
