//! Cuts a GEMM's output into tasks, and runs them on the threads.
//!
//! A *column tile* is one strip of a weight, or [`STRIPS`] of them. A task is a block of rows by a
//! few column tiles.

use std::ops::Range;

use ops::Addend;

use super::blocking::{BLOCK_LINES, GemmTask};
use super::epilogue::{Output, TileEpilogue, Totals};
use super::linear::PackedPart;
use super::tile::{self, STRIPS, split_evenly};
use super::{input, panel, superblock};
use crate::simd::{CacheLevel, Simd, prefetch};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::{Line, Workers};

/// The most rows in a task. Their activations stay in the L2 cache while the weights stream past.
const MAX_TASK_ROWS: usize = 192;
/// With this many rows for each thread, each makes its own pass over the weights, so that
/// activations need not move between cores.
const MIN_ROWS_PER_THREAD: usize = 64;
/// From this many rows on, writing the results costs more than starting new streams of weights.
const MANY_ROWS: usize = 24;
/// The totals of a gate's two parts, and a block of unpacked codes.
pub const SCRATCH_LINES: usize = (2 * MAX_TASK_ROWS + BLOCK_LINES) * STRIPS;
const _: () = assert!(panel::SCRATCH_LINES <= BLOCK_LINES * STRIPS);
const _: () = assert!(superblock::SCRATCH_LINES <= BLOCK_LINES * STRIPS);

/// One group's tasks, over parts that share their prepared input.
pub struct GroupTasks<'a> {
    parts: &'a [PackedPart],
    rows: Range<usize>,
    prepared: &'a [u8],
    output: Output<'a>,
    max_task_rows: usize,
    strips_per_tile: usize,
    /// Whether a tile's strips are neighbours. If not, each continues a stream of its own from the
    /// tile before.
    is_adjacent: bool,
    num_tiles: usize,
    tiles_per_task: usize,
}

#[derive(Clone, Copy)]
pub struct ColumnTile<'a> {
    pub part: &'a PackedPart,
    /// Those past the tile's width, or past the part's end, repeat the first.
    pub strips: [usize; STRIPS],
}

/// Runs the tasks of all groups as one parallel loop.
pub fn run<S: Simd>(s: S, workers: &mut Workers, mut groups: Vec<GroupTasks>) {
    let threads_per_group = workers.threads().div_ceil(groups.len());
    let mut first_tasks = Vec::with_capacity(groups.len());
    let mut num_tasks = 0;
    for group in &mut groups {
        first_tasks.push(num_tasks);
        num_tasks += group.choose_shape::<S>(threads_per_group);
    }
    workers.for_each(num_tasks, SCRATCH_LINES, |task, scratch| {
        let group_index = first_tasks.partition_point(|&first| first <= task) - 1;
        let group = &groups[group_index];
        let task = task - first_tasks[group_index];
        let tasks_per_row_block = group.num_tiles.div_ceil(group.tiles_per_task);
        let mut row_blocks = split_evenly(group.rows.clone(), group.max_task_rows);
        let rows = row_blocks
            .nth(task / tasks_per_row_block)
            .unwrap_or_default();
        let first_tile = task % tasks_per_row_block * group.tiles_per_task;
        let mut tile = group.tile(first_tile);
        for next_index in first_tile + 1..=group.num_tiles.min(first_tile + group.tiles_per_task) {
            let next = if next_index < group.num_tiles {
                group.tile(next_index)
            } else {
                groups.get(group_index + 1).unwrap_or(group).tile(0)
            };
            group.run_tile(s, rows.clone(), tile, next, scratch);
            tile = next;
        }
    });
}

impl<'a> GroupTasks<'a> {
    pub fn new(
        parts: &'a [PackedPart],
        rows: Range<usize>,
        prepared: &'a [u8],
        epilogue: TileEpilogue,
        addend: Option<&'a Addend<'a, CpuTensor>>,
        out: &'a SharedRows<'a>,
    ) -> Self {
        Self {
            is_adjacent: rows.len() >= MANY_ROWS,
            parts,
            rows,
            prepared,
            output: Output {
                epilogue,
                parts,
                addend,
                out,
            },
            max_task_rows: MAX_TASK_ROWS,
            strips_per_tile: 1,
            num_tiles: 0,
            tiles_per_task: 1,
        }
    }

