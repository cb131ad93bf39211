//! Shares out the spans of long contexts, where a step has too few heads to keep every thread busy.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::cast_slice_mut;

use super::queries::Queries;
use super::{Layer, Task};
use crate::memory::{Disjoint, Mapping, SharedRows, Tensor};
use crate::pool::Padded;
use crate::simd::{LANES, Simd};
use crate::workers::Line;

/// With this many tasks for each thread, their differences even out.
const TASKS_PER_THREAD: usize = 8;

/// Room for the results of single spans. A step that would need more is not split.
pub fn partial_bytes(threads: usize) -> usize {
    if threads > 1 { threads << 19 } else { 0 }
}

pub(super) struct Split<'a> {
    layer: &'a Layer<'a>,
    tasks: &'a [Task<'a>],
    /// A task's index, and some of its spans.
    pieces: Vec<(usize, Range<usize>)>,
    /// For each task, where its partial results begin, and how many of its spans have none yet.
    progress: Vec<(usize, Padded<AtomicUsize>)>,
    partials: Disjoint<'a, Line>,
}

/// Vectors in one span's partial result.
fn partial_lines(layer: &Layer, task: &Task) -> usize {
    task.range.len() * (1 + layer.attention.heads.dim.div_ceil(LANES))
}

impl<'a> Split<'a> {
    /// Gives nothing where whole tasks serve as well.
    pub fn new(
        layer: &'a Layer,
        tasks: &'a [Task],
        threads: usize,
        partials: &'a mut Mapping,
    ) -> Option<Self> {
        let wanted = TASKS_PER_THREAD * threads;
        let spans = tasks
            .iter()
            .map(|task| layer.spans(task).len())
            .sum::<usize>();
        if tasks.len() >= wanted || spans == tasks.len() {
            return None;
        }
        let mut pieces = Vec::new();
        let mut progress = Vec::new();
        let mut used = 0;
        let len = spans.div_ceil(4 * wanted);
        for (index, task) in tasks.iter().enumerate() {
            let spans = layer.spans(task);
            pieces.extend(
                spans
                    .clone()
                    .step_by(len)
                    .map(|start| (index, start..spans.end.min(start + len))),
            );
            progress.push((used, Padded(spans.len().into())));
            used += spans.len() * partial_lines(layer, task);
        }
        let partials = Disjoint::new(cast_slice_mut(partials.bytes_mut()).get_mut(..used)?);
        Some(Self {
            layer,
            tasks,
            pieces,
            progress,
            partials,
        })
    }

    pub fn pieces(&self) -> usize {
        self.pieces.len()
    }

    /// Whichever thread finishes a task's last piece merges them all.
    #[inline(always)]
    pub fn run<S: Simd>(
        &self,
        s: S,
        piece: usize,
        qkv: &Tensor,
        out: &SharedRows,
        space: &mut [Line],
    ) {
        let (index, own) = self.pieces[piece].clone();
        let task = &self.tasks[index];
        let next = self.tasks.get(index + 1).unwrap_or(&self.tasks[index]);
        let (first, Padded(left)) = &self.progress[index];
        let spans = self.layer.spans(task);
        let len = partial_lines(self.layer, task);
        let mut queries = Queries::new(s, self.layer, task, qkv, space);
        for span in own.clone() {
            queries.add_span(s, span, next);
            // SAFETY: each span of a task belongs to one piece.
            queries
                .move_to(unsafe { self.partials.slice(first + (span - spans.start) * len, len) });
        }
        if left.fetch_sub(own.len(), Ordering::AcqRel) == own.len() {
            // SAFETY: every other piece of the task has finished with them.
            for partial in
                unsafe { self.partials.slice(*first, spans.len() * len) }.chunks_exact(len)
            {
                queries.add_partial(s, partial);
            }
            queries.write(s, out);
        }
    }
}
