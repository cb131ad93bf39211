//! The layout of the paged KV cache and of recurrent states, like vLLM's hybrid KV cache manager.
//!
//! All blocks have one size, so one pool serves every kind of layer, and a block that leaves a
//! sliding window can go to any of them.

mod dtype;
mod grouping;

use std::ops::Range;

use crate::{BLOCK_TOKENS, Float, Heads, Rank, StateSpec};
pub use dtype::KvCacheDtype;
use grouping::{Grouping, StateLayout};

/// The size of a block on a rank that caches nothing. The plan divides by it.
const MIN_BLOCK_BYTES: usize = 64;

/// What one layer keeps between steps, like vLLM's `KVCacheSpec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerCacheSpec {
    Attention(AttentionSpec),
    /// A state of one size, however long the sequence.
    State(StateSpec),
    Entries(EntrySpec),
}

/// One row of numbers for each run of tokens, such as an indexer's keys or compressed KV. Every
/// rank has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntrySpec {
    pub width: usize,
    pub tokens_per_entry: usize,
    /// How many positions back an entry is still read, its own included.
    pub window: Option<usize>,
    pub float: Float,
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
    pub dtype: KvCacheDtype,
    pub groups: CacheGroups,
    pub block_bytes: usize,
    layers: Vec<LayerLayout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LayerLayout {
    Pages(Pages),
    Cells(Cells),
    Entries(Entries),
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
    /// The index of its first cell among those of its size, through all the blocks of a state.
    pub first: usize,
    pub per_block: usize,
    /// The byte offset within a block at which cells of its size begin.
    pub offset: usize,
    /// The bytes from one cell to the next.
    pub stride: usize,
}

/// Where a layer's entries are. Each lies in the block of its last token, so that a block depends
/// on no later token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entries {
    pub spec: EntrySpec,
    pub group: usize,
    /// The byte offset of the first entry within a block.
    pub offset: usize,
}

impl EntrySpec {
    /// Entries are padded to a multiple of 32 numbers, and so to whole cache lines.
    pub fn entry_bytes(&self) -> usize {
        self.width.next_multiple_of(32) * self.float.bytes()
    }

    fn layer_bytes(&self) -> usize {
        BLOCK_TOKENS.div_ceil(self.tokens_per_entry) * self.entry_bytes()
    }
}

impl Entries {
    /// An entry's index in the group's block table, and its byte offset within that block.
    #[inline]
    pub fn locate(&self, entry: usize) -> (usize, usize) {
        let last_position = (entry + 1) * self.spec.tokens_per_entry - 1;
        let slot = last_position % BLOCK_TOKENS / self.spec.tokens_per_entry;
        (
            last_position / BLOCK_TOKENS,
            self.offset + slot * self.spec.entry_bytes(),
        )
    }
}

impl AttentionSpec {
    /// Heads are padded to a multiple of 16 dimensions.
    fn page_bytes(&self, dtype: KvCacheDtype) -> usize {
        let key_bytes = BLOCK_TOKENS * self.heads.dim.next_multiple_of(16) * dtype.bytes();
        let value_bytes = if self.is_mla { 0 } else { key_bytes };
        key_bytes + dtype.scale_bytes() + value_bytes
    }

    /// What one layer takes of a block.
    fn layer_bytes(&self, dtype: KvCacheDtype, rank: Rank) -> usize {
        self.heads.shard(rank).kv.len() * self.page_bytes(dtype)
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

    pub fn is_mla(&self) -> bool {
        matches!(self, Self::Attention(spec) if spec.is_mla)
    }

    fn state(&self) -> Option<StateSpec> {
        match self {
            Self::State(spec) => Some(*spec),
            _ => None,
        }
    }

    fn window(&self) -> Option<usize> {
        match self {
            Self::Attention(spec) => spec.window,
            Self::Entries(spec) => spec.window,
            Self::State(_) => None,
        }
    }

    /// What it takes of each block of its group. A state is in no group.
    fn layer_bytes(&self, dtype: KvCacheDtype, rank: Rank) -> Option<usize> {
        match self {
            Self::Attention(spec) => Some(spec.layer_bytes(dtype, rank)),
            Self::Entries(spec) => Some(spec.layer_bytes()),
            Self::State(_) => None,
        }
    }
}

impl CacheSpec {
    /// For a rank that has all layers and heads.
    pub fn whole(layers: &[LayerCacheSpec], dtype: KvCacheDtype) -> Self {
        Self::new(layers, 0..layers.len(), Rank::ONLY, dtype)
    }

