//! Matrix multiplication (GEMM), for every form of weight and any number of rows.
//!
//! `input` norms and quantizes the activations, and `schedule` cuts the output into tasks. A task
//! sums in `blocking` and `micro_kernel`, in `panel` or in `superblock`, and `epilogue` writes its
//! result. No choice on the way changes the order in which an output's terms are added, so a row
//! gets the same bits in any batch.

mod accumulate;
mod blocking;
mod epilogue;
pub mod input;
mod linear;
mod micro_kernel;
mod panel;
mod schedule;
mod superblock;
pub mod tile;
mod unpack;

use std::ops::Range;

use epilogue::TileEpilogue;
pub use input::GemmInput;
pub use linear::CpuLinear;
use ops::Addend;
use schedule::GroupTasks;
pub use schedule::SCRATCH_LINES;

use crate::level::match_level;
use crate::tensor::CpuTensor;
use crate::trace;
use crate::workers::Workers;

/// Rows that share their weights. The groups of a GEMM follow each other from row 0.
pub struct GemmGroup<'a> {
    pub linear: &'a CpuLinear,
    pub rows: Range<usize>,
}

/// A grouped GEMM: all groups share each parallel loop. `prepared` is room for the input.
pub fn gemm(
    workers: &mut Workers,
    prepared: &mut [u8],
    input: GemmInput,
    groups: &[GemmGroup],
    addend: Option<&Addend<CpuTensor>>,
    out: &mut CpuTensor,
) {
    if input.rows() == 0 {
        return;
    }
    let linear = groups[0].linear;
    let out = out.shared_rows();
    let mut first_part = 0;
    // A pass takes the parts that share one preparation of the input.
    let passes = linear.parts.chunk_by(|_, next| next.reuses_input);
    for (pass, parts) in passes.enumerate() {
        let weight_of_row = |row| {
            let group = &groups[groups.partition_point(|group| group.rows.end <= row)];
            &group.linear.parts[first_part].weight
        };
        input::prepare(
            workers,
            input,
            parts[0].first_input,
            weight_of_row,
            prepared,
        );
        trace::describe_rowwise(input.rows() * parts[0].weight.layout.spec.inputs);
        let epilogue = TileEpilogue::new(linear.epilogue, pass, parts.len());
        let mut tasks = Vec::with_capacity(groups.len());
        for group in groups {
            let parts = &group.linear.parts[first_part..][..parts.len()];
            let rows = group.rows.clone();
            tasks.push(GroupTasks::new(
                parts, rows, prepared, epilogue, addend, &out,
            ));
        }
        match_level!(workers.level, |s| schedule::run(s, workers, tasks));
        first_part += parts.len();
    }
}
