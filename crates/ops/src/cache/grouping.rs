//! Chooses the size of a block, and shares out the layers and the recurrent states among blocks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Cells, KvCacheDtype, LayerCacheSpec};
use crate::{Rank, StateSpec};

/// The blocks of a state, in a model with no attention to set their size.
const STATE_BLOCKS: usize = 256;

/// The layers that have one spec.
struct UniformLayers {
    spec: LayerCacheSpec,
    indices: Vec<usize>,
    /// What each takes of a block, unsharded.
    layer_bytes: usize,
}

impl UniformLayers {
    fn num_groups(&self, block_bytes: usize) -> usize {
        self.indices.len().div_ceil(block_bytes / self.layer_bytes)
    }
}

/// The layers that grow with a sequence, sorted into KV cache groups.
pub struct Grouping {
    pub windows: Vec<Option<usize>>,
    pub group_of_layer: Vec<usize>,
    /// The size of a block on a rank that has all layers and heads, or 0 if there are none.
    pub block_bytes: usize,
}

impl Grouping {
    pub fn new(layers: &[LayerCacheSpec], dtype: KvCacheDtype) -> Self {
        let mut kinds: Vec<UniformLayers> = Vec::new();
        for (index, &spec) in layers.iter().enumerate() {
            let Some(layer_bytes) = spec.layer_bytes(dtype, Rank::ONLY) else {
                continue;
            };
            match kinds.iter_mut().find(|kind| kind.spec == spec) {
                Some(kind) => kind.indices.push(index),
                None => kinds.push(UniformLayers {
                    spec,
                    indices: vec![index],
                    layer_bytes,
                }),
            }
        }
        kinds.sort_by_key(|kind| kind.spec.window());
        let block_bytes = best_block_bytes(&kinds);

        let mut windows = Vec::new();
        let mut used_bytes = Vec::new();
        let mut group_of_layer = vec![0; layers.len()];
        for kind in &kinds {
            let window = kind.spec.window();
            let num_groups = kind.num_groups(block_bytes);
            for first in 0..num_groups {
                // Round-robin, so that each pipeline stage has about as many layers in every group.
                let members = kind.indices[first..].iter().step_by(num_groups);
                let bytes = members.len() * kind.layer_bytes;
                let has_room = |&group: &usize| {
                    windows[group] == window && used_bytes[group] + bytes <= block_bytes
                };
                let group = (0..windows.len()).find(has_room).unwrap_or(windows.len());
                if group == windows.len() {
                    windows.push(window);
                    used_bytes.push(0);
                }
                used_bytes[group] += bytes;
                for &layer in members {
                    group_of_layer[layer] = group;
                }
            }
        }
        if windows.is_empty() {
            windows.push(Some(1));
        }
        Self {
            windows,
            group_of_layer,
            block_bytes,
        }
    }
}

/// The largest block among those that waste the least.
fn best_block_bytes(kinds: &[UniformLayers]) -> usize {
    let total_bytes = |block_bytes: usize| {
        let num_groups: usize = kinds.iter().map(|kind| kind.num_groups(block_bytes)).sum();
        num_groups * block_bytes
    };
    kinds
        .iter()
        .flat_map(|kind| (1..=kind.indices.len()).map(|count| count * kind.layer_bytes))
        .filter(|&block_bytes| kinds.iter().all(|kind| kind.layer_bytes <= block_bytes))
        .min_by_key(|&block_bytes| (total_bytes(block_bytes), Reverse(block_bytes)))
        .unwrap_or(0)
}

/// The fewest blocks of this size that hold one state of all layers.
pub fn state_blocks(layers: &[LayerCacheSpec], block_bytes: usize) -> usize {
    let counts = cell_counts(layers, Rank::ONLY);
    let most_cells = counts.values().copied().max().unwrap_or(0);
    if block_bytes == 0 || most_cells == 0 {
        return most_cells.min(STATE_BLOCKS);
    }
    let fits = |blocks: usize| {
        let sizes = counts
            .iter()
            .map(|(size, count)| size * count.div_ceil(blocks));
        sizes.sum::<usize>() <= block_bytes
    };
    let mut too_few = 0;
    let mut enough = most_cells;
    while too_few + 1 < enough {
        let middle = too_few.midpoint(enough);
        if fits(middle) {
            enough = middle;
        } else {
            too_few = middle;
        }
    }
    enough
}

/// How many cells of each size a rank has.
fn cell_counts(layers: &[LayerCacheSpec], rank: Rank) -> BTreeMap<usize, usize> {
    let mut counts = BTreeMap::new();
    for spec in layers.iter().filter_map(LayerCacheSpec::state) {
        *counts.entry(spec.cell_bytes()).or_default() += rank.shard(spec.cells()).len();
    }
    counts
}

/// One rank's cells. Every block of a state has as many of each size.
pub struct StateLayout {
    rank: Rank,
    regions: BTreeMap<usize, Region>,
    block_bytes: usize,
}

/// The part of a block for the cells of one size.
struct Region {
    offset: usize,
    per_block: usize,
    next_cell: usize,
}

impl StateLayout {
    pub fn new(layers: &[LayerCacheSpec], rank: Rank, state_blocks: usize) -> Self {
        let mut regions = BTreeMap::new();
        let mut offset = 0;
        for (size, count) in cell_counts(layers, rank) {
            let per_block = count.div_ceil(state_blocks);
            regions.insert(
                size,
                Region {
                    offset,
                    per_block,
                    next_cell: 0,
                },
            );
            offset += per_block * size;
        }
        Self {
            rank,
            regions,
            block_bytes: offset,
        }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// Gives the next layer its cells.
    pub fn place(&mut self, spec: StateSpec) -> Cells {
        let stride = spec.cell_bytes();
        let region = self
            .regions
            .get_mut(&stride)
            .expect("all layers have been counted");
        let first = region.next_cell;
        region.next_cell += self.rank.shard(spec.cells()).len();
        Cells {
            spec,
            first,
            per_block: region.per_block,
            offset: region.offset,
            stride,
        }
    }
}
