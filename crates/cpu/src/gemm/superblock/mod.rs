//! The GEMM for weights with scales in two levels.

mod input;
mod one_row;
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
    if task.rows == 1 {
        return with_superblock!(superblock, |C| s.enter(
            #[inline(always)]
            || one_row::sum::<S, C>(s, task, totals)
        ));
    }
    let (shape, unpack): (_, Unpack<S>) =
        with_superblock!(superblock, |C| (Shape::of::<S, C>(), unpack::<S, C>));
    panel::sum(s, task, &shape, unpack, totals, scratch)
}
