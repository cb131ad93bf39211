//! One task's queries, and their outputs so far.

use std::f32::consts::LOG2_E;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::{AttentionSpec, Float};

use super::partition::{Partition, SCORE_LINES, ScoreRow};
use super::products::{Products, QUERY_LINES, QueryRow};
use super::softmax::SoftmaxState;
use super::{AttentionTask, PARTITION_SIZE, PagedAttention};
use crate::gemm::tile::split_evenly;
use crate::simd::{LANES, LINE, Simd};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::Line;

/// Query rows that pass over a partition while it is in the cache.
pub const TASK_ROWS: usize = 96;
/// Those of them whose scores are held at once.
const GROUP_ROWS: usize = 24;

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
    TASK_ROWS * (QUERY_LINES + lines) + GROUP_ROWS * SCORE_LINES + staged
}

pub(super) struct QueryBlock<'a> {
    layer: &'a PagedAttention<'a>,
    task: &'a AttentionTask<'a>,
    /// Vectors in a head.
    lines: usize,
    rows: [SoftmaxState; TASK_ROWS],
    queries: &'a [QueryRow],
    outputs: &'a mut [Line],
    scores: &'a mut [ScoreRow],
    partition: Partition,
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
}

impl<'a> QueryBlock<'a> {
    #[inline(always)]
    pub fn new<S: Simd>(
        s: S,
        layer: &'a PagedAttention,
        task: &'a AttentionTask,
        qkv: &CpuTensor,
        scratch: &'a mut [Line],
    ) -> Self {
        let dim = layer.attention.heads.dim;
        let lines = dim.div_ceil(LANES);
        let float = if S::BF16 { Float::Bf16 } else { Float::F32 };
        let (queries, scratch) = scratch.split_at_mut(task.range.len() * QUERY_LINES);
        let queries: &mut [QueryRow] = queries.as_chunks_mut().0;
        let (outputs, scratch) = scratch.split_at_mut(queries.len() * lines);
        let (scores, staged) = scratch.split_at_mut(GROUP_ROWS * SCORE_LINES);
        outputs.fill(Line::zeroed());
        let codec = layer.layout.codec;
        let slopes = layer.attention.alibi_slopes.as_ref();
        let mut rows = [SoftmaxState::default(); TASK_ROWS];
        for (index, (row, head)) in layer.query_heads(task).enumerate() {
            let values = &qkv.row(row)[head * dim..][..dim];
            let query = &mut queries[index][..lines];
            query.fill(Line::zeroed());
            let mut scale = layer.attention.scale * layer.k_scale * codec.unpack_scale();
            if codec.is_integer() {
                cast_slice_mut(query)[..dim].copy_from_slice(values);
                scale *= layer.layout.quantize_query(s, query);
            } else {
                float.encode_into(values, cast_slice_mut(query));
            }
            let pair = task.range.start + index;
            let visible = layer.visible_positions(task, pair..pair + 1);
            rows[index] = SoftmaxState {
                start: visible.start,
                end: visible.end,
                scale,
                alibi_slope: slopes.map_or(0.0, |slopes| slopes[head]),
                ..SoftmaxState::default()
            };
            rows[index].clear();
        }
        Self {
            layer,
            task,
            lines,
            rows,
            queries,
            outputs,
            scores: scores.as_chunks_mut().0,
            partition: Partition::empty(),
            staged,
        }
    }

    /// After the task's last partition, the first of `next_task` is prefetched.
    #[inline(always)]
    pub fn add_partition<S: Simd>(&mut self, s: S, index: usize, next_task: &AttentionTask) {
        let Self {
            layer, task, lines, ..
        } = *self;
        let partition = &mut self.partition;
        partition.start = index * PARTITION_SIZE;
        partition.next = if index + 1 < layer.partitions(task).end {
            layer.pages(task, index + 1)
        } else {
            layer.pages(next_task, layer.partitions(next_task).start)
        };
        let staged = cast_slice_mut(self.staged);
        match &task.sparse_keys {
            Some(keys) => layer.gather(s, task, keys, partition, staged),
            None => layer.find_pages(task, partition, staged),
        }
        let rows = &mut self.rows[..task.range.len()];
        let codec = layer.layout.codec;
        if codec.is_integer() {
            layer.read_scales(s, partition.blocks_seen_by(rows), partition);
        }
        let partition = &*partition;
        for group in split_evenly(0..rows.len(), GROUP_ROWS) {
            let rows = &mut rows[group.clone()];
            let queries = &self.queries[group.clone()];
            let scores = &mut self.scores[..group.len()];
            let outputs = &mut self.outputs[group.start * lines..group.end * lines];
            Products {
                codec,
                partition,
                lines,
                rows,
            }
            .multiply_keys(s, queries, scores);
            s.enter(
                #[inline(always)]
                || layer.softmax(s, partition, rows, scores),
            );
            Products {
                codec,
                partition,
                lines,
                rows,
            }
            .multiply_values(s, scores, outputs);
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
            row.clear();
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
            let factor = s.splat(layer.v_scale * layer.layout.codec.unpack_scale() / row_sum);
            // SAFETY: each (token, query head) pair belongs to one task, which is written once.
            let out = unsafe { out.slice(batch_row, head * dim, dim) };
            for (out, line) in out.chunks_mut(LANES).zip(output) {
                s.store_partial(s.mul(s.load(&line.0), factor), out);
            }
        }
    }
}