    /// For a rank that has its shard of the `local` layers, which may be none. The result numbers
    /// them from 0.
    pub fn new(
        layers: &[LayerCacheSpec],
        local: Range<usize>,
        rank: Rank,
        dtype: KvCacheDtype,
    ) -> Self {
        // MLA's RoPE dimensions can dwarf the others, so they cannot share a scale.
        let dtype = match dtype {
            KvCacheDtype::Auto if layers.iter().any(LayerCacheSpec::is_mla) => KvCacheDtype::Bf16,
            _ => dtype,
        };
        let grouping = Grouping::new(layers, dtype);
        let state_blocks = grouping::state_blocks(layers, grouping.block_bytes);
        let mut states = StateLayout::new(&layers[local.clone()], rank, state_blocks);

        let mut group_bytes = vec![0; grouping.windows.len()];
        let mut layouts = Vec::new();
        for index in local.clone() {
            let group = grouping.group_of_layer[index];
            let offset = group_bytes[group];
            group_bytes[group] += layers[index].layer_bytes(dtype, rank).unwrap_or(0);
            let layout = match layers[index] {
                LayerCacheSpec::Attention(spec) => LayerLayout::Pages(Pages {
                    spec,
                    group,
                    offset,
                    page_bytes: spec.page_bytes(dtype),
                }),
                LayerCacheSpec::Entries(spec) => LayerLayout::Entries(Entries {
                    spec,
                    group,
                    offset,
                }),
                LayerCacheSpec::State(spec) => LayerLayout::Cells(states.place(spec)),
            };
            layouts.push(layout);
        }
        let page_bytes = group_bytes.into_iter().fold(MIN_BLOCK_BYTES, usize::max);
        Self {
            dtype,
            groups: CacheGroups {
                windows: grouping.windows,
                state_blocks,
            },
            block_bytes: page_bytes.max(states.block_bytes()),
            layers: layouts,
        }
    }

    pub fn pages(&self, layer: usize) -> Pages {
        match self.layers[layer] {
            LayerLayout::Pages(pages) => pages,
            _ => unreachable!("only attention has pages"),
        }
    }

    #[inline]
    pub fn cells(&self, layer: usize) -> Cells {
        match self.layers[layer] {
            LayerLayout::Cells(cells) => cells,
            _ => unreachable!("only a recurrent layer has a state"),
        }
    }

    pub fn entries(&self, layer: usize) -> Entries {
        match self.layers[layer] {
            LayerLayout::Entries(entries) => entries,
            _ => unreachable!("the layer was not declared to have entries"),
        }
    }

    pub fn entry_specs(&self) -> impl Iterator<Item = EntrySpec> {
        self.layers.iter().filter_map(|layout| match layout {
            LayerLayout::Entries(entries) => Some(entries.spec),
            _ => None,
        })
    }

    pub fn has_entries(&self) -> bool {
        self.entry_specs().next().is_some()
    }

    /// Whether a block may have held something other than keys and values, whose bits can then read
    /// as NaN.
    pub fn has_mixed_blocks(&self) -> bool {
        self.groups.state_blocks > 0 || self.has_entries()
    }

    pub fn attention_specs(&self) -> impl Iterator<Item = AttentionSpec> {
        self.layers.iter().filter_map(|layout| match layout {
            LayerLayout::Pages(pages) => Some(pages.spec),
            _ => None,
        })
    }

    pub fn state_specs(&self) -> impl Iterator<Item = StateSpec> {
        self.layers.iter().filter_map(|layout| match layout {
            LayerLayout::Cells(cells) => Some(cells.spec),
            _ => None,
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
            KvCacheDtype::Bf16,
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
            decays_by_channel: false,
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
        let whole = CacheSpec::whole(&layers, KvCacheDtype::Bf16);
        for local in [0..3, 3..32] {
            for rank in Rank::all(7) {
                let spec = CacheSpec::new(&layers, local.clone(), rank, KvCacheDtype::Bf16);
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
    fn cells_of_different_sizes_are_not_padded_and_do_not_overlap() {
        let [small, large] = [2, 8].map(|conv_kernel_size| {
            StateSpec::ShortConv(ShortConvShape {
                channels: 4096,
                conv_kernel_size,
            })
        });
        let layers = [small, large, small, large].map(LayerCacheSpec::State);
        let spec = CacheSpec::whole(&layers, KvCacheDtype::Bf16);
        let mut places = Vec::new();
        for layer in 0..layers.len() {
            let cells = spec.cells(layer);
            for index in cells.first..cells.first + cells.spec.cells() {
                let offset = cells.offset + index % cells.per_block * cells.stride;
                assert!(offset + cells.stride <= spec.block_bytes);
                let start = index / cells.per_block * spec.block_bytes + offset;
                places.push(start..start + cells.spec.cell_bytes());
            }
        }
        places.sort_by_key(|place| place.start);
        assert!(places.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let needed: usize = places.iter().map(Range::len).sum();
        assert_eq!(spec.groups.state_blocks * spec.block_bytes, needed);
    }

    #[test]
    fn small_layers_with_one_window_share_a_group() {
        let entries = |width, tokens_per_entry, window| {
            LayerCacheSpec::Entries(EntrySpec {
                width,
                tokens_per_entry,
                window,
                float: Float::F16,
            })
        };
        let layers = [
            entries(2048, 1, Some(8)),
            entries(512, 4, None),
            entries(128, 4, None),
        ];
        let spec = CacheSpec::whole(&layers, KvCacheDtype::Bf16);
        assert_eq!(spec.groups.windows, [None, Some(8)]);
        assert_eq!(spec.entries(2).offset, 8 * 512 * 2);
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
        let spec = CacheSpec::new(&layers, 1..1, Rank::ONLY, KvCacheDtype::Bf16);
        assert_eq!(
            spec.groups,
            CacheSpec::whole(&layers, KvCacheDtype::Bf16).groups
        );
        assert!(spec.block_bytes > 0);
        assert!(CacheSpec::whole(&[], KvCacheDtype::Bf16).block_bytes > 0);
    }
}
