//! The GEMM for weights with scales in two levels.

mod fused;
mod input;
mod panel;
mod sums;

pub use input::QuantizedInputs;
use ops::Superblock;
pub use panel::SCRATCH_LINES;
use sums::Shape;

use super::blocking::GemmTask;
use super::tile::{STRIPS, split_evenly};
use crate::simd::Simd;
use crate::weights::superblock::{Unpack, unpack, with_superblock};
use crate::workers::Line;

/// The most rows that the fused kernel takes, at any level.
pub const MAX_FUSED_ROWS: usize = 8;

/// Fills `totals` with [`STRIPS`] vectors a row.
pub fn sum<S: Simd>(
    s: S,
    superblock: Superblock,
    task: &GemmTask,
    totals: &mut [Line],
    scratch: &mut [Line],
) {
    let fused_rows = const { max_fused_rows::<S>() };
    // A second pass unpacks again, from the cache. Only grids make that dearer than a panel.
    let passes = if superblock.grid().is_some() { 1 } else { 2 };
    if task.rows > passes * fused_rows {
        let (shape, unpack): (_, Unpack<S>) =
            with_superblock!(superblock, |C| (Shape::of::<S, C>(), unpack::<S, C>));
        return panel::sum(s, task, &shape, unpack, totals, scratch);
    }
    let stride = task.inputs.len() / task.rows;
    for rows in split_evenly(0..task.rows, fused_rows) {
        let totals = &mut totals[rows.start * STRIPS..];
        let task = &GemmTask {
            inputs: &task.inputs[rows.start * stride..rows.end * stride],
            rows: rows.len(),
            ..*task
        };
        macro_rules! fused {
            ($rows:literal) => {
                with_superblock!(superblock, |C| s.enter(
                    #[inline(always)]
                    || fused::sum::<S, C, $rows>(s, task, totals)
                ))
            };
        }
        match task.rows {
            1 => fused!(1),
            2 if const { max_fused_rows::<S>() >= 2 } => fused!(2),
            3 if const { max_fused_rows::<S>() >= 3 } => fused!(3),
            4 if const { max_fused_rows::<S>() >= 4 } => fused!(4),
            _ => unreachable!(),
        }
    }
}

/// As many as have registers.
const fn max_fused_rows<S: Simd>() -> usize {
    match S::WIDE_ROWS {
        0 => 1,
        1 => 2,
        _ => 4,
    }
}
