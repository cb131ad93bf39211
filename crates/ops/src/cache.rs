//! What layers keep between steps, and where in the cache's blocks.
//!
//! All blocks have one size, so one pool serves every kind of layer, and what a window frees can go
//! to any of them.

use std::ops::Range;

use crate::{BLOCK_TOKENS, Float, GatedDeltaHeads, Heads, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerCacheSpec {
    Pages(AttentionSpec),
    /// It reads the pages of this earlier layer.
    Shared(usize),
    /// A state of one size, however long the sequence.
    State(GatedDeltaHeads),
}

/// Keys and values for each position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionSpec {
    pub heads: Heads,
    /// How many positions a token can see, itself included.
    pub window: Option<usize>,
    /// Whether the keys are the values too, and are kept once.
    pub is_latent: bool,
}

/// What a scheduler must know of a cache. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroups {
    /// One for each group of layers whose pages share blocks. There is at least one.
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
    /// Of its recurrent layers.
    pub recurrent: Option<GatedDeltaHeads>,
    places: Vec<Place>,
    /// A *cell* is the state of one head in one layer.
    cells_per_block: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Pages(Pages),
    FirstCell(usize),
}

/// Where a layer's keys and values are. A block has a *page* for each of the rank's KV heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub spec: AttentionSpec,
    pub group: usize,
    /// Of the first page, within a block.
    pub offset: usize,
    pub page_bytes: usize,
}

impl AttentionSpec {
    /// For a head that is padded to sixteen numbers.
    fn page_bytes(&self, float: Float) -> usize {
        BLOCK_TOKENS
            * self.heads.dim.next_multiple_of(16)
            * float.bytes()
            * if self.is_latent { 1 } else { 2 }
    }

    fn bytes(&self, float: Float, rank: Rank) -> usize {
        self.heads.shard(rank).1.len() * self.page_bytes(float)
    }
}

impl LayerCacheSpec {
    pub fn pages(heads: Heads, window: Option<usize>) -> Self {
        Self::Pages(AttentionSpec {
            heads,
            window,
            is_latent: false,
        })
    }

    fn paging(&self) -> Option<AttentionSpec> {
        if let Self::Pages(paging) = self {
            Some(*paging)
        } else {
            None
        }
    }

    fn state(&self) -> Option<GatedDeltaHeads> {
        if let Self::State(heads) = self {
            Some(*heads)
        } else {
            None
        }
    }
}

/// Sorts layers into groups. Gives the groups, each layer's, and the size of a block on a rank that
/// has everything.
fn group(layers: &[LayerCacheSpec], float: Float) -> (Vec<Option<usize>>, Vec<usize>, usize) {
    let mut kinds: Vec<(AttentionSpec, Vec<usize>)> = Vec::new();
    for (index, paging) in layers
        .iter()
        .enumerate()
        .filter_map(|(index, kept)| Some((index, kept.paging()?)))
    {
        match kinds.iter_mut().find(|(own, _)| *own == paging) {
            Some((_, members)) => members.push(index),
            None => kinds.push((paging, vec![index])),
        }
    }
    kinds.sort_by_key(|(paging, _)| paging.window);
    let sizes: Vec<_> = kinds
        .iter()
        .map(|(paging, members)| (paging.bytes(float, Rank::ONLY), members.len()))
        .collect();
    let counts = |block: usize| {
        sizes
            .iter()
            .map(move |&(bytes, layers)| layers.div_ceil(block / bytes))
    };
    // The largest block among those that waste the least.
    let blocks = sizes
        .iter()
        .flat_map(|&(bytes, layers)| (1..=layers).map(move |count| count * bytes));
    let blocks = blocks.filter(|&block| sizes.iter().all(|&(bytes, _)| bytes <= block));
    let block = blocks
        .min_by_key(|&block| (counts(block).sum::<usize>() * block, !block))
        .unwrap_or(0);

    let mut windows = Vec::new();
    let mut groups = vec![0; layers.len()];
    // Layers are dealt out in turn, so that each pipeline stage has about as many of one group as
    // of another.
    for ((paging, members), count) in kinds.iter().zip(counts(block)) {
        members
            .iter()
            .enumerate()
            .for_each(|(at, &layer)| groups[layer] = windows.len() + at % count);
        windows.resize(windows.len() + count, paging.window);
    }
    windows.extend(windows.is_empty().then_some(Some(1)));
    (windows, groups, block)
}

