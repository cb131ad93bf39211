//! Paged attention, with one arithmetic for prefill and decode.
//!
//! A row's context is cut into *spans* at absolute positions. Each span's softmax starts from
//! nothing, and spans merge in order, so the result does not depend on which rows share a tile or a
//! step, nor on which thread takes a span.

mod queries;
mod span;
mod split;
mod store;

use std::ops::Range;

use ops::{Attention, BLOCK_TOKENS, Batch, Float, Pages, Rank, Slice};
pub use queries::space_lines;
use queries::{Queries, TASK_ROWS};
use split::Split;
pub use split::partial_bytes;

use crate::Cpu;
use crate::cache::Cache;
use crate::level::with_simd;
use crate::memory::{Mapping, Tensor};
use crate::simd::Simd;
use crate::tile::even_pieces;
use crate::workers::Workers;

const SPAN: usize = 256;
const SPAN_BLOCKS: usize = SPAN / BLOCK_TOKENS;

/// One layer's attention in one step, on one rank.
pub struct Layer<'a> {
    attention: &'a Attention<Cpu>,
    cache: &'a Cache,
    queries: Range<usize>,
    kv_heads: Range<usize>,
    pages: Pages,
    /// The size of a page's keys, and of its values.
    half_page: usize,
    window: usize,
    kv_scales: [f32; 2],
}

/// Part of one slice's work on one KV head.
struct Task<'a> {
    slice: &'a Slice,
    /// The slice's first row in the batch.
    first_row: usize,
    kv_head: usize,
    /// Tokens when storing, and (token, query head) pairs when attending.
    range: Range<usize>,
}

impl<'a> Layer<'a> {
    pub fn new(attention: &'a Attention<Cpu>, cache: &'a Cache, rank: Rank) -> Self {
        let ops::HeadShard {
            query: queries,
            kv: kv_heads,
        } = attention.heads.shard(rank);
        let pages = cache.spec.pages(attention.cache_layer);
        let kv_scales = match &attention.kv_scales {
            Some(scales) if cache.spec.float == Float::E4m3 => {
                [scales.k_scale[0], scales.v_scale[0]]
            }
            _ => [1.0; 2],
        };
        let window = pages.spec.window.unwrap_or(usize::MAX);
        let half_page = pages.page_bytes / if pages.spec.is_mla { 1 } else { 2 };
        Self {
            attention,
            cache,
            queries,
            kv_heads,
            pages,
            half_page,
            window,
            kv_scales,
        }
    }

    #[inline]
    fn queries_of(&self, kv_head: usize) -> Range<usize> {
        let count = self.attention.heads.queries_per_kv();
        self.queries.start.max(kv_head * count)..self.queries.end.min((kv_head + 1) * count)
    }

    #[inline]
    fn page(&self, task: &Task, block: usize) -> *mut u8 {
        self.cache.page(
            task.slice.block_tables[self.pages.group][block],
            &self.pages,
            task.kv_head - self.kv_heads.start,
        )
    }

    fn tasks<'b, I>(&self, batch: &'b Batch, cut: impl Fn(&'b Slice, usize) -> I) -> Vec<Task<'b>>
    where
        I: Iterator<Item = Range<usize>>,
    {
        let mut tasks = Vec::new();
        let mut first_row = 0;
        for slice in &batch.slices {
            for kv_head in self.kv_heads.clone() {
                tasks.extend(cut(slice, kv_head).map(|range| Task {
                    slice,
                    first_row,
                    kv_head,
                    range,
                }));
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
        qkv: &Tensor,
        partials: &mut Mapping,
        out: &mut Tensor,
    ) -> Range<usize> {
        let tasks = self.tasks(batch, |slice, head| {
            even_pieces(0..slice.len * self.queries_of(head).len(), TASK_ROWS)
        });
        let level = workers.level;
        let dim = self.attention.heads.dim;
        let out = out.shared_rows();
        if let Some(split) = Split::new(self, &tasks, workers.threads(), partials) {
            workers.for_each(split.pieces(), space_lines(self.pages.spec), |piece, space| {
                with_simd!(level, s => s.enter(#[inline(always)] || split.run(s, piece, qkv, &out, space)));
            });
        } else {
            workers.for_each(tasks.len(), space_lines(self.pages.spec), |index, space| {
                let task = &tasks[index];
                let next = tasks.get(index + 1).unwrap_or(&tasks[index]);
                with_simd!(level, s => s.enter(#[inline(always)] || {
                    let mut queries = Queries::new(s, self, task, qkv, space);
                    self.spans(task).for_each(#[inline(always)] |span| queries.add_span(s, span, next));
                    queries.write(s, &out);
                }));
            });
        }
        self.queries.start * dim..self.queries.end * dim
    }

    /// The positions that a run of a task's (token, query head) pairs can see.
    #[inline]
    fn seen_by(&self, task: &Task, pairs: Range<usize>) -> Range<usize> {
        if let Some(count) = task.slice.bidirectional_len {
            return 0..count;
        }
        let heads = self.queries_of(task.kv_head).len();
        let end = |pair: usize| task.slice.start + pair / heads + 1;
        end(pairs.start).saturating_sub(self.window)..end(pairs.end - 1)
    }

    /// The spans that any of a task's queries can see.
    #[inline]
    fn spans(&self, task: &Task) -> Range<usize> {
        let seen = self.seen_by(task, task.range.clone());
        seen.start / SPAN..seen.end.div_ceil(SPAN)
    }

    /// A span's pages. Blocks out of sight may be gone, so others stand in for them.
    #[inline]
    fn pages(&self, task: &Task, span: usize) -> [*const u8; SPAN_BLOCKS] {
        let seen = self.seen_by(task, task.range.clone());
        let first = seen.start / BLOCK_TOKENS;
        let last = (seen.end - 1) / BLOCK_TOKENS;
        std::array::from_fn(|block| {
            self.page(task, (span * SPAN_BLOCKS + block).clamp(first, last))
                .cast_const()
        })
    }
}
