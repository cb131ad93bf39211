//! Recurrent layers, and their states in the cache.
//!
//! Every scan takes a token at a time, so that chunked prefill changes no bit. A task is a few
//! heads of one slice, and each head's state is one cell of the cache.

mod causal_conv1d;
mod gated_delta_net;
mod mamba;
mod mamba2;
mod short_conv;

use std::ops::Range;

pub use mamba::MambaScan;
use ops::{Activation, Batch, Heads, MAX_STATE_DIM, Rank, Slice, State, StateSpec};

use crate::activation::activate;
use crate::cache::CpuCache;
use crate::level::with_simd;
use crate::simd::{LANES, LINE, Simd};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::{Line, Workers};

/// Tokens that pass over a part of a state while it is in the L1 cache.
const CHUNK_TOKENS: usize = 32;
/// A state matrix is stored in bands this many vectors wide, if there are registers for that, and
/// then in bands of one. A band fits the L1 cache, and does not depend on the others.
const BAND_LINES: usize = 2;
/// In decoding, each state comes from memory.
const PREFETCH_BYTES: usize = 4096;
const MAX_HEADS_PER_TASK: usize = 16;
/// With this many tasks for each thread, their differences even out.
const TASKS_PER_THREAD: usize = 4;
/// The most that a scan takes, which is KDA's.
pub const SCRATCH_LINES: usize = CHUNK_TOKENS * (5 * MAX_STATE_DIM / LANES + 1);

/// A kind of recurrent layer.
pub trait Recurrent: Sync {
    /// The fewest, and at most [`MAX_HEADS_PER_TASK`]. A task takes more if there are many.
    const HEADS_PER_TASK: usize = 1;

    fn cache_layer(&self) -> usize;

    fn state_spec(&self) -> StateSpec;

    /// The columns of the output that these heads write.
    fn output_columns(&self, heads: Range<usize>) -> Range<usize>;

    /// The vectors of scratch that each token of a chunk needs.
    fn token_lines(&self) -> usize;

    /// Takes one head's cell through a chunk's tokens.
    fn scan<S: Simd>(&self, s: S, chunk: TokenChunk, cell: &mut [Line], scratch: &mut [Line]);
}

/// Up to [`CHUNK_TOKENS`] consecutive tokens of one slice, for one head. Whoever holds it is the
/// only one to write that head's columns of these rows of `out`.
pub struct TokenChunk<'a> {
    head: usize,
    /// Whether the scratch is as the scan of the head before left it, for the same rows.
    follows_head: bool,
    rows: Range<usize>,
    projected: &'a CpuTensor,
    out: &'a SharedRows<'a>,
}

impl TokenChunk<'_> {
    /// Whether the scratch already has what this head shares with the rest of its group.
    #[inline(always)]
    fn has_shared_inputs(&self, grouping: Heads) -> bool {
        self.follows_head && !self.head.is_multiple_of(grouping.queries_per_kv())
    }
}

struct ScanTask<'a, L> {
    layer: &'a L,
    cache: &'a CpuCache,
    slice: &'a Slice,
    /// The slice's first row in the batch.
    first_row: usize,
    heads: Range<usize>,
    /// The rank's first head, whose cell is the layer's first.
    first_local_head: usize,
    projected: &'a CpuTensor,
    out: &'a SharedRows<'a>,
}

/// Shapes `out`, fills this rank's columns of it, and returns them.
pub fn forward<L: Recurrent>(
    workers: &mut Workers,
    layer: &L,
    rank: Rank,
    batch: &Batch,
    projected: &CpuTensor,
    cache: &mut CpuCache,
    out: &mut CpuTensor,
) -> Range<usize> {
    let num_heads = layer.state_spec().cells();
    let local_heads = rank.shard(num_heads);
    out.reshape(projected.rows, layer.output_columns(0..num_heads).end);
    let out = out.shared_rows();
    let cache = &*cache;
    let level = workers.level;
    let mut first_rows = Vec::with_capacity(batch.slices.len());
    let mut next_row = 0;
    for slice in &batch.slices {
        first_rows.push(next_row);
        next_row += slice.len;
    }
    let heads_per_task = (batch.slices.len() * local_heads.len()
        / (TASKS_PER_THREAD * workers.threads()))
    .clamp(L::HEADS_PER_TASK, MAX_HEADS_PER_TASK);
    // Heads share their inputs in groups of a power of two, as a rule.
    let heads_per_task = 1 << heads_per_task.ilog2();
    let tasks_per_slice = local_heads.len().div_ceil(heads_per_task);
    let num_tasks = batch.slices.len() * tasks_per_slice;
    let scratch_lines = CHUNK_TOKENS * layer.token_lines();
    workers.for_each(num_tasks, scratch_lines, |index, scratch| {
        let first_head = local_heads.start + index % tasks_per_slice * heads_per_task;
        let task = ScanTask {
            layer,
            cache,
            slice: &batch.slices[index / tasks_per_slice],
            first_row: first_rows[index / tasks_per_slice],
            heads: first_head..local_heads.end.min(first_head + heads_per_task),
            first_local_head: local_heads.start,
            projected,
            out: &out,
        };
        with_simd!(level, |s| task.run(s, scratch));
    });
    layer.output_columns(local_heads)
}

