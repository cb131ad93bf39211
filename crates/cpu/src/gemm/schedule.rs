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
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::tensor::{CpuTensor, SharedRows};
use crate::trace::{self, LoopKind, Traffic};
use crate::workers::{Line, Workers};

/// The most rows in a task. Their activations stay in the L2 cache while the weights stream past.
const MAX_TASK_ROWS: usize = 192;
/// With this many rows for each thread, each makes its own pass over the weights, so that
/// activations need not move between cores.
const MIN_ROWS_PER_THREAD: usize = 64;
/// From this many rows on, writing the results costs more than starting new streams of weights.
const MANY_ROWS: usize = 24;
/// Fetching and unpacking a tile's weights takes about as long as multiplying this many rows.
const OVERHEAD_ROWS: usize = 12;
/// The relative times of a tile of [`STRIPS`] strips and of one, which loads more for each product.
const WIDE_TILE_COST: usize = 8;
const NARROW_TILE_COST: usize = 3;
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
    /// The index of its first task in the loop.
    first_task: usize,
}

/// How a group's output is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TaskShape {
    max_rows: usize,
    strips_per_tile: usize,
}

/// One task of the loop.
struct Task {
    group_index: usize,
    rows: Range<usize>,
    tiles: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct ColumnTile<'a> {
    pub part: &'a PackedPart,
    /// Those past the tile's width, or past the part's end, repeat the first.
    pub strips: [usize; STRIPS],
}

/// Runs the tasks of all groups as one parallel loop.
pub fn run<S: Simd>(s: S, workers: &mut Workers, mut groups: Vec<GroupTasks>) {
    let num_tasks = cut(&mut groups, workers.threads(), S::WIDE_ROWS);
    workers.for_each(num_tasks, SCRATCH_LINES, |index, scratch| {
        let task = Task::at(&groups, index);
        let group = &groups[task.group_index];
        let mut tile = group.tile(task.tiles.start);
        for next_index in task.tiles.start + 1..=task.tiles.end {
            let next = if next_index < group.num_tiles {
                group.tile(next_index)
            } else {
                groups.get(task.group_index + 1).unwrap_or(group).tile(0)
            };
            group.run_tile(s, task.rows.clone(), tile, next, scratch);
            tile = next;
        }
    });
    trace::describe(LoopKind::Gemm, |index, _| {
        Task::at(&groups, index).traffic(&groups)
    });
}

/// Cuts each group for its share of the threads, and returns the number of tasks.
fn cut(groups: &mut [GroupTasks], threads: usize, wide_rows: usize) -> usize {
    let cost = |group: &GroupTasks| group.rows.len() + OVERHEAD_ROWS;
    let total_cost: usize = groups.iter().map(cost).sum();
    let mut num_tasks = 0;
    for group in groups {
        group.first_task = num_tasks;
        let threads = (threads * cost(group)).div_ceil(total_cost);
        num_tasks += group.choose_shape(threads, wide_rows);
    }
    num_tasks
}

impl TaskShape {
    /// The shape that `threads` should finish first. `wide_tiles` is `None` if the registers cannot
    /// hold a tile of [`STRIPS`] strips.
    fn choose(rows: usize, strips: usize, wide_tiles: Option<usize>, threads: usize) -> Self {
        let mut min_blocks = rows.div_ceil(MAX_TASK_ROWS).max(1);
        let even_blocks = min_blocks.next_multiple_of(threads);
        if rows >= MIN_ROWS_PER_THREAD * even_blocks {
            min_blocks = even_blocks;
        }
        let mut best = Self {
            max_rows: MAX_TASK_ROWS,
            strips_per_tile: 1,
        };
        let mut best_time = usize::MAX;
        for blocks in min_blocks..=min_blocks.max(rows / MANY_ROWS) {
            let max_rows = rows.div_ceil(blocks).max(1);
            let mut consider = |strips_per_tile, tiles: usize, tile_cost: usize| {
                // Threads never run in step, so the last ends about half a task after the rest.
                let half_tasks = 2 * (blocks * tiles).div_ceil(threads) + 1;
                let time = half_tasks * tile_cost * (max_rows + OVERHEAD_ROWS);
                if time < best_time {
                    best_time = time;
                    best = Self {
                        max_rows,
                        strips_per_tile,
                    };
                }
            };
            if let Some(tiles) = wide_tiles {
                consider(STRIPS, tiles, WIDE_TILE_COST);
            }
            consider(1, strips, NARROW_TILE_COST);
        }
        best
    }
}

