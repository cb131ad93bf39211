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
use crate::simd::Simd;
use crate::weights::superblock::{Unpack, unpack, with_superblock};
use crate::workers::Line;

/// Fills `totals` with [`super::tile::STRIPS`] vectors a row.
pub fn sum<S: Simd>(
    s: S,
    superblock: Superblock,
    task: &GemmTask,
    totals: &mut [Line],
    scratch: &mut [Line],
) {
    macro_rules! fused {
        ($rows:literal) => {
            with_superblock!(superblock, |C| s.enter(
                #[inline(always)]
                || fused::sum::<S, C, $rows>(s, task, totals)
            ))
        };
    }
    match task.rows {
        1 => return fused!(1),
        2 if const { S::WIDE_ROWS >= 1 } => return fused!(2),
        3 if const { S::WIDE_ROWS >= 3 } => return fused!(3),
        4 if const { S::WIDE_ROWS >= 4 } => return fused!(4),
        _ => {}
    }
    let (shape, unpack): (_, Unpack<S>) =
        with_superblock!(superblock, |C| (Shape::of::<S, C>(), unpack::<S, C>));
    panel::sum(s, task, &shape, unpack, totals, scratch)
}