impl<L: Recurrent> ScanTask<'_, L> {
    #[inline(always)]
    fn cell(&self, state: &State, head: usize) -> *mut Line {
        let local_head = head - self.first_local_head;
        self.cache
            .cell(state, self.layer.cache_layer(), local_head)
            .cast()
    }

    /// Works in the slice's final state, and copies that to each earlier state checkpoint in
    /// passing.
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, scratch: &mut [Line]) {
        let lines = self.layer.state_spec().cell_bytes() / LINE;
        let states = &self.slice.states;
        let (_, final_state) = &states.after[states.after.len() - 1];
        let mut cells = [std::ptr::null_mut(); MAX_HEADS_PER_TASK];
        for (head, cell) in self.heads.clone().zip(&mut cells) {
            *cell = self.cell(final_state, head);
            let initial = states.before.as_ref().map(|state| self.cell(state, head));
            // SAFETY: cells are in bounds, and two do not overlap. Only this task writes its heads'
            // cells of the slice's states, and nothing in this step writes a state that another
            // slice reads.
            unsafe {
                match initial {
                    None => cell.write_bytes(0, lines),
                    Some(initial) if initial != *cell => {
                        cell.copy_from_nonoverlapping(initial, lines)
                    }
                    Some(_) => {}
                }
            }
        }
        let mut start = self.first_row;
        for (num_tokens, checkpoint) in &states.after {
            let end = self.first_row + num_tokens;
            for first in (start..end).step_by(CHUNK_TOKENS) {
                for (head, &cell) in self.heads.clone().zip(&cells) {
                    let chunk = TokenChunk {
                        head,
                        follows_head: head > self.heads.start,
                        rows: first..end.min(first + CHUNK_TOKENS),
                        projected: self.projected,
                        out: self.out,
                    };
                    // SAFETY: as above.
                    let cell = unsafe { std::slice::from_raw_parts_mut(cell, lines) };
                    self.layer.scan(s, chunk, cell, scratch);
                }
            }
            start = end;
            for (head, &cell) in self.heads.clone().zip(&cells) {
                let copy = self.cell(checkpoint, head);
                if copy != cell {
                    // SAFETY: as above.
                    unsafe { copy.copy_from_nonoverlapping(cell, lines) };
                }
            }
        }
    }
}

/// The width in vectors of the band that begins at `first`, in a matrix `lines` wide.
#[inline(always)]
fn band_width<S: Simd>(first: usize, lines: usize) -> usize {
    if S::WIDE_ROWS > 1 && first + BAND_LINES <= lines {
        BAND_LINES
    } else {
        1
    }
}

/// `out = values * activation(gates)`.
#[inline(always)]
fn gate<S: Simd>(s: S, activation: Activation, values: &[f32], gates: &[f32], out: &mut [f32]) {
    let inputs = values.chunks(LANES).zip(gates.chunks(LANES));
    for (out, (value, gate)) in out.chunks_mut(LANES).zip(inputs) {
        let gate = activate(s, activation, s.load_padded(gate));
        s.store_partial(s.mul(s.load_padded(value), gate), out);
    }
}

/// The channels of heads that are one vector each.
#[inline(always)]
fn channels_of(heads: Range<usize>, channels: usize) -> Range<usize> {
    channels.min(heads.start * LANES)..channels.min(heads.end * LANES)
}
