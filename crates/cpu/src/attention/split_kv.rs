//! Split-KV attention (flash-decoding): threads share out the partitions of long contexts, where a
//! step has too few heads to keep them all busy.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::cast_slice_mut;

use super::queries::QueryBlock;
use super::{AttentionTask, PagedAttention};
use crate::disjoint::Disjoint;
use crate::mapping::Mapping;
use crate::pool::CachePadded;
use crate::simd::{LANES, Simd};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::Line;

/// With this many tasks for each thread, their differences even out.
const TASKS_PER_THREAD: usize = 8;

/// Room for the results of single partitions. A step that would need more is not split.
pub fn partial_bytes(threads: usize) -> usize {
    if threads > 1 { threads << 19 } else { 0 }
}

pub(super) struct SplitKv<'a> {
    layer: &'a PagedAttention<'a>,
    tasks: &'a [AttentionTask<'a>],
    splits: Vec<KvSplit>,
    /// For each task.
    progress: Vec<TaskProgress>,
    partials: Disjoint<'a, Line>,
}

/// Some of one task's partitions.
struct KvSplit {
    task: usize,
    partitions: Range<usize>,
}

struct TaskProgress {
    /// Where its partial results begin.
    first_line: usize,
    /// How many of its partitions have none yet.
    remaining: CachePadded<AtomicUsize>,
}

/// Vectors in one partition's partial result.
fn partial_lines(layer: &PagedAttention, task: &AttentionTask) -> usize {
    task.range.len() * (1 + layer.attention.heads.dim.div_ceil(LANES))
}

impl<'a> SplitKv<'a> {
    /// Returns `None` where whole tasks serve as well, or `partials` is too small.
    pub fn new(
        layer: &'a PagedAttention,
        tasks: &'a [AttentionTask],
        threads: usize,
        partials: &'a mut Mapping,
    ) -> Option<Self> {
        let enough_tasks = TASKS_PER_THREAD * threads;
        let total_partitions: usize = tasks.iter().map(|task| layer.partitions(task).len()).sum();
        if tasks.len() >= enough_tasks || total_partitions == tasks.len() {
            return None;
        }
        let split_len = total_partitions.div_ceil(4 * enough_tasks);
        let mut splits = Vec::new();
        let mut progress = Vec::new();
        let mut used_lines = 0;
        for (index, task) in tasks.iter().enumerate() {
            let partitions = layer.partitions(task);
            for start in partitions.clone().step_by(split_len) {
                splits.push(KvSplit {
                    task: index,
                    partitions: start..partitions.end.min(start + split_len),
                });
            }
            progress.push(TaskProgress {
                first_line: used_lines,
                remaining: CachePadded(partitions.len().into()),
            });
            used_lines += partitions.len() * partial_lines(layer, task);
        }
        let partials = Disjoint::new(cast_slice_mut(partials.bytes_mut()).get_mut(..used_lines)?);
        Some(Self {
            layer,
            tasks,
            splits,
            progress,
            partials,
        })
    }

    pub fn num_splits(&self) -> usize {
        self.splits.len()
    }

    /// Whichever thread finishes a task's last split merges them all.
    #[inline(always)]
    pub fn run<S: Simd>(
        &self,
        s: S,
        index: usize,
        qkv: &CpuTensor,
        out: &SharedRows,
        scratch: &mut [Line],
    ) {
        let split = &self.splits[index];
        let task = &self.tasks[split.task];
        let next = self.tasks.get(split.task + 1).unwrap_or(task);
        let progress = &self.progress[split.task];
        let all_partitions = self.layer.partitions(task);
        let len = partial_lines(self.layer, task);
        let mut queries = QueryBlock::new(s, self.layer, task, qkv, scratch);
        for partition in split.partitions.clone() {
            queries.add_partition(s, partition, next);
            let start = progress.first_line + (partition - all_partitions.start) * len;
            // SAFETY: each partition of a task belongs to one split.
            queries.take_partial(unsafe { self.partials.slice(start, len) });
        }
        let finished = split.partitions.len();
        if progress.remaining.0.fetch_sub(finished, Ordering::AcqRel) == finished {
            let lines = all_partitions.len() * len;
            // SAFETY: every other split of the task has finished with them.
            let partials = unsafe { self.partials.slice(progress.first_line, lines) };
            for partial in partials.chunks_exact(len) {
                queries.add_partial(s, partial);
            }
            queries.write(s, out);
        }
    }
}
