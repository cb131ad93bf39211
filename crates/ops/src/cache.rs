//! The layout of the paged KV cache and of recurrent states, like vLLM's hybrid KV cache manager.
//!
//! All blocks have one size, so one pool serves every kind of layer, and a block that leaves a
//! sliding window can go to any of them.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{BLOCK_TOKENS, Float, Heads, Rank, StateSpec};

/// The size of a block on a rank that caches nothing. The plan divides by it.
const MIN_BLOCK_BYTES: usize = 64;

/// What one layer keeps between steps, like vLLM's `KVCacheSpec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerCacheSpec {
    Attention(AttentionSpec),
    /// A state of one size, however long the sequence.
    State(StateSpec),
}

/// Keys and values for each position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionSpec {
    pub heads: Heads,
    /// The sliding window: how many positions a token can see, itself included.
    pub window: Option<usize>,
    /// With MLA the keys are the values too, and are cached once.
    pub is_mla: bool,
}

/// What a scheduler must know of a cache. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroups {
    /// The sliding window of each KV cache group, whose layers share a block table. There is at
    /// least one group.
    pub windows: Vec<Option<usize>>,
    /// The blocks that hold one state of all recurrent layers.
    pub state_blocks: usize,
}

/// One rank's cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    pub float: Float,
    pub groups: CacheGroups,
    pub block_bytes: usize,
    layers: Vec<LayerLayout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LayerLayout {
    Pages(Pages),
    Cells(Cells),
}

/// Where a layer's keys and values are. A block has a *page* for each of the rank's KV heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub spec: AttentionSpec,
    pub group: usize,
    /// The byte offset of the first page within a block.
    pub offset: usize,
    pub page_bytes: usize,
}

/// Where a layer's recurrent state is. It has a *cell* for each of the rank's heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cells {
    pub spec: StateSpec,
    /// The index of its first cell, counted through all the blocks of a state.
    pub first: usize,
    pub per_block: usize,
    /// The bytes from one cell to the next. All are padded to the model's largest.
    pub stride: usize,
}

impl AttentionSpec {
    /// Heads are padded to a multiple of 16 dimensions.
    fn page_bytes(&self, float: Float) -> usize {
        let key_bytes = BLOCK_TOKENS * self.heads.dim.next_multiple_of(16) * float.bytes();
        if self.is_mla {
            key_bytes
        } else {
            2 * key_bytes
        }
    }

    /// What one layer takes of a block.
    fn layer_bytes(&self, float: Float, rank: Rank) -> usize {
        self.heads.shard(rank).kv.len() * self.page_bytes(float)
    }
}

impl LayerCacheSpec {
    pub fn attention(heads: Heads, window: Option<usize>) -> Self {
        Self::Attention(AttentionSpec {
            heads,
            window,
            is_mla: false,
        })
    }

    fn state(&self) -> Option<StateSpec> {
        match self {
            Self::State(spec) => Some(*spec),
            _ => None,
        }
    }
}

/// The attention layers that have one spec.
struct UniformLayers {
    spec: AttentionSpec,
    indices: Vec<usize>,
    /// What each takes of a block, unsharded.
    layer_bytes: usize,
}

impl UniformLayers {
    fn num_groups(&self, block_bytes: usize) -> usize {
        self.indices.len().div_ceil(block_bytes / self.layer_bytes)
    }
}

/// A model's attention layers, sorted into KV cache groups.
struct Grouping {
    windows: Vec<Option<usize>>,
    group_of_layer: Vec<usize>,
    /// The size of a block on a rank that has all layers and heads.
    block_bytes: usize,
}

impl Grouping {
    fn new(layers: &[LayerCacheSpec], float: Float) -> Self {
        let mut kinds: Vec<UniformLayers> = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let LayerCacheSpec::Attention(spec) = *layer else {
                continue;
            };
            match kinds.iter_mut().find(|kind| kind.spec == spec) {
                Some(kind) => kind.indices.push(index),
                None => kinds.push(UniformLayers {
                    spec,
                    indices: vec![index],
                    layer_bytes: spec.layer_bytes(float, Rank::ONLY),
                }),
            }
        }
        kinds.sort_by_key(|kind| kind.spec.window);
        let block_bytes = best_block_bytes(&kinds);

