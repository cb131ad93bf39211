//! One task's queries, and their outputs so far.

use std::f32::consts::LOG2_E;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::{AttentionSpec, Float};

use super::partition::{Partition, SCORE_LINES, SoftmaxState};
use super::{AttentionTask, PARTITION_BLOCKS, PARTITION_SIZE, PagedAttention};
use crate::gemm::tile::{ROWS, split_evenly, with_codec, with_shape};
use crate::simd::{LANES, LINE, Simd};
use crate::tensor::{CpuTensor, SharedRows};
use crate::weights::Codec;
use crate::workers::Line;

/// Query rows that pass over a partition while it is in the cache.
pub const TASK_ROWS: usize = 96;

/// `gathers` says whether attention may be sparse.
pub fn scratch_lines(spec: AttentionSpec, gathers: bool) -> usize {
    let lines = spec.heads.dim.div_ceil(LANES);
    let key_lines = PARTITION_SIZE * lines * LANES * 2 / LINE;
    let staged = if gathers {
        2 * key_lines
    } else if spec.is_mla {
        key_lines
    } else {
        0
    };
    2 * TASK_ROWS * lines + 2 * ROWS * SCORE_LINES + staged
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
    /// Room for a partition that is not in the cache as the tiles read it.
    staged: &'a mut [Line],
}

impl PagedAttention<'_> {
    /// The row and the head of each of a task's queries.
    #[inline(always)]
    fn query_heads(&self, task: &AttentionTask) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = self.query_heads_of(task.kv_head);
        let first_row = task.first_row;
        task.range.clone().map(move |pair| {
            let row = first_row + pair / heads.len();
            let head = heads.start + pair % heads.len();
            (row, head)
        })
    }

    /// An MLA cache has only keys, which are transposed into `staged` to serve as values.
    #[inline(always)]
    fn cached_partition(
        &self,
        task: &AttentionTask,
        index: usize,
        next: [*const u8; PARTITION_BLOCKS],
        staged: &mut [u8],
    ) -> Partition {
        let keys = self.pages(task, index);
        let mut values = keys.map(|keys| keys.wrapping_add(self.half_page));
        if self.pages.spec.is_mla {
            let pages = staged.chunks_exact_mut(self.half_page);
            for (block, value_page) in pages.enumerate().take(keys.len()) {
                if block > 0 && keys[block] == keys[block - 1] {
                    values[block] = values[block - 1];
                    continue;
                }
                // SAFETY: the page is in bounds, and nothing writes to the cache while rows attend.
                let key_page = unsafe { std::slice::from_raw_parts(keys[block], self.half_page) };
                self.cache.transpose_keys(key_page, value_page);
                values[block] = value_page.as_ptr();
            }
        }
        Partition {
            start: index * PARTITION_SIZE,
            keys,
            values,
            next,
        }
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
        let (scores, staged) = scratch.split_at_mut(2 * ROWS * SCORE_LINES);
        queries.fill(Line::zeroed());
        outputs.fill(Line::zeroed());
        for ((row, head), query) in layer.query_heads(task).zip(queries.chunks_exact_mut(lines)) {
            float.encode_into(&qkv.row(row)[head * dim..][..dim], cast_slice_mut(query));
        }
        let mut rows = [SoftmaxState::new(0..0, 0.0); TASK_ROWS];
        let slopes = layer.attention.alibi_slopes.as_ref();
        for ((pair, (_, head)), row) in task
            .range
            .clone()
            .zip(layer.query_heads(task))
            .zip(&mut rows)
        {
            let visible = layer.visible_positions(task, pair..pair + 1);
            *row = SoftmaxState::new(visible, slopes.map_or(0.0, |slopes| slopes[head]));
        }
        Self {
            layer,
            task,
            lines,
            rows,
            queries,
            outputs,
            scores,
            staged,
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
        let staged = cast_slice_mut(self.staged);
        let partition = match &task.sparse_keys {
            Some(keys) => layer.gather(s, task, keys, index, staged),
            None => layer.cached_partition(task, index, next, staged),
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
            *row = SoftmaxState::new(row.start..row.end, row.alibi_slope);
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
        let dim = layer.attention.v_head_dim();
        for (((batch_row, head), row), output) in
            layer.query_heads(self.task).zip(&self.rows).zip(outputs)
        {
            let mut row_sum = row.row_sum;
            if let Some(sinks) = &layer.attention.sinks {
                row_sum += (sinks[head] * LOG2_E - row.row_max).exp2();
            }
            let factor = s.splat(layer.v_scale * layer.cache.codec.unpack_scale() / row_sum);
            // SAFETY: each (token, query head) pair belongs to one task, which is written once.
            let out = unsafe { out.slice(batch_row, head * dim, dim) };
            for (out, line) in out.chunks_mut(LANES).zip(output) {
                s.store_partial(s.mul(s.load(&line.0), factor), out);
            }
        }
    }
}
