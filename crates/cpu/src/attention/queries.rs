//! One task's queries, and their outputs so far.

use std::f32::consts::LOG2_E;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::{AttentionSpec, Float};

use super::partition::{Partition, SCORE_LINES, SoftmaxState};
use super::{AttentionTask, PARTITION_SIZE, PagedAttention};
use crate::gemm::tile::{ROWS, split_evenly, with_codec, with_shape};
use crate::simd::{LANES, LINE, Simd};
use crate::tensor::{CpuTensor, SharedRows};
use crate::weights::Codec;
use crate::workers::Line;

/// Query rows that pass over a partition while it is in the cache.
pub const TASK_ROWS: usize = 96;

pub fn scratch_lines(spec: AttentionSpec) -> usize {
    let lines = spec.heads.dim.div_ceil(LANES);
    let transposed = if spec.is_mla {
        PARTITION_SIZE * lines * LANES * 2 / LINE
    } else {
        0
    };
    2 * TASK_ROWS * lines + 2 * ROWS * SCORE_LINES + transposed
}

pub(super) struct QueryBlock<'a> {
    layer: &'a PagedAttention<'a>,
    task: &'a AttentionTask<'a>,
    /// Vectors in a head.
    lines: usize,
    rows: [SoftmaxState; TASK_ROWS],
    queries: &'a [Line],
    outputs: &'a mut [Line],
    scores: &'a mut [Line],
    /// A partition's values, for MLA, whose cache has only keys.
    transposed: &'a mut [Line],
}

impl PagedAttention<'_> {
    /// The row and the column of each of a task's queries.
    #[inline(always)]
    fn query_offsets(&self, task: &AttentionTask) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = self.query_heads_of(task.kv_head);
        let dim = self.attention.heads.dim;
        let first_row = task.first_row;
        task.range.clone().map(move |pair| {
            let row = first_row + pair / heads.len();
            let head = heads.start + pair % heads.len();
            (row, head * dim)
        })
    }
}

impl<'a> QueryBlock<'a> {
    #[inline(always)]
    pub fn new<S: Simd>(
        _: S,
        layer: &'a PagedAttention,
        task: &'a AttentionTask,
        qkv: &CpuTensor,
        scratch: &'a mut [Line],
    ) -> Self {
        let dim = layer.attention.heads.dim;
        let lines = dim.div_ceil(LANES);
        let float = if S::BF16 { Float::Bf16 } else { Float::F32 };
        let (queries, scratch) = scratch.split_at_mut(task.range.len() * lines);
        let (outputs, scratch) = scratch.split_at_mut(queries.len());
        let (scores, transposed) = scratch.split_at_mut(2 * ROWS * SCORE_LINES);
        queries.fill(Line::zeroed());
        outputs.fill(Line::zeroed());
        for ((row, column), query) in layer
            .query_offsets(task)
            .zip(queries.chunks_exact_mut(lines))
        {
            float.encode_into(&qkv.row(row)[column..][..dim], cast_slice_mut(query));
        }
        let mut rows = [SoftmaxState::new(0..0); TASK_ROWS];
        for (pair, row) in task.range.clone().zip(&mut rows) {
            *row = SoftmaxState::new(layer.visible_positions(task, pair..pair + 1));
        }
        Self {
            layer,
            task,
            lines,
            rows,
            queries,
            outputs,
            scores,
            transposed,
        }
    }