        let mut windows = Vec::new();
        let mut group_of_layer = vec![0; layers.len()];
        for kind in &kinds {
            let num_groups = kind.num_groups(block_bytes);
            // Round-robin, so that each pipeline stage has about as many layers in every group.
            for (order, &layer) in kind.indices.iter().enumerate() {
                group_of_layer[layer] = windows.len() + order % num_groups;
            }
            windows.resize(windows.len() + num_groups, kind.spec.window);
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

/// The largest block among those that waste the least, or 0 without attention layers.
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

impl CacheSpec {
    /// For a rank that has all layers and heads.
    pub fn whole(layers: &[LayerCacheSpec], float: Float) -> Self {
        Self::new(layers, 0..layers.len(), Rank::ONLY, float)
    }

    /// For a rank that has its shard of the `local` layers, which may be none. The result numbers
    /// them from 0.
    pub fn new(layers: &[LayerCacheSpec], local: Range<usize>, rank: Rank, float: Float) -> Self {
        let grouping = Grouping::new(layers, float);
        let states = || layers.iter().filter_map(LayerCacheSpec::state);
        let total_cells: usize = states().map(|spec| spec.cells()).sum();
        let cell_stride = states().map(|spec| spec.cell_bytes()).fold(1, usize::max);
        let state_blocks = total_cells.div_ceil((grouping.block_bytes / cell_stride).max(1));
        let local_states = layers[local.clone()]
            .iter()
            .filter_map(LayerCacheSpec::state);
        let local_cells: usize = local_states
            .map(|spec| rank.shard(spec.cells()).len())
            .sum();
        let cells_per_block = local_cells.div_ceil(state_blocks.max(1));

        let mut group_bytes = vec![0; grouping.windows.len()];
        let mut next_cell = 0;
        let mut layouts = Vec::new();
        for index in local.clone() {
            let layout = match layers[index] {
                LayerCacheSpec::Attention(spec) => {
                    let group = grouping.group_of_layer[index];
                    let offset = group_bytes[group];
                    group_bytes[group] += spec.layer_bytes(float, rank);
                    LayerLayout::Pages(Pages {
                        spec,
                        group,
                        offset,
                        page_bytes: spec.page_bytes(float),
                    })
                }
                LayerCacheSpec::State(spec) => {
                    let first = next_cell;
                    next_cell += rank.shard(spec.cells()).len();
                    LayerLayout::Cells(Cells {
                        spec,
                        first,
                        per_block: cells_per_block,
                        stride: cell_stride,
                    })
                }
            };
            layouts.push(layout);
        }
        let page_bytes = group_bytes.into_iter().fold(MIN_BLOCK_BYTES, usize::max);
        Self {
            float,
            groups: CacheGroups {
                windows: grouping.windows,
                state_blocks,
            },
            block_bytes: page_bytes.max(cells_per_block * cell_stride),
            layers: layouts,
        }
    }

    pub fn pages(&self, layer: usize) -> Pages {
        match self.layers[layer] {
            LayerLayout::Pages(pages) => pages,
            LayerLayout::Cells(_) => unreachable!("a recurrent layer does not attend"),
        }
    }

    #[inline]
    pub fn cells(&self, layer: usize) -> Cells {
        match self.layers[layer] {
            LayerLayout::Cells(cells) => cells,
            LayerLayout::Pages(_) => unreachable!("an attention layer has no state"),
        }
    }

    pub fn attention_specs(&self) -> impl Iterator<Item = AttentionSpec> {
        self.layers.iter().filter_map(|layout| match layout {
            LayerLayout::Pages(pages) => Some(pages.spec),
            LayerLayout::Cells(_) => None,
        })
    }

    pub fn state_specs(&self) -> impl Iterator<Item = StateSpec> {
        self.layers.iter().filter_map(|layout| match layout {
            LayerLayout::Cells(cells) => Some(cells.spec),
            LayerLayout::Pages(_) => None,
        })
    }
}

impl CacheGroups {
    /// The most blocks that a sequence of `length` tokens holds at once, if a step takes up to
    /// `chunk_size` of them. One that resumes from a state checkpoint holds two states.
    pub fn blocks_for(&self, length: usize, chunk_size: usize) -> usize {
        let full = length.div_ceil(BLOCK_TOKENS);
        let mut blocks = 2 * self.state_blocks;
        for window in &self.windows {
            blocks += match window {
                Some(window) => full.min((window - 1 + chunk_size).div_ceil(BLOCK_TOKENS) + 1),
                None => full,
            };
        }
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{GatedDeltaHeads, ShortConvShape};

    #[test]
    fn layers_of_two_sizes_fill_their_blocks() {
        let local = LayerCacheSpec::attention(
            Heads {
                query: 32,
                kv: 16,
                dim: 256,
            },
            Some(1024),
        );
        let global = LayerCacheSpec::attention(
            Heads {
                query: 32,
                kv: 4,
                dim: 512,
            },
            None,
        );
        let spec = CacheSpec::whole(
            &[[local; 5].as_slice(), &[global]].concat().repeat(10),
            Float::Bf16,
        );
        assert_eq!(
            spec.groups.windows,
            [vec![None], vec![Some(1024); 10]].concat()
        );
        assert_eq!(spec.block_bytes, 10 * BLOCK_TOKENS * 2 * 4 * 512 * 2);
    }

    #[test]
    fn all_ranks_and_stages_have_the_same_groups_and_room_for_their_cells() {
        let heads = GatedDeltaHeads {
            key: 16,
            value: 32,
            key_dim: 128,
            value_dim: 128,
            conv_kernel_size: 4,
        };
        let state = LayerCacheSpec::State(StateSpec::GatedDeltaNet(heads));
        let layers = [
            state,
            state,
            state,
            LayerCacheSpec::attention(
                Heads {
                    query: 16,
                    kv: 4,
                    dim: 256,
                },
                None,
            ),
        ]
        .repeat(8);
        let whole = CacheSpec::whole(&layers, Float::Bf16);
        for local in [0..3, 3..32] {
            for rank in Rank::all(7) {
                let spec = CacheSpec::new(&layers, local.clone(), rank, Float::Bf16);
                let cells = spec.cells(local.len() - 2);
                assert_eq!(spec.groups, whole.groups);
                assert!(
                    cells.first + rank.shard(32).len()
                        <= cells.per_block * spec.groups.state_blocks
                );
                assert!(cells.per_block * heads.cell_bytes() <= spec.block_bytes);
            }
        }
    }

    #[test]
    fn cells_of_different_sizes_are_padded_to_the_largest() {
        let [small, large] = [2, 5].map(|conv_kernel_size| {
            StateSpec::ShortConv(ShortConvShape {
                channels: 40,
                conv_kernel_size,
            })
        });
        let layers = [small, large].map(LayerCacheSpec::State);
        let spec = CacheSpec::whole(&layers, Float::Bf16);
        assert_eq!(spec.cells(0).stride, large.cell_bytes());
        assert_eq!(spec.cells(1).first, small.cells());
        assert!(spec.groups.state_blocks * spec.block_bytes >= 6 * large.cell_bytes());
    }

    #[test]
    fn a_rank_without_layers_has_blocks_of_some_size() {
        let layers = [LayerCacheSpec::attention(
            Heads {
                query: 4,
                kv: 2,
                dim: 64,
            },
            None,
        )];
        let spec = CacheSpec::new(&layers, 1..1, Rank::ONLY, Float::Bf16);
        assert_eq!(spec.groups, CacheSpec::whole(&layers, Float::Bf16).groups);
        assert!(spec.block_bytes > 0);
        assert!(CacheSpec::whole(&[], Float::Bf16).block_bytes > 0);
    }
}
