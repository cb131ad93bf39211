//! Paged attention: a batch's metadata, the cache write, and the prefill and split-KV decode
//! launches.

use std::ops::Range;
use std::sync::Arc;

use ops::{Attention, BLOCK_TOKENS, Batch, Device, HeadRotation, KvSource, Slice};

use crate::Cuda;
use crate::fast_path::FastPath;
use crate::kv_cache::Cache;
use crate::memory::Tensor;
use crate::params::{
    Address, AttentionParams, CacheKvParams, KvCacheView, NormParams, QueryTile, SelectionView,
    View,
};
use crate::queue::Section;

/// Queries per block of the decode kernel, which has one warp.
pub const DECODE_QUERIES: usize = 16;
const MAX_KV_SPLITS: usize = 32;

/// Queries per block of the prefill kernel, which has four warps. Large heads leave registers for
/// fewer.
pub fn prefill_queries(dim: usize) -> usize {
    if dim <= 128 { 128 } else { 64 }
}

/// What staged tables describe. All layers of one cache group share them until the next flush.
pub struct BatchKey {
    slices: Vec<Slice>,
    cache: Address,
    group: usize,
}

/// How a layer's queries are cut into tiles. Layers of one group may differ in it.
#[derive(Clone, Copy, PartialEq)]
struct Tiling {
    queries_per_kv: usize,
    prefill_queries: usize,
    /// For the sparse kernel: a tile stays within a run of this many queries, which have one
    /// selection.
    sparse_run: Option<usize>,
}

/// A batch's staged tables.
pub struct AttentionMetadata {
    key: BatchKey,
    tiling: Tiling,
    slot_mapping: Address,
    decode: QueryTiles,
    prefill: QueryTiles,
}

#[derive(Clone, Copy)]
struct QueryTiles {
    address: Address,
    count: usize,
}

impl BatchKey {
    pub fn new(batch: &Batch, cache: &Cache, group: usize) -> Self {
        Self {
            slices: batch.slices.clone(),
            cache: cache.region.address,
            group,
        }
    }

    pub fn matches(&self, batch: &Batch, cache: &Cache, group: usize) -> bool {
        self.cache == cache.region.address
            && self.group == group
            && self.slices.len() == batch.slices.len()
            && self
                .slices
                .iter()
                .zip(&batch.slices)
                .all(|(a, b)| is_same_slice(a, b))
    }
}

fn is_same_slice(a: &Slice, b: &Slice) -> bool {
    a.start == b.start
        && a.len == b.len
        && a.bidirectional_len == b.bidirectional_len
        && Arc::ptr_eq(&a.block_tables, &b.block_tables)
}

/// Whether any token has too many keys for its layer's indexer to select them all.
fn drops_keys(attention: &Attention<Cuda>, batch: &Batch) -> bool {
    attention.options.selection.is_some_and(|selection| {
        let mut ends = batch.slices.iter().map(|slice| slice.start + slice.len);
        ends.any(|end| end > selection.first_sparse_position())
    })
}

/// Cuts `queries` into tiles of at most `size`, none of which crosses a multiple of `run`.
fn cut_into_tiles(queries: usize, run: usize, size: usize) -> Vec<Range<usize>> {
    let tiles_of_run = |start: usize| {
        let end = start + run;
        (start..end)
            .step_by(size)
            .map(move |first| first..end.min(first + size))
    };
    (0..queries)
        .step_by(run.max(1))
        .flat_map(tiles_of_run)
        .collect()
}

impl Cuda {
    fn tiling(&self, attention: &Attention<Self>, batch: &Batch, cache: &Cache) -> Tiling {
        let heads = attention.heads;
        let queries_per_kv = heads.queries_per_kv();
        let is_flash = cache
            .attention_kernels(attention.cache_layer)
            .flash
            .is_some()
            && self.is_enabled(FastPath::FlashAttention);
        let selection = attention.options.selection;
        let selection = selection.filter(|_| is_flash && drops_keys(attention, batch));
        let sparse_run = selection.and_then(|selection| {
            let divides_both = |&run: &usize| {
                queries_per_kv.is_multiple_of(run)
                    && (heads.query / selection.groups).is_multiple_of(run)
            };
            (1..=queries_per_kv).rfind(divides_both)
        });
        Tiling {
            queries_per_kv,
            prefill_queries: prefill_queries(heads.dim),
            sparse_run,
        }
    }

