//! Paged attention: a batch's metadata, the cache write, and the prefill and split-KV decode
//! launches.

use std::sync::Arc;

use ops::{Attention, BLOCK_TOKENS, Batch, Device, KvSource, Slice};

use crate::Cuda;
use crate::fast_path::FastPath;
use crate::kv_cache::Cache;
use crate::memory::Tensor;
use crate::params::{
    Address, AttentionParams, CacheKvParams, KvCacheView, NormParams, QueryTile, View,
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

/// A batch's staged tables, which all layers of one cache group share until the next flush.
pub struct AttentionMetadata {
    slices: Vec<Slice>,
    cache: Address,
    group: usize,
    slot_mapping: Address,
    decode: QueryTiles,
    prefill: QueryTiles,
}

#[derive(Clone, Copy)]
struct QueryTiles {
    address: Address,
    count: usize,
}

impl AttentionMetadata {
    fn describes(&self, batch: &Batch, cache: &Cache, group: usize) -> bool {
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

impl Cuda {
    /// Stages the metadata, unless an earlier layer has.
    fn metadata(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cache: &Cache,
    ) -> &AttentionMetadata {
        let group = cache.spec.pages(attention.cache_layer).group;
        let known = self
            .attention_metadata
            .iter()
            .position(|metadata| metadata.describes(batch, cache, group));
        if let Some(index) = known {
            return &self.attention_metadata[index];
        }
        let metadata = self.stage_metadata(attention, batch, cache, group);
        self.attention_metadata.push(metadata);
        &self.attention_metadata[self.attention_metadata.len() - 1]
    }

    fn stage_metadata(
        &mut self,
        attention: &Attention<Self>,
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
            let queries = slice.len * attention.heads.queries_per_kv();
            let is_prefill = slice.len > 1 && queries > 2 * DECODE_QUERIES;
            let tiles = if is_prefill {
                &mut prefill
            } else {
                &mut decode
            };
            let tile_queries = if is_prefill {
                prefill_queries(attention.heads.dim)
            } else {
                DECODE_QUERIES
            };
            // The last queries have the longest contexts, so they start first.
            for first_query in (0..queries).step_by(tile_queries).rev() {
                tiles.push(QueryTile {
                    block_table,
                    first_page: first_page as u32,
                    row: row as u32,
                    start: slice.start as u32,
                    bidirectional_len: slice.bidirectional_len.unwrap_or(0) as u32,
                    first_query: first_query as u32,
                    queries: tile_queries.min(queries - first_query) as u32,
                });
            }
            row += slice.len;
        }
        let mut stage_tiles = |tiles: &[QueryTile]| QueryTiles {
            address: self.queue.stage(Section::Direct, tiles),
            count: tiles.len(),
        };
        AttentionMetadata {
            slices: batch.slices.clone(),
            cache: cache.region.address,
            group,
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
        let params = CacheKvParams {
            qkv: qkv.view(),
            cos_sin: cos_sin.map(Tensor::view).unwrap_or_default(),
            cache: self.cache_view(attention, cache),
            query_norm: NormParams::new(attention.q_norm.as_ref()),
            key_norm: NormParams::new(attention.k_norm.as_ref()),
            value_norm: NormParams::new(attention.v_norm.as_ref()),
            slot_mapping: self.metadata(attention, batch, cache).slot_mapping,
            key_column: heads.key_column(shard.kv.start) as u32,
            value_column: heads.value_column(shard.kv.start) as u32,
            pairs: cos_sin.map_or(0, |cos_sin| cos_sin.columns as u32 / 2),
            kv_parts: kv_parts as u32,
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
        cache: &Cache,
        out: View,
    ) {
        let heads = attention.heads;
        let kv_heads = heads.shard(self.rank()).kv;
        let window = cache.spec.pages(attention.cache_layer).spec.window;
        let kernels = cache.attention_kernels(attention.cache_layer);
        let &AttentionMetadata {
            decode, prefill, ..
        } = self.metadata(attention, batch, cache);
        let mut decode_params = AttentionParams {
            qkv,
            out,
            cache: self.cache_view(attention, cache),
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
            self.queue
                .launch(flash.decode, decode_grid(splits), decode_params);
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