impl Task {
    #[inline]
    fn at(groups: &[GroupTasks], index: usize) -> Self {
        let group_index = groups.partition_point(|group| group.first_task <= index) - 1;
        let group = &groups[group_index];
        let index = index - group.first_task;
        let tasks_per_row_block = group.num_tiles.div_ceil(group.tiles_per_task);
        let mut row_blocks = split_evenly(group.rows.clone(), group.max_task_rows);
        let rows = row_blocks.nth(index / tasks_per_row_block);
        let first_tile = index % tasks_per_row_block * group.tiles_per_task;
        Self {
            group_index,
            rows: rows.unwrap_or_default(),
            tiles: first_tile..group.num_tiles.min(first_tile + group.tiles_per_task),
        }
    }

    fn traffic(&self, groups: &[GroupTasks]) -> Traffic {
        let group = &groups[self.group_index];
        let part_bytes = |part: &PackedPart| part.weight.layout.bytes();
        let weight_bytes: usize = group.parts.iter().map(part_bytes).sum();
        let columns = self.tiles.len() * group.strips_per_tile * LANES;
        let output_bytes = self.rows.len() * columns * size_of::<f32>();
        Traffic {
            memory_bytes: weight_bytes * self.tiles.len() / group.num_tiles + output_bytes,
            input_bytes: self.rows.len() * input::row_bytes(&group.parts[0].weight.layout),
            input_id: self.rows.start,
        }
    }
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
            first_task: 0,
        }
    }

    /// Chooses the shape of the tasks, and returns their number.
    fn choose_shape(&mut self, threads: usize, wide_rows: usize) -> usize {
        let rows = self.rows.len();
        // `up` writes the same columns as `gate`, so it has no tasks of its own.
        let parts = match self.output.epilogue {
            TileEpilogue::Gate(_) => &self.parts[..1],
            _ => self.parts,
        };
        let strips = parts.iter().map(|part| part.weight.layout.strips);
        let wide_tiles = strips.clone().map(|strips| strips.div_ceil(STRIPS)).sum();
        let has_registers = rows <= wide_rows || wide_rows == tile::ROWS;
        // A panel of superblocks serves narrow tiles too, which then share their inputs.
        let in_superblocks = self
            .parts
            .iter()
            .all(|part| part.weight.layout.spec.superblock.is_some());
        self.is_adjacent |= in_superblocks && rows <= superblock::MAX_FUSED_ROWS;
        let wide_tiles = (has_registers || in_superblocks).then_some(wide_tiles);
        let shape = TaskShape::choose(rows, strips.sum(), wide_tiles, threads);
        self.max_task_rows = shape.max_rows;
        self.strips_per_tile = shape.strips_per_tile;
        self.num_tiles = parts.iter().map(|part| self.tiles_in(part)).sum();
        // A tile of few rows is over so soon that handing it out would be a tenth of its time.
        if rows < MANY_ROWS {
            self.tiles_per_task = (self.num_tiles / (4 * threads)).clamp(1, 4);
        }
        rows.div_ceil(self.max_task_rows) * self.num_tiles.div_ceil(self.tiles_per_task)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_threads_cut_rows_before_they_narrow_tiles() {
        let choose = |rows, threads| TaskShape::choose(rows, 256, Some(64), threads);
        for threads in [2, 16, 48, 64, 96, 192] {
            let shape = choose(512, threads);
            assert_eq!(shape.strips_per_tile, STRIPS);
            let tasks = 64 * 512usize.div_ceil(shape.max_rows);
            let busy_share = tasks as f64 / tasks.next_multiple_of(threads) as f64;
            assert!(busy_share > 0.9, "{threads} threads: {shape:?}");
        }
        // A decode step is bound by memory, so its weights are read once.
        let decode = TaskShape {
            max_rows: 16,
            strips_per_tile: 1,
        };
        assert_eq!(choose(16, 192), decode);
    }
}