    /// Stages the metadata, unless an earlier layer has.
    fn metadata(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cache: &Cache,
    ) -> &AttentionMetadata {
        let group = cache.spec.pages(attention.cache_layer).group;
        let tiling = self.tiling(attention, batch, cache);
        let known = self.attention_metadata.iter().position(|metadata| {
            metadata.tiling == tiling && metadata.key.matches(batch, cache, group)
        });
        if let Some(index) = known {
            return &self.attention_metadata[index];
        }
        let metadata = self.stage_metadata(tiling, batch, cache, group);
        self.attention_metadata.push(metadata);
        &self.attention_metadata[self.attention_metadata.len() - 1]
    }

    fn stage_metadata(
        &mut self,
        tiling: Tiling,
        batch: &Batch,
        cache: &Cache,
        group: usize,
    ) -> AttentionMetadata {
        let mut slots = Vec::new();
        for (slice, position) in batch.rows() {
            let block = slice.block_tables[group][position / BLOCK_TOKENS];
            slots.push(block * BLOCK_TOKENS as u32 + (position % BLOCK_TOKENS) as u32);
        }
        let slot_mapping = self.queue.stage(Section::Direct, &slots);
        let window = cache.spec.groups.windows[group].unwrap_or(usize::MAX);
        let mut decode = Vec::new();
        let mut prefill = Vec::new();
        let mut row = 0;
        for slice in &batch.slices {
            let context = match slice.bidirectional_len {
                Some(len) => 0..len,
                None => (slice.start + 1).saturating_sub(window)..slice.start + slice.len,
            };
            let first_page = context.start / BLOCK_TOKENS;
            let blocks = &slice.block_tables[group][first_page..context.end.div_ceil(BLOCK_TOKENS)];
            let block_table = self.queue.stage(Section::Indirect, blocks);
            let queries = slice.len * tiling.queries_per_kv;
            let is_prefill =
                tiling.sparse_run.is_none() && slice.len > 1 && queries > 2 * DECODE_QUERIES;
            let tiles = if is_prefill {
                &mut prefill
            } else {
                &mut decode
            };
            let tile_queries = if is_prefill {
                tiling.prefill_queries
            } else {
                DECODE_QUERIES
            };
            let run = tiling.sparse_run.unwrap_or(queries);
            // The last queries have the longest contexts, so they start first.
            for tile in cut_into_tiles(queries, run, tile_queries).into_iter().rev() {
                tiles.push(QueryTile {
                    block_table,
                    first_page: first_page as u32,
                    row: row as u32,
                    start: slice.start as u32,
                    bidirectional_len: slice.bidirectional_len.unwrap_or(0) as u32,
                    first_query: tile.start as u32,
                    queries: tile.len() as u32,
                });
            }
            row += slice.len;
        }
        let mut stage_tiles = |tiles: &[QueryTile]| QueryTiles {
            address: self.queue.stage(Section::Direct, tiles),
            count: tiles.len(),
        };
        AttentionMetadata {
            key: BatchKey::new(batch, cache, group),
            tiling,
            slot_mapping,
            decode: stage_tiles(&decode),
            prefill: stage_tiles(&prefill),
        }
    }

    fn cache_view(&self, attention: &Attention<Self>, cache: &Cache) -> KvCacheView {
        let shard = attention.heads.shard(self.rank());
        let scales = attention.kv_scales.as_ref();
        KvCacheView {
            base: cache.region.address + cache.spec.pages(attention.cache_layer).offset as u64,
            block_bytes: cache.spec.block_bytes as u64,
            key_scale: scales.map_or(0, |scales| scales.k_scale.address),
            value_scale: scales.map_or(0, |scales| scales.v_scale.address),
            heads: shard.kv.len() as u32,
            first_query: shard.query.start as u32,
            end_query: shard.query.end as u32,
            padding: 0,
        }
    }

