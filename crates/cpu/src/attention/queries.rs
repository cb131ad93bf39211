//! One task's queries, and their outputs so far.

use std::f32::consts::LOG2_E;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::{AttentionSpec, Float};

use super::span::{Row, SCORE_LINES, Span};
use super::{Layer, SPAN, Task};
use crate::layout::Codec;
use crate::memory::{SharedRows, Tensor};
use crate::simd::{LANES, LINE, Simd};
use crate::tile::{ROWS, even_pieces, with_codec, with_shape};
use crate::workers::Line;

/// Query rows that pass over a span while it is in the cache.
pub const TASK_ROWS: usize = 96;

pub fn space_lines(paging: AttentionSpec) -> usize {
    let lines = paging.heads.dim.div_ceil(LANES);
    let unfolded = if paging.is_mla {
        SPAN * lines * LANES * 2 / LINE
    } else {
        0
    };
    2 * TASK_ROWS * lines + 2 * ROWS * SCORE_LINES + unfolded
}

pub(super) struct Queries<'a> {
    layer: &'a Layer<'a>,
    task: &'a Task<'a>,
    /// Vectors in a head.
    lines: usize,
    rows: [Row; TASK_ROWS],
    queries: &'a [Line],
    outputs: &'a mut [Line],
    scores: &'a mut [Line],
    /// A span's values, where the cache has only keys.
    unfolded: &'a mut [Line],
}

impl Layer<'_> {
    /// The row and the column of each of a task's queries.
    #[inline(always)]
    fn places(&self, task: &Task) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = self.queries_of(task.kv_head);
        let dim = self.attention.heads.dim;
        let first_row = task.first_row;
        task.range.clone().map(move |pair| {
            (
                first_row + pair / heads.len(),
                (heads.start + pair % heads.len()) * dim,
            )
        })
    }
}

impl<'a> Queries<'a> {
    #[inline(always)]
    pub fn new<S: Simd>(
        _: S,
        layer: &'a Layer,
        task: &'a Task,
        qkv: &Tensor,
        space: &'a mut [Line],
    ) -> Self {
        let dim = layer.attention.heads.dim;
        let lines = dim.div_ceil(LANES);
        let float = if S::BF16 { Float::Bf16 } else { Float::F32 };
        let (queries, space) = space.split_at_mut(task.range.len() * lines);
        let (outputs, space) = space.split_at_mut(queries.len());
        let (scores, unfolded) = space.split_at_mut(2 * ROWS * SCORE_LINES);
        queries.fill(Line::zeroed());
        outputs.fill(Line::zeroed());
        for ((row, column), query) in layer.places(task).zip(queries.chunks_exact_mut(lines)) {
            float.encode_into(&qkv.row(row)[column..][..dim], cast_slice_mut(query));
        }
        let mut rows = [Row::new(0..0); TASK_ROWS];
        for (pair, row) in task.range.clone().zip(&mut rows) {
            *row = Row::new(layer.seen_by(task, pair..pair + 1));
        }
        Self {
            layer,
            task,
            lines,
            rows,
            queries,
            outputs,
            scores,
            unfolded,
        }
    }

    /// After the task's last span, the first of `next_task` is prefetched.
    #[inline(always)]
    pub fn add_span<S: Simd>(&mut self, s: S, index: usize, next_task: &Task) {
        let Self {
            layer, task, lines, ..
        } = *self;
        let next = if index + 1 < layer.spans(task).end {
            layer.pages(task, index + 1)
        } else {
            layer.pages(next_task, layer.spans(next_task).start)
        };
        let keys = layer.pages(task, index);
        let mut values = keys.map(|keys| keys.wrapping_add(layer.half_page));
        if layer.pages.spec.is_mla {
            let room = cast_slice_mut::<_, u8>(self.unfolded).chunks_exact_mut(layer.half_page);
            for (block, room) in room.enumerate().take(keys.len()) {
                if block > 0 && keys[block] == keys[block - 1] {
                    values[block] = values[block - 1];
                    continue;
                }
                // SAFETY: the page is in bounds, and nothing writes to the cache while rows attend.
                layer.cache.unfold(
                    unsafe { std::slice::from_raw_parts(keys[block], layer.half_page) },
                    room,
                );
                values[block] = room.as_ptr();
            }
        }
        let span = Span {
            start: index * SPAN,
            keys,
            values,
            next,
        };
        for tile in even_pieces(0..task.range.len(), S::FLOAT_ROWS) {
            let vectors = tile.start * lines..tile.end * lines;
            let scores = &mut *self.scores;
            let queries = &self.queries[vectors.clone()];
            let outputs = &mut self.outputs[vectors];
            let rows = &mut self.rows[tile];
            with_codec!(S, layer.cache.codec, [], [Bf16AsF32 Fp8AsF32], |CODEC| {
                with_shape!(S, rows.len(), rows.len() <= S::WIDE_ROWS, |R, C| {
                    s.enter(#[inline(always)] || layer.attend_span::<S, R, C>(s, CODEC, &span, queries, rows, outputs, scores))
                })
            });
        }
    }

    /// Moves what has been added to `partial`, and starts again from nothing. There, each query has
    /// a vector with its peak and mass, and then its output.
    #[inline(always)]
    pub fn move_to(&mut self, partial: &mut [Line]) {
        let outputs = self.outputs.chunks_exact_mut(self.lines);
        for ((row, output), partial) in self
            .rows
            .iter_mut()
            .zip(outputs)
            .zip(partial.chunks_exact_mut(1 + self.lines))
        {
            partial[0].0[..2].copy_from_slice(&[row.peak, row.mass]);
            partial[1..].copy_from_slice(output);
            output.fill(Line::zeroed());
            *row = Row::new(row.start..row.end);
        }
    }

    /// Gives the same bits as `add_span` would for the span that `partial` holds.
    #[inline(always)]
    pub fn add_partial<S: Simd>(&mut self, s: S, partial: &[Line]) {
        let outputs = self.outputs.chunks_exact_mut(self.lines);
        for ((row, output), partial) in self
            .rows
            .iter_mut()
            .zip(outputs)
            .zip(partial.chunks_exact(1 + self.lines))
        {
            let [peak, mass, ..] = partial[0].0;
            if mass != 0.0 {
                let factors = row.add(s, peak, mass);
                for (output, sum) in output.iter_mut().zip(&partial[1..]) {
                    factors.blend(s, output, cast(*sum));
                }
            }
        }
    }

    #[inline(always)]
    pub fn write<S: Simd>(&self, s: S, out: &SharedRows) {
        let layer = self.layer;
        let outputs = self.outputs.chunks_exact(self.lines);
        for (((batch_row, column), row), output) in
            layer.places(self.task).zip(&self.rows).zip(outputs)
        {
            let sink = layer
                .attention
                .sinks
                .as_ref()
                .map(|sinks| sinks[column / layer.attention.heads.dim]);
            let mass = row.mass + sink.map_or(0.0, |sink| (sink * LOG2_E - row.peak).exp2());
            let factor = s.splat(layer.kv_scales[1] * layer.cache.codec.gain() / mass);
            // SAFETY: each (token, query head) pair belongs to one task, which is written once.
            let out = unsafe { out.slice(batch_row, column, layer.attention.heads.dim) };
            for (out, line) in out.chunks_mut(LANES).zip(output) {
                s.store_cut(s.mul(s.load(&line.0), factor), out);
            }
        }
    }
}