    /// Chooses the shape of the tasks, and returns their number.
    fn choose_shape<S: Simd>(&mut self, threads: usize) -> usize {
        let rows = self.rows.len();
        let even_row_blocks = rows.div_ceil(MAX_TASK_ROWS).next_multiple_of(threads);
        if rows >= MIN_ROWS_PER_THREAD * even_row_blocks.max(1) {
            self.max_task_rows = rows.div_ceil(even_row_blocks);
        }
        // `up` writes the same columns as `gate`, so it has no tasks of its own.
        let parts = match self.output.epilogue {
            TileEpilogue::Gate(_) => &self.parts[..1],
            _ => self.parts,
        };
        let strips: usize = parts.iter().map(|part| part.weight.layout.strips).sum();
        let row_blocks = rows.div_ceil(self.max_task_rows);
        let has_enough_tiles = strips * row_blocks >= 2 * STRIPS * threads;
        let has_registers = rows <= S::WIDE_ROWS || S::WIDE_ROWS == tile::ROWS;
        // A panel of superblocks serves narrow tiles too, which then share their inputs.
        let in_superblocks = self
            .parts
            .iter()
            .all(|part| part.weight.layout.spec.superblock.is_some());
        if has_enough_tiles && (has_registers || in_superblocks) {
            self.strips_per_tile = STRIPS;
        }
        self.num_tiles = parts.iter().map(|part| self.tiles_in(part)).sum();
        // A tile of few rows is over so soon that handing it out would be a tenth of its time.
        if rows < MANY_ROWS {
            self.tiles_per_task = (self.num_tiles / (4 * threads)).clamp(1, 4);
        }
        row_blocks * self.num_tiles.div_ceil(self.tiles_per_task)
    }

    fn tiles_in(&self, part: &PackedPart) -> usize {
        if self.strips_per_tile == 1 {
            part.weight.layout.strips
        } else {
            part.weight.layout.strips.div_ceil(STRIPS)
        }
    }

    fn tile(&self, mut index: usize) -> ColumnTile<'a> {
        let mut parts = self.parts;
        while index >= self.tiles_in(&parts[0]) {
            index -= self.tiles_in(&parts[0]);
            parts = &parts[1..];
        }
        let part = &parts[0];
        let (first, step) = if self.is_adjacent {
            (index * self.strips_per_tile, 1)
        } else {
            (index, self.tiles_in(part))
        };
        let mut strips = [first; STRIPS];
        for c in 1..self.strips_per_tile {
            if first + c * step < part.weight.layout.strips {
                strips[c] = first + c * step;
            }
        }
        ColumnTile { part, strips }
    }

    /// Multiplies `rows` by `tile` and writes the result, while it prefetches `next`.
    fn run_tile<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        tile: ColumnTile,
        next: ColumnTile,
        scratch: &mut [Line],
    ) {
        let (totals, unpacked) = scratch.split_at_mut(2 * MAX_TASK_ROWS * STRIPS);
        let (main, up) = totals[..2 * rows.len() * STRIPS].split_at_mut(rows.len() * STRIPS);
        let stride = input::row_bytes(&tile.part.weight.layout);
        let inputs = &self.prepared[rows.start * stride..rows.end * stride];
        let strips = &tile.strips[..self.strips_per_tile];
        let mut sum = |part: &PackedPart, next: ColumnTile, totals: &mut [Line]| {
            let weight = &part.weight;
            for &strip in strips {
                prefetch(weight.output_scales(strip).as_ptr().cast(), CacheLevel::L1);
            }
            let task = GemmTask {
                weight,
                strips,
                inputs,
                rows: rows.len(),
                next: &next.part.weight,
                next_strips: next.strips,
            };
            if let Some(kind) = weight.layout.spec.superblock {
                superblock::sum(s.for_integers(), kind, &task, totals, unpacked)
            } else if panel::suits(weight, task.rows) {
                panel::sum(s.for_integers(), &task, totals, unpacked)
            } else if weight.layout.codec.is_integer() {
                task.sum(s.for_integers(), totals, unpacked)
            } else {
                task.sum(s, totals, unpacked)
            }
        };
        if let TileEpilogue::Gate(_) = self.output.epilogue {
            let part = &self.parts[1];
            sum(tile.part, ColumnTile { part, ..tile }, main);
            sum(part, next, up);
        } else {
            sum(tile.part, next, main);
        }
        self.output
            .write_tile(s, tile, self.is_adjacent, rows, Totals { main, up });
    }
}