    /// After the task's last partition, the first of `next_task` is prefetched.
    #[inline(always)]
    pub fn add_partition<S: Simd>(&mut self, s: S, index: usize, next_task: &AttentionTask) {
        let Self {
            layer, task, lines, ..
        } = *self;
        let next = if index + 1 < layer.partitions(task).end {
            layer.pages(task, index + 1)
        } else {
            layer.pages(next_task, layer.partitions(next_task).start)
        };
        let keys = layer.pages(task, index);
        let mut values = keys.map(|keys| keys.wrapping_add(layer.half_page));
        if layer.pages.spec.is_mla {
            let pages = cast_slice_mut::<_, u8>(self.transposed).chunks_exact_mut(layer.half_page);
            for (block, value_page) in pages.enumerate().take(keys.len()) {
                if block > 0 && keys[block] == keys[block - 1] {
                    values[block] = values[block - 1];
                    continue;
                }
                // SAFETY: the page is in bounds, and nothing writes to the cache while rows attend.
                let key_page = unsafe { std::slice::from_raw_parts(keys[block], layer.half_page) };
                layer.cache.transpose_keys(key_page, value_page);
                values[block] = value_page.as_ptr();
            }
        }
        let partition = Partition {
            start: index * PARTITION_SIZE,
            keys,
            values,
            next,
        };
        for tile in split_evenly(0..task.range.len(), S::FLOAT_ROWS) {
            let vectors = tile.start * lines..tile.end * lines;
            let scores = &mut *self.scores;
            let queries = &self.queries[vectors.clone()];
            let outputs = &mut self.outputs[vectors];
            let rows = &mut self.rows[tile];
            with_codec!(S, layer.cache.codec, [], [Bf16AsF32, Fp8AsF32], |CODEC| {
                with_shape!(S, rows.len(), rows.len() <= S::WIDE_ROWS, |R, C| {
                    s.enter(
                        #[inline(always)]
                        || {
                            layer.attend_partition::<S, R, C>(
                                s, CODEC, &partition, queries, rows, outputs, scores,
                            )
                        },
                    )
                })
            });
        }
    }

    /// Moves what has been added to `partial`, and starts again from nothing. There, each query has
    /// a vector with its `row_max` and `row_sum`, and then its output.
    #[inline(always)]
    pub fn take_partial(&mut self, partial: &mut [Line]) {
        let outputs = self.outputs.chunks_exact_mut(self.lines);
        let partials = partial.chunks_exact_mut(1 + self.lines);
        for ((row, output), partial) in self.rows.iter_mut().zip(outputs).zip(partials) {
            partial[0].0[..2].copy_from_slice(&[row.row_max, row.row_sum]);
            partial[1..].copy_from_slice(output);
            output.fill(Line::zeroed());
            *row = SoftmaxState::new(row.start..row.end);
        }
    }

    /// Gives the same bits as `add_partition` would for the partition that `partial` holds.
    #[inline(always)]
    pub fn add_partial<S: Simd>(&mut self, s: S, partial: &[Line]) {
        let outputs = self.outputs.chunks_exact_mut(self.lines);
        let partials = partial.chunks_exact(1 + self.lines);
        for ((row, output), partial) in self.rows.iter_mut().zip(outputs).zip(partials) {
            let [row_max, row_sum, ..] = partial[0].0;
            if row_sum != 0.0 {
                let factors = row.add(s, row_max, row_sum);
                for (output, sum) in output.iter_mut().zip(&partial[1..]) {
                    factors.accumulate_into(s, output, cast(*sum));
                }
            }
        }
    }

    #[inline(always)]
    pub fn write<S: Simd>(&self, s: S, out: &SharedRows) {
        let layer = self.layer;
        let outputs = self.outputs.chunks_exact(self.lines);
        for (((batch_row, column), row), output) in
            layer.query_offsets(self.task).zip(&self.rows).zip(outputs)
        {
            let mut row_sum = row.row_sum;
            if let Some(sinks) = &layer.attention.sinks {
                let sink = sinks[column / layer.attention.heads.dim];
                row_sum += (sink * LOG2_E - row.row_max).exp2();
            }
            let factor = s.splat(layer.v_scale * layer.cache.codec.unpack_scale() / row_sum);
            // SAFETY: each (token, query head) pair belongs to one task, which is written once.
            let out = unsafe { out.slice(batch_row, column, layer.attention.heads.dim) };
            for (out, line) in out.chunks_mut(LANES).zip(output) {
                s.store_partial(s.mul(s.load(&line.0), factor), out);
            }
        }
    }
}