impl CacheSpec {
    pub fn whole(layers: &[LayerCacheSpec], float: Float) -> Self {
        Self::new(layers, 0..layers.len(), Rank::ONLY, float)
    }

    /// For a rank that has its share of the `own` layers, which count from 0. All recurrent layers
    /// must be alike.
    pub fn new(layers: &[LayerCacheSpec], own: Range<usize>, rank: Rank, float: Float) -> Self {
        let (windows, groups, whole_block) = group(layers, float);
        let all_cells: usize = layers
            .iter()
            .filter_map(LayerCacheSpec::state)
            .map(|heads| heads.value)
            .sum();
        let cell_bytes = layers
            .iter()
            .find_map(LayerCacheSpec::state)
            .map_or(1, |heads| heads.cell_bytes());
        let state_blocks = all_cells.div_ceil((whole_block / cell_bytes).max(1));

        let mut filled = vec![0; windows.len()];
        let mut cells = 0;
        let mut places = Vec::new();
        for index in own.clone() {
            places.push(match layers[index] {
                LayerCacheSpec::Pages(paging) => {
                    let group = groups[index];
                    let offset = filled[groups[index]];
                    filled[group] += paging.bytes(float, rank);
                    Place::Pages(Pages {
                        spec: paging,
                        group,
                        offset,
                        page_bytes: paging.page_bytes(float),
                    })
                }
                LayerCacheSpec::Shared(source) => places[source - own.start],
                LayerCacheSpec::State(heads) => {
                    let first = cells;
                    cells += rank.shard(heads.value).len();
                    Place::FirstCell(first)
                }
            });
        }
        let cells_per_block = cells.div_ceil(state_blocks.max(1));
        let block_bytes = filled
            .into_iter()
            .fold(cells_per_block * cell_bytes, usize::max);
        let recurrent = layers[own].iter().find_map(LayerCacheSpec::state);
        Self {
            float,
            groups: CacheGroups {
                windows,
                state_blocks,
            },
            block_bytes,
            recurrent,
            places,
            cells_per_block,
        }
    }

    pub fn pages(&self, layer: usize) -> Pages {
        match self.places[layer] {
            Place::Pages(pages) => pages,
            Place::FirstCell(_) => unreachable!("a recurrent layer does not attend"),
        }
    }

    pub fn attention_specs(&self) -> impl Iterator<Item = AttentionSpec> {
        self.places.iter().filter_map(|place| {
            if let Place::Pages(pages) = place {
                Some(pages.spec)
            } else {
                None
            }
        })
    }

    /// The number of a layer's first cell, and how many cells each block of a state holds.
    pub fn cells(&self, layer: usize) -> (usize, usize) {
        match self.places[layer] {
            Place::FirstCell(first) => (first, self.cells_per_block),
            Place::Pages(_) => unreachable!("an attention layer has no state"),
        }
    }
}

impl CacheGroups {
    /// The most blocks that a sequence of `length` tokens holds at once, if a step takes up to
    /// `step` of them. One that goes on from a cached state holds that beside its own.
    pub fn blocks_for(&self, length: usize, step: usize) -> usize {
        let whole = length.div_ceil(BLOCK_TOKENS);
        let held = |window: usize| whole.min((window - 1 + step).div_ceil(BLOCK_TOKENS) + 1);
        self.windows
            .iter()
            .map(|window| window.map_or(whole, held))
            .sum::<usize>()
            + 2 * self.state_blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_of_two_sizes_fill_their_blocks() {
        let local = LayerCacheSpec::pages(
            Heads {
                query: 32,
                kv: 16,
                dim: 256,
            },
            Some(1024),
        );
        let global = LayerCacheSpec::pages(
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
        let state = LayerCacheSpec::State(heads);
        let layers = [
            state,
            state,
            state,
            LayerCacheSpec::pages(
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
        for (own, rank) in [0..3, 3..32]
            .into_iter()
            .flat_map(|own| Rank::all(7).map(move |rank| (own.clone(), rank)))
        {
            let spec = CacheSpec::new(&layers, own.clone(), rank, Float::Bf16);
            let (first, each) = spec.cells(own.len() - 2);
            assert_eq!(spec.groups, whole.groups);
            assert!(first + rank.shard(32).len() <= each * spec.groups.state_blocks);
            assert!(each * heads.cell_bytes() <= spec.block_bytes);
        }
    }
}
