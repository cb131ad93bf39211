//! Paged attention (Kwon et al., arXiv:2309.06180), with one arithmetic for prefill and decode.
//!
//! A query's context is cut into *partitions* at absolute positions. Each partition's softmax
//! starts from nothing, and partitions merge in order. So the result does not depend on which
//! queries share a tile or a step, nor on which thread takes a partition.

mod gather;
mod page;
mod partition;
mod products;
mod quantize;
mod queries;
mod softmax;
mod split_kv;
mod store;

use std::iter;
use std::ops::Range;

use gather::SparseKeys;
use ops::{Attention, BLOCK_TOKENS, Batch, HeadShard, KvCacheDtype, Pages, Rank, Slice};
use page::PageLayout;
pub use queries::scratch_lines;
use queries::{QueryBlock, TASK_ROWS};
use split_kv::SplitKv;
pub use split_kv::partial_bytes;

use crate::Cpu;
use crate::cache::CpuCache;
use crate::gemm::tile::split_evenly;
use crate::level::with_simd;
use crate::mapping::Mapping;
use crate::tensor::CpuTensor;
use crate::workers::Workers;

const PARTITION_SIZE: usize = 256;
const PARTITION_BLOCKS: usize = PARTITION_SIZE / BLOCK_TOKENS;

/// One layer's attention in one step, on one rank.
pub struct PagedAttention<'a> {
    attention: &'a Attention<Cpu>,
    cache: &'a CpuCache,
    local_heads: HeadShard,
    pages: Pages,
    layout: PageLayout,
    window: usize,
    k_scale: f32,
    v_scale: f32,
}

/// Part of one slice's work on one KV head.
struct AttentionTask<'a> {
    slice: &'a Slice,
    /// The slice's first row in the batch.
    first_row: usize,
    kv_head: usize,
    /// Positions when caching, and (token, query head) pairs when attending.
    range: Range<usize>,
    /// For a task of one token that does not see a run of positions. Its keys then stand in for
    /// positions from 0.
    sparse_keys: Option<SparseKeys<'a>>,
}

impl<'a> PagedAttention<'a> {
    pub fn new(attention: &'a Attention<Cpu>, cache: &'a CpuCache, rank: Rank) -> Self {
        let pages = cache.spec.pages(attention.cache_layer);
        let kv_scales = attention
            .kv_scales
            .as_ref()
            .filter(|_| cache.spec.dtype == KvCacheDtype::Fp8);
        Self {
            attention,
            cache,
            local_heads: attention.heads.shard(rank),
            pages,
            layout: PageLayout::new(cache.spec.dtype, cache.level, attention.heads.dim),
            window: pages.spec.window.unwrap_or(usize::MAX),
            k_scale: kv_scales.map_or(1.0, |scales| scales.k_scale[0]),
            v_scale: kv_scales.map_or(1.0, |scales| scales.v_scale[0]),
        }
    }

    /// This rank's query heads in the GQA group of `kv_head`.
    #[inline]
    fn query_heads_of(&self, kv_head: usize) -> Range<usize> {
        let count = self.attention.heads.queries_per_kv();
        let local = &self.local_heads.query;
        local.start.max(kv_head * count)..local.end.min((kv_head + 1) * count)
    }

    #[inline]
    fn page(&self, task: &AttentionTask, block: usize) -> *mut u8 {
        self.cache.page(
            task.slice.block_tables[self.pages.group][block],
            &self.pages,
            task.kv_head - self.local_heads.kv.start,
        )
    }

    /// A task for each range that `ranges` gives for a slice and a KV head.
    fn tasks<'b, I>(
        &self,
        batch: &'b Batch,
        ranges: impl Fn(&'b Slice, usize) -> I,
    ) -> Vec<AttentionTask<'b>>
    where
        I: Iterator<Item = Range<usize>>,
    {
        let mut tasks = Vec::new();
        let mut first_row = 0;
        for slice in &batch.slices {
            for kv_head in self.local_heads.kv.clone() {
                for range in ranges(slice, kv_head) {
                    tasks.push(AttentionTask {
                        slice,
                        first_row,
                        kv_head,
                        range,
                        sparse_keys: None,
                    });
                }
            }
            first_row += slice.len;
        }
        tasks
    }