    pub(crate) fn launch_rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cos_sin: Option<&Tensor>,
        qkv: &Tensor,
        cache: &Cache,
    ) {
        let heads = attention.heads;
        let shard = heads.shard(self.rank());
        let kv_parts = match attention.kv_source {
            KvSource::Shared => 0,
            KvSource::Mla => 1,
            KvSource::Own => 2,
        };
        let mut cos_sin = cos_sin;
        if let Some(cos_sin) = cos_sin.take_if(|_| attention.options.norms_after_rope) {
            let rotation = HeadRotation {
                head_dim: heads.dim,
                style: attention.options.rope_style,
                is_inverse: false,
            };
            let keys = if kv_parts > 0 { heads.kv } else { 0 };
            self.launch_rotate_heads(rotation, heads.query + keys, cos_sin, qkv);
        }
        let mut query_scales = 0;
        if let Some(scale) = attention.options.query_scale {
            let factors = Vec::from_iter(batch.rows().map(|(_, position)| scale.at(position)));
            query_scales = self.queue.stage(Section::Direct, &factors);
        }
        let normed_dim = attention
            .k_norm
            .as_ref()
            .map_or(heads.dim, |norm| norm.weight.bytes / 4);
        let params = CacheKvParams {
            qkv: qkv.view(),
            cos_sin: cos_sin.map(Tensor::view).unwrap_or_default(),
            cache: self.cache_view(attention, cache),
            query_norm: NormParams::new(attention.q_norm.as_ref()),
            key_norm: NormParams::new(attention.k_norm.as_ref()),
            value_norm: NormParams::new(attention.v_norm.as_ref()),
            slot_mapping: self.metadata(attention, batch, cache).slot_mapping,
            query_scales,
            key_column: heads.key_column(shard.kv.start) as u32,
            value_column: heads.value_column(shard.kv.start) as u32,
            pairs: cos_sin.map_or(0, |cos_sin| cos_sin.columns as u32 / 2),
            kv_parts: kv_parts as u32,
            mla_rope_dim: (heads.dim - normed_dim) as u32,
            padding: 0,
        };
        let kernel = cache
            .attention_kernels(attention.cache_layer)
            .rope_and_cache_kv;
        let warps = shard.query.len() + kv_parts * shard.kv.len();
        self.queue
            .launch(kernel, [qkv.rows, warps.div_ceil(4), 1], params);
    }

    pub(crate) fn launch_attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: View,
        selected: Option<&Tensor>,
        cache: &Cache,
        out: View,
    ) {
        let heads = attention.heads;
        let kv_heads = heads.shard(self.rank()).kv;
        let window = cache.spec.pages(attention.cache_layer).spec.window;
        let kernels = cache.attention_kernels(attention.cache_layer);
        let &AttentionMetadata {
            decode,
            prefill,
            tiling,
            ..
        } = self.metadata(attention, batch, cache);
        let mut selection = SelectionView::default();
        if let Some((shape, selected)) = attention.options.selection.zip(selected) {
            selection = SelectionView {
                blocks: selected.view().values,
                stride: selected.view().stride,
                len: shape.len as u32,
                block_size: shape.block_size as u32,
                heads_per_group: (heads.query / shape.groups) as u32,
                first_sparse_position: shape.first_sparse_position() as u64,
            };
        }
        let mut decode_params = AttentionParams {
            qkv,
            out,
            cache: self.cache_view(attention, cache),
            selection,
            tiles: decode.address,
            partials: self.scratch.shared.address,
            sinks: attention.sinks.as_ref().map_or(0, |sinks| sinks.address),
            first_head: kv_heads.start as u32,
            queries_per_kv: heads.queries_per_kv() as u32,
            window: window
                .and_then(|window| window.try_into().ok())
                .unwrap_or(u32::MAX),
            splits: 1,
            scale: attention.scale,
            soft_cap: attention.soft_cap.unwrap_or(0.0),
        };
        let prefill_params = AttentionParams {
            tiles: prefill.address,
            ..decode_params
        };
        let decode_grid = |depth| [decode.count, kv_heads.len(), depth];
        let prefill_grid = |depth| [prefill.count, kv_heads.len(), depth];
        if let Some(flash) = kernels.flash
            && self.is_enabled(FastPath::FlashAttention)
        {
            self.queue
                .launch(flash.prefill, prefill_grid(1), prefill_params);
            let splits = self.kv_splits(decode.count * kv_heads.len(), heads.dim);
            decode_params.splits = splits as u32;
            let kernel = if tiling.sparse_run.is_some() {
                flash.sparse
            } else {
                flash.decode
            };
            self.queue
                .launch(kernel, decode_grid(splits), decode_params);
            if splits > 1 {
                self.queue.launch(
                    kernels.merge_states,
                    decode_grid(DECODE_QUERIES),
                    decode_params,
                );
            }
        } else {
            self.queue
                .launch(kernels.simple, decode_grid(DECODE_QUERIES), decode_params);
            let grid = prefill_grid(prefill_queries(heads.dim));
            self.queue.launch(kernels.simple, grid, prefill_params);
        }
    }

    /// The number of KV splits with which `blocks` decode blocks fill the GPU. It must not depend
    /// on context lengths, or a CUDA graph could not be replayed.
    fn kv_splits(&self, blocks: usize, dim: usize) -> usize {
        let blocks = blocks.max(1);
        let split_bytes = blocks * DECODE_QUERIES * (dim + 2) * 4;
        (8 * self.gpu.multiprocessors / blocks)
            .min(self.scratch.shared.bytes / split_bytes)
            .clamp(1, MAX_KV_SPLITS)
    }
}
