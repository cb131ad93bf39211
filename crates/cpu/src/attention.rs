//! Paged attention, with one arithmetic for prefill and decode.
//!
//! A row's context is cut into *spans* at absolute positions. Each span's softmax starts from nothing, and spans merge
//! in order, so the result does not depend on which rows share a tile or a step.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::{Attention, BLOCK_TOKENS, Batch, Float, Rank, Slice};

use crate::Cpu;
use crate::cache::Cache;
use crate::layout::Codec;
use crate::level::with_simd;
use crate::memory::{Disjoint, Tensor};
use crate::rowwise::{normalize, rotate};
use crate::simd::{LANES, LINE, Simd, prefetch};
use crate::tile::{Ahead, ROWS, STRIPS, Streams, accumulate, even_pieces, with_codec, with_shape};
use crate::workers::{Line, Workers};

const SPAN: usize = 256;
const SPAN_BLOCKS: usize = SPAN / BLOCK_TOKENS;
/// A tile may run a few strips past its span.
const SCORE_LINES: usize = SPAN / LANES + STRIPS;
/// Query rows that pass over a span while it is in the cache.
const TASK_ROWS: usize = 96;

pub fn space_lines(head_dim: usize) -> usize {
    2 * TASK_ROWS * head_dim.div_ceil(LANES) + 2 * ROWS * SCORE_LINES
}

/// One layer's attention in one step, on one rank.
pub struct Layer<'a> {
    attention: &'a Attention<Cpu>,
    cache: &'a Cache,
    queries: Range<usize>,
    kv_heads: Range<usize>,
    group: usize,
    place: usize,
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

/// One query's softmax so far.
#[derive(Clone, Copy, Default)]
struct Row {
    /// The positions that it sees.
    start: usize,
    end: usize,
    /// The largest score, in powers of two, and the sum of weights relative to it.
    peak: f32,
    mass: f32,
}

/// One span's pages, and those to prefetch for the span after it.
struct Span {
    start: usize,
    pages: [*const u8; SPAN_BLOCKS],
    next: [*const u8; SPAN_BLOCKS],
}

impl<'a> Layer<'a> {
    pub fn new(attention: &'a Attention<Cpu>, cache: &'a Cache, rank: Rank) -> Self {
        let (queries, kv_heads) = attention.heads.share(rank);
        let (group, place) = cache.spec.groups.places[attention.layer];
        let kv_scales = match &attention.kv_scales {
            Some([key, value]) if cache.spec.float == Float::E4m3 => [key[0], value[0]],
            _ => [1.0; 2],
        };
        let window = cache.spec.groups.windows[group].unwrap_or(usize::MAX);
        Self { attention, cache, queries, kv_heads, group, place, window, kv_scales }
    }

    fn queries_of(&self, kv_head: usize) -> Range<usize> {
        let count = self.attention.heads.queries_per_kv();
        self.queries.start.max(kv_head * count)..self.queries.end.min((kv_head + 1) * count)
    }

    fn page(&self, task: &Task, block: usize) -> *mut u8 {
        self.cache.page(task.slice.blocks[self.group][block], self.place, task.kv_head - self.kv_heads.start)
    }