    /// Fills this rank's columns of `out`, and returns them. `partials` has [`partial_bytes`].
    pub fn attend(
        &self,
        workers: &mut Workers,
        batch: &Batch,
        qkv: &CpuTensor,
        selection: Option<&CpuTensor>,
        partials: &mut Mapping,
        out: &mut CpuTensor,
    ) -> Range<usize> {
        let mut tasks = self.tasks(batch, |slice, head| {
            let dense_tokens = self.dense_tokens(slice);
            let dense_pairs = 0..dense_tokens * self.query_heads_of(head).len();
            let runs =
                iter::once(dense_pairs).chain(self.sparse_runs(head, dense_tokens..slice.len));
            runs.filter(|run| !run.is_empty())
                .flat_map(|run| split_evenly(run, TASK_ROWS))
        });
        for task in &mut tasks {
            task.sparse_keys = self.sparse_keys(task, selection);
        }
        let level = workers.level;
        let dim = self.attention.v_head_dim();
        let out = out.shared_rows();
        let scratch_lines = scratch_lines(self.pages.spec, self.cache.spec.has_entries());
        if let Some(split) = SplitKv::new(self, &tasks, workers.threads(), partials) {
            workers.for_each(split.num_splits(), scratch_lines, |index, scratch| {
                with_simd!(level, |s| split.run(s, index, qkv, &out, scratch));
            });
        } else {
            workers.for_each(tasks.len(), scratch_lines, |index, scratch| {
                let task = &tasks[index];
                let next = tasks.get(index + 1).unwrap_or(task);
                with_simd!(level, |s| {
                    let mut queries = QueryBlock::new(s, self, task, qkv, scratch);
                    for partition in self.partitions(task) {
                        queries.add_partition(s, partition, next);
                    }
                    queries.write(s, &out);
                });
            });
        }
        self.local_heads.query.start * dim..self.local_heads.query.end * dim
    }

    /// The positions that a run of a task's (token, query head) pairs can see.
    #[inline]
    fn visible_positions(&self, task: &AttentionTask, pairs: Range<usize>) -> Range<usize> {
        if let Some(count) = task.slice.bidirectional_len {
            return 0..count;
        }
        if let Some(keys) = &task.sparse_keys {
            return 0..keys.len;
        }
        let heads = self.query_heads_of(task.kv_head).len();
        let position = |pair: usize| task.slice.start + pair / heads;
        self.first_visible(position(pairs.start))..position(pairs.end - 1) + 1
    }

    #[inline]
    fn first_visible(&self, position: usize) -> usize {
        match self.attention.options.chunk_size {
            Some(chunk_size) => position - position % chunk_size,
            None => (position + 1).saturating_sub(self.window),
        }
    }

    /// The partitions that any of a task's queries can see.
    #[inline]
    fn partitions(&self, task: &AttentionTask) -> Range<usize> {
        let visible = self.visible_positions(task, task.range.clone());
        visible.start / PARTITION_SIZE..visible.end.div_ceil(PARTITION_SIZE)
    }

    /// A partition's pages. Blocks that no query sees may have been freed, so the nearest visible
    /// one is read instead, and masked.
    #[inline]
    fn pages(&self, task: &AttentionTask, partition: usize) -> [*const u8; PARTITION_BLOCKS] {
        if task.sparse_keys.is_some() {
            // They are yet to be gathered, so there is nothing to prefetch.
            return [std::ptr::null(); PARTITION_BLOCKS];
        }
        let visible = self.visible_positions(task, task.range.clone());
        let first = visible.start / BLOCK_TOKENS;
        let last = (visible.end - 1) / BLOCK_TOKENS;
        std::array::from_fn(|block| {
            self.page(
                task,
                (partition * PARTITION_BLOCKS + block).clamp(first, last),
            )
            .cast_const()
        })
    }
}
