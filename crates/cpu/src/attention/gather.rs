//! Sparse attention. The keys that a token selects are gathered into pages of their own, a
//! partition at a time, and then take the same tiles as any others.

use std::ops::Range;
use std::slice::from_raw_parts;

use ops::{BLOCK_TOKENS, Entries, MAX_HEAD_DIM, Slice};

use super::partition::Partition;
use super::{AttentionTask, PARTITION_SIZE, PagedAttention};
use crate::simd::{LANES, Simd};
use crate::sparse::read_entry;
use crate::tensor::CpuTensor;

/// The keys that some heads of one token see, in order.
pub struct SparseKeys<'a> {
    pub len: usize,
    source: KeySource<'a>,
}

enum KeySource<'a> {
    /// Blocks of positions. The last may be cut short by the token's own.
    Blocks {
        indices: &'a [f32],
        block_size: usize,
    },
    /// A sliding window, and then compressed entries: those selected, or else all.
    Compressed {
        window: Range<usize>,
        entries: Entries,
        indices: Option<&'a [f32]>,
    },
}

enum Key<'a> {
    Position(usize),
    Entry(&'a Entries, usize),
}

impl SparseKeys<'_> {
    #[inline(always)]
    fn key(&self, index: usize) -> Key<'_> {
        match &self.source {
            &KeySource::Blocks {
                indices,
                block_size,
            } => Key::Position(
                indices[index / block_size] as usize * block_size + index % block_size,
            ),
            KeySource::Compressed {
                window,
                entries,
                indices,
            } => match index.checked_sub(window.len()) {
                None => Key::Position(window.start + index),
                Some(nth) => Key::Entry(
                    entries,
                    indices.map_or(nth, |indices| indices[nth] as usize),
                ),
            },
        }
    }

    /// Whether each page's worth of keys is a page of the cache.
    #[inline(always)]
    fn are_whole_pages(&self) -> bool {
        matches!(self.source, KeySource::Blocks { block_size, .. } if block_size.is_multiple_of(BLOCK_TOKENS))
    }
}

impl PagedAttention<'_> {
    /// How many of a slice's first tokens see a run of positions, and so can share tiles.
    pub(super) fn dense_tokens(&self, slice: &Slice) -> usize {
        if self.attention.compressed_layer.is_some() {
            return 0;
        }
        match self.attention.options.selection {
            Some(selection) => selection
                .first_sparse_position()
                .saturating_sub(slice.start)
                .min(slice.len),
            None => slice.len,
        }
    }

    fn heads_per_selection(&self) -> usize {
        let selection = self.attention.options.selection;
        self.attention.heads.query / selection.map_or(1, |selection| selection.groups)
    }

    /// The runs of (token, query head) pairs of one KV head that see the same keys.
    pub(super) fn sparse_runs(
        &self,
        kv_head: usize,
        tokens: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { start, end } = self.query_heads_of(kv_head);
        let size = self.heads_per_selection();
        tokens.flat_map(move |token| {
            let pair = move |head: usize| token * (end - start) + head.clamp(start, end) - start;
            (start / size..end.div_ceil(size))
                .map(move |group| pair(group * size)..pair((group + 1) * size))
        })
    }

    pub(super) fn sparse_keys<'b>(
        &self,
        task: &AttentionTask,
        selected: Option<&'b CpuTensor>,
    ) -> Option<SparseKeys<'b>> {
        let heads = self.query_heads_of(task.kv_head);
        let token = task.range.start / heads.len();
        if token < self.dense_tokens(task.slice) {
            return None;
        }
        let position = task.slice.start + token;
        let selection = self.attention.options.selection;
        let indices = selection.zip(selected).map(|(selection, selected)| {
            let group = (heads.start + task.range.start % heads.len()) / self.heads_per_selection();
            let row =
                &selected.row(task.first_row + token)[group * selection.len..][..selection.len];
            &row[..row.partition_point(|&index| index >= 0.0)]
        });
        if let Some(layer) = self.attention.compressed_layer {
            let entries = self.cache.spec.entries(layer);
            let window = self.first_visible(position)..position + 1;
            let complete = (position + 1) / entries.spec.tokens_per_entry;
            return Some(SparseKeys {
                len: window.len() + indices.map_or(complete, <[f32]>::len),
                source: KeySource::Compressed {
                    window,
                    entries,
                    indices,
                },
            });
        }
        let indices = indices?;
        let block_size = selection?.block_size;
        let last_start = *indices.last()? as usize * block_size;
        Some(SparseKeys {
            len: (indices.len() - 1) * block_size + block_size.min(position + 1 - last_start),
            source: KeySource::Blocks {
                indices,
                block_size,
            },
        })
    }

    /// One partition of a task's keys, with their values. `staged` has room for both.
    #[inline(always)]
    pub(super) fn gather<S: Simd>(
        &self,
        s: S,
        task: &AttentionTask,
        keys: &SparseKeys,
        partition: &mut Partition,
        staged: &mut [u8],
    ) {
        let start = partition.start;
        let page_bytes = self.layout.values_offset + self.layout.key_bytes;
        let firsts = (start..keys.len.min(start + PARTITION_SIZE)).step_by(BLOCK_TOKENS);
        for (block, (first, page)) in firsts.zip(staged.chunks_exact_mut(page_bytes)).enumerate() {
            let page = match keys.key(first) {
                Key::Position(position) if keys.are_whole_pages() && !self.pages.spec.is_mla => {
                    self.page(task, position / BLOCK_TOKENS).cast_const()
                }
                _ => {
                    self.fill_page(
                        s,
                        task,
                        keys,
                        first..keys.len.min(first + BLOCK_TOKENS),
                        page,
                    );
                    page.as_ptr()
                }
            };
            partition.keys[block] = page;
            partition.values[block] = page.wrapping_add(self.layout.values_offset);
        }
    }

    #[inline(always)]
    fn fill_page<S: Simd>(
        &self,
        s: S,
        task: &AttentionTask,
        keys: &SparseKeys,
        indices: Range<usize>,
        page: &mut [u8],
    ) {
        if indices.len() < BLOCK_TOKENS {
            // Unwritten values are multiplied by zero, so they must not read as NaN.
            page.fill(0);
        }
        let layout = &self.layout;
        let (key_page, value_page) = page.split_at_mut(layout.values_offset);
        let mut buffer = [0; _];
        let bytes = layout.position_bytes(&mut buffer);
        let mut floats = [0.0; MAX_HEAD_DIM];
        let floats = &mut floats[..self.attention.heads.dim.next_multiple_of(LANES)];
        for (slot, index) in indices.enumerate() {
            match keys.key(index) {
                Key::Position(position) => {
                    let source = self.page(task, position / BLOCK_TOKENS);
                    // SAFETY: the page is in bounds, and nothing writes to the cache while rows
                    // attend.
                    let source = unsafe { from_raw_parts(source, self.pages.page_bytes) };
                    let (source_keys, source_values) = source.split_at(layout.values_offset);
                    layout.read_key(source_keys, position % BLOCK_TOKENS, bytes);
                    layout.write_key(key_page, slot, bytes);
                    layout.copy_scales(source_keys, position % BLOCK_TOKENS, key_page, slot);
                    if !self.pages.spec.is_mla {
                        layout.read_value(source_values, position % BLOCK_TOKENS, bytes);
                    }
                }
                Key::Entry(entries, entry) => {
                    read_entry(s, self.cache, entries, task.slice, entry, floats);
                    layout.encode(floats, 1.0, bytes);
                    layout.write_key(key_page, slot, bytes);
                }
            }
            layout.write_value(value_page, slot, bytes);
        }
    }
}