    fn tasks<'b, I>(&self, batch: &'b Batch, cut: impl Fn(&'b Slice, usize) -> I) -> Vec<Task<'b>>
    where
        I: Iterator<Item = Range<usize>>,
    {
        let (mut tasks, mut first_row) = (Vec::new(), 0);
        for slice in &batch.slices {
            for kv_head in self.kv_heads.clone() {
                tasks.extend(cut(slice, kv_head).map(|range| Task { slice, first_row, kv_head, range }));
            }
            first_row += slice.len;
        }
        tasks
    }

    /// Norms and rotates queries and keys, and caches keys and values.
    pub fn store(&self, workers: &mut Workers, batch: &Batch, angles: Option<&Tensor>, qkv: &mut Tensor) {
        let tasks = self.tasks(batch, |slice, _| {
            let end = slice.start + slice.len;
            let blocks = slice.start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
            blocks.map(move |block| slice.start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS))
        });
        let (level, stride, qkv) = (workers.level, qkv.stride(), qkv.disjoint());
        workers.for_each(tasks.len(), 0, |task, _| {
            with_simd!(level, s => s.enter(#[inline(always)] || self.store_block(s, &tasks[task], angles, &qkv, stride)));
        });
    }

    #[inline(always)]
    fn store_block<S: Simd>(&self, s: S, task: &Task, angles: Option<&Tensor>, qkv: &Disjoint<f32>, stride: usize) {
        let heads = self.attention.heads;
        let (page, queries) = (self.page(task, task.range.start / BLOCK_TOKENS), self.queries_of(task.kv_head));
        // SAFETY: the page is in bounds. One sequence writes to a block, and one task to each head's page in it.
        let page = unsafe { std::slice::from_raw_parts_mut(page, 2 * Cache::half_page_bytes(&self.cache.spec)) };
        for position in task.range.clone() {
            let row = task.first_row + position - task.slice.start;
            // SAFETY: in these rows, the columns of this KV head and of its queries belong to this task.
            let (queries, key, value) = unsafe {
                (
                    qkv.slice(row * stride + queries.start * heads.dim, queries.len() * heads.dim),
                    qkv.slice(row * stride + heads.key_column(task.kv_head), heads.dim),
                    qkv.slice(row * stride + heads.value_column(task.kv_head), heads.dim),
                )
            };
            // The rows lie too far apart for the processor to see that the next ones are coming.
            for vector in [&*queries, key, value] {
                vector.chunks(LANES).for_each(|line| prefetch(line.as_ptr().wrapping_add(2 * stride).cast(), true));
            }
            for (kind, vectors) in [queries, &mut *key].into_iter().enumerate() {
                for head in vectors.chunks_exact_mut(heads.dim) {
                    if let Some(norms) = &self.attention.qk_norms {
                        normalize(s, &norms[kind], head);
                    }
                    if let Some(angles) = angles {
                        rotate(head, angles.row(row));
                    }
                }
            }
            self.cache.write(page, position, key, value, self.kv_scales);
        }
    }

    /// Fills this rank's columns of `out`, and returns them.
    pub fn attend(&self, workers: &mut Workers, batch: &Batch, qkv: &Tensor, out: &mut Tensor) -> Range<usize> {
        let tasks = self.tasks(batch, |slice, head| even_pieces(0..slice.len * self.queries_of(head).len(), TASK_ROWS));
        let (level, dim, stride, out) = (workers.level, self.attention.heads.dim, out.stride(), out.disjoint());
        workers.for_each(tasks.len(), space_lines(dim), |index, space| {
            let (task, next) = (&tasks[index], tasks.get(index + 1).unwrap_or(&tasks[index]));
            with_simd!(level, s => s.enter(#[inline(always)] || self.attend_rows(s, task, next, qkv, &out, stride, space)));
        });
        self.queries.start * dim..self.queries.end * dim
    }

    /// The positions that a run of a task's (token, query head) pairs can see.
    #[inline]
    fn seen_by(&self, task: &Task, pairs: Range<usize>) -> Range<usize> {
        let heads = self.queries_of(task.kv_head).len();
        let end = |pair: usize| task.slice.start + pair / heads + 1;
        end(pairs.start).saturating_sub(self.window)..end(pairs.end - 1)
    }

    /// The pages of the span that begins at `start`. Blocks out of sight may be gone, so others stand in for them.
    fn pages(&self, task: &Task, seen: &Range<usize>, start: usize) -> [*const u8; SPAN_BLOCKS] {
        let (first, last) = (seen.start / BLOCK_TOKENS, (seen.end - 1) / BLOCK_TOKENS);
        std::array::from_fn(|block| self.page(task, (start / BLOCK_TOKENS + block).clamp(first, last)).cast_const())
    }

    #[inline(always)]
    #[allow(clippy::too_many_arguments)]
    fn attend_rows<S: Simd>(
        &self,
        s: S,
        task: &Task,
        next_task: &Task,
        qkv: &Tensor,
        out: &Disjoint<f32>,
        out_stride: usize,
        space: &mut [Line],
    ) {
        let (dim, heads, count) = (self.attention.heads.dim, self.queries_of(task.kv_head), task.range.len());
        let lines = dim.div_ceil(LANES);
        let (queries, space) = space.split_at_mut(count * lines);
        let (outputs, scores) = space.split_at_mut(count * lines);
        queries.fill(Line::zeroed());
        outputs.fill(Line::zeroed());
        let place = |pair: usize| (task.first_row + pair / heads.len(), (heads.start + pair % heads.len()) * dim);
        let mut rows = [Row::default(); TASK_ROWS];
        for ((pair, row), query) in task.range.clone().zip(&mut rows).zip(queries.chunks_exact_mut(lines)) {
            let ((batch_row, column), seen) = (place(pair), self.seen_by(task, pair..pair + 1));
            *row = Row { start: seen.start, end: seen.end, peak: f32::MIN, mass: 0.0 };
            let float = if S::BF16 { Float::Bf16 } else { Float::F32 };
            float.encode_into(&qkv.row(batch_row)[column..][..dim], cast_slice_mut(query));
        }
        let seen = self.seen_by(task, task.range.clone());
        for start in (seen.start / SPAN * SPAN..seen.end).step_by(SPAN) {
            let next = if start + SPAN < seen.end {
                self.pages(task, &seen, start + SPAN)
            } else {
                let seen = self.seen_by(next_task, next_task.range.clone());
                self.pages(next_task, &seen, seen.start / SPAN * SPAN)
            };
            let span = Span { start, pages: self.pages(task, &seen, start), next };
            for tile in even_pieces(0..count, S::FLOAT_ROWS) {
                let vectors = tile.start * lines..tile.end * lines;
                let (queries, outputs, rows) = (&queries[vectors.clone()], &mut outputs[vectors], &mut rows[tile]);
                with_codec!(S, self.cache.codec, [], [Bf16AsF32 Fp8AsF32], |CODEC| {
                    with_shape!(S, rows.len(), rows.len() <= S::WIDE_ROWS, |R, C| {
                        s.enter(#[inline(always)] || self.attend_span::<S, R, C>(s, CODEC, &span, queries, rows, outputs, scores))
                    })
                });
            }
        }
        for ((pair, row), output) in task.range.clone().zip(&rows).zip(outputs.chunks_exact(lines)) {
            let (batch_row, column) = place(pair);
            let factor = s.splat(self.kv_scales[1] * self.cache.codec.gain() / row.mass);
            // SAFETY: each (token, query head) pair belongs to one task.
            let out = unsafe { out.slice(batch_row * out_stride + column, dim) };
            for (out, line) in out.chunks_mut(LANES).zip(output) {
                s.store_cut(s.mul(s.load(&line.0), factor), out);
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::too_many_arguments)]
    fn attend_span<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        span: &Span,
        queries: &[Line],
        rows: &mut [Row],
        outputs: &mut [Line],
        space: &mut [Line],
    ) {
        let within = |position: usize| position.saturating_sub(span.start).min(SPAN);
        let (start, end) = (within(rows[0].start), within(rows[R - 1].end));
        if start == end {
            return;
        }
        let blocks = start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
        let strips = blocks.start * BLOCK_TOKENS / LANES..blocks.end * BLOCK_TOKENS / LANES;
        let (lines, half_page) = (queries.len() / R, Cache::half_page_bytes(&self.cache.spec));
        let (scores, weights) = space[..2 * R * SCORE_LINES].split_at_mut(R * SCORE_LINES);
        let zero = s.splat(0.0);

        let key_lines = lines * LANES / codec.inputs_per_line();
        for strip in strips.clone().step_by(C) {
            let codes: [_; C] = std::array::from_fn(|c| {
                let position = (strip + c).min(strips.end - 1) * LANES;
                span.pages[position / BLOCK_TOKENS].wrapping_add(position % BLOCK_TOKENS / LANES * key_lines * LINE)
            });
            let ahead = Ahead::Page(half_page);
            let mut streams = Streams { codes, inputs: queries.as_ptr().cast(), input_stride: lines * LINE, ahead };
            let mut sums = [[zero; C]; R];
            // SAFETY: each strip of keys has `key_lines` lines, and each query as many inputs.
            unsafe { accumulate(s, codec, zero, &mut streams, key_lines, &mut sums) };
            for r in 0..R {
                for c in 0..C {
                    scores[r * SCORE_LINES + strip + c] = cast(sums[r][c]);
                }
            }
        }

        let mut factors = [[0.0; 2]; R];
        for r in 0..R {
            let seen = within(rows[r].start) - strips.start * LANES..within(rows[r].end) - strips.start * LANES;
            let scores = &mut scores[r * SCORE_LINES..][strips.clone()];
            factors[r] = self.soften(s, scores, seen, &mut rows[r], &mut weights[r * SCORE_LINES..][..SCORE_LINES]);
        }

        let values = Values { span, blocks, half_page, weights, factors, lines };
        for strip in (0..lines / C * C).step_by(C) {
            values.merge::<S, C>(s, codec, strip, outputs);
        }
        for strip in lines / C * C..lines {
            values.merge::<S, 1>(s, codec, strip, outputs);
        }
    }

    /// Turns one row's scores into weights. Returns what its output so far, and this span's, are multiplied by.
    #[inline(always)]
    fn soften<S: Simd>(
        &self,
        s: S,
        scores: &mut [Line],
        seen: Range<usize>,
        row: &mut Row,
        weights: &mut [Line],
    ) -> [f32; 2] {
        if seen.is_empty() {
            weights.fill(Line::zeroed());
            return [1.0, 0.0];
        }
        let mut scale = self.attention.scale * self.kv_scales[0] * self.cache.codec.gain();
        if let Some(cap) = self.attention.soft_cap {
            for line in scores.iter_mut() {
                *line = cast(s.soft_cap(s.load(&line.0), scale, cap));
            }
            scale = 1.0;
        }
        let flat: &mut [f32] = cast_slice_mut(scores);
        flat[..seen.start].fill(f32::NEG_INFINITY);
        flat[seen.end..].fill(f32::NEG_INFINITY);
        let mut peaks = s.splat(f32::NEG_INFINITY);
        for line in scores.iter() {
            peaks = s.max(s.load(&line.0), peaks);
        }
        let peak = s.largest(peaks) * (scale * LOG2_E);
        let mut masses = s.splat(0.0);
        for (index, line) in scores.iter().enumerate() {
            let exponent = s.fma(s.load(&line.0), s.splat(scale * LOG2_E), s.splat(-peak));
            let weight = s.exp2::<4>(exponent);
            masses = s.add(masses, weight);
            if S::BF16 {
                cast_slice_mut::<_, [u16; LANES]>(weights)[index] = s.narrow_bf16(weight);
            } else {
                weights[index] = cast(weight);
            }
        }
        let lower = s.lanes(s.exp2::<6>(s.splat(-(peak - row.peak).abs())))[0];
        let factors = if peak > row.peak { [lower, 1.0] } else { [1.0, lower] };
        (row.peak, row.mass) = (row.peak.max(peak), row.mass * factors[0] + s.sum(masses) * factors[1]);
        factors
    }
}

/// The second product of one tile over one span.
struct Values<'a, const R: usize> {
    span: &'a Span,
    blocks: Range<usize>,
    half_page: usize,
    weights: &'a [Line],
    factors: [[f32; 2]; R],
    lines: usize,
}

impl<const R: usize> Values<'_, R> {
    /// Merges `C` strips of dimensions, from `strip` on, into the rows' outputs.
    #[inline(always)]
    fn merge<S: Simd, const C: usize>(&self, s: S, codec: Codec, strip: usize, outputs: &mut [Line]) {
        let (zero, value_lines) = (s.splat(0.0), BLOCK_TOKENS / codec.inputs_per_line());
        let mut sums = [[zero; C]; R];
        let mut inputs = self.weights.as_ptr().cast();
        for block in self.blocks.clone() {
            let values = self.span.pages[block].wrapping_add(self.half_page);
            let codes = std::array::from_fn(|c| values.wrapping_add((strip + c) * value_lines * LINE));
            let ahead = Ahead::Page(self.span.next[block].addr().wrapping_sub(values.addr()));
            let mut streams = Streams { codes, inputs, input_stride: SCORE_LINES * LINE, ahead };
            // SAFETY: each strip of values has `value_lines` lines, and each row has a weight for each of its blocks.
            unsafe { accumulate(s, codec, zero, &mut streams, value_lines, &mut sums) };
            inputs = streams.inputs;
        }
        for r in 0..R {
            let [kept, added] = self.factors[r];
            if added != 0.0 {
                for (output, sum) in outputs[r * self.lines + strip..][..C].iter_mut().zip(sums[r]) {
                    *output = cast(s.fma(sum, s.splat(added), s.mul(s.load(&output.0), s.splat(kept))));
                }
            }
        }
    }
}
