//! Few rows, which multiply each operand as it is unpacked.

use std::mem::MaybeUninit;

use bytemuck::{cast, cast_slice};

use super::QuantizedInputs;
use super::sums::{Shape, add_product, add_run, add_superblock, ends_run};
use crate::gemm::blocking::GemmTask;
use crate::gemm::tile::STRIPS;
use crate::simd::{CacheLevel, LINE, Simd, prefetch};
use crate::weights::bit_fields::UNIT_OPERANDS;
use crate::weights::superblock::{Scales, SuperblockCodec, UNITS, record_bytes};
use crate::workers::Line;

/// On Zen 5, one stream that is prefetched this far ahead reads a quarter faster than four.
const PREFETCH_BYTES: usize = 7 << 10;

/// Neighbouring strips are read as one stream.
#[inline(always)]
pub fn sum<S: Simd, C: SuperblockCodec, const R: usize>(
    s: S,
    task: &GemmTask,
    totals: &mut [Line],
) {
    let count = task.weight.layout.chunks.count;
    let stride = task.inputs.len() / R;
    let rows: [&[QuantizedInputs]; R] = std::array::from_fn(|r| {
        cast_slice(&task.inputs[r * stride..][..count * size_of::<QuantizedInputs>()])
    });
    let totals = &mut totals.as_chunks_mut::<STRIPS>().0[..R];
    totals.fill([cast(s.splat(0.0)); STRIPS]);
    let last_strip = task.strips.iter().copied().fold(0, usize::max);
    let end = task.weight.codes(last_strip).as_ptr_range().end;
    let next_tile = task.next.codes(task.next_strips[0]).as_ptr();
    for (c, &strip) in task.strips.iter().enumerate() {
        let records = task.weight.codes(strip).chunks_exact(record_bytes(C::TYPE));
        for (index, record) in records.enumerate() {
            let mut inputs = [&rows[0][index]; R];
            for r in 1..R {
                inputs[r] = &rows[r][index];
            }
            let mut ahead = record.as_ptr().wrapping_add(PREFETCH_BYTES);
            if ahead >= end {
                ahead = next_tile.wrapping_add(ahead.addr() - end.addr());
            }
            // SAFETY: the slice is a whole record.
            unsafe { multiply::<S, C, R>(s, record.as_ptr(), inputs, ahead, totals, c) };
        }
    }
}

/// Adds to column `c` of `totals`, and prefetches a record's length from `next` on.
///
/// # Safety
///
/// `record` must be readable for a record of this type.
#[inline(always)]
unsafe fn multiply<S: Simd, C: SuperblockCodec, const R: usize>(
    s: S,
    record: *const u8,
    inputs: [&QuantizedInputs; R],
    next: *const u8,
    totals: &mut [[Line; STRIPS]],
    c: usize,
) {
    let shape = const { Shape::of::<S, C>() };
    let unit_bytes = record_bytes(C::TYPE) / UNITS;
    let zeros = [s.splat(0.0); R];
    let mut scales = MaybeUninit::<Scales<S::V>>::uninit();
    let scales = scales.as_mut_ptr();
    // SAFETY: the caller's promise. Only the scales that `unpack` writes are read.
    unsafe {
        let codes = record.add(C::CODES_START);
        let shared = C::shared(s, codes);
        Scales::unpack::<S, C>(s, record, shared, scales);
        let mut sums = zeros;
        for unit in 0..UNITS {
            for line in 0..unit_bytes.div_ceil(LINE) {
                prefetch(
                    next.wrapping_add(unit * unit_bytes + line * LINE),
                    CacheLevel::L1,
                );
            }
            let mut products = zeros;
            C::unpack(
                s,
                codes,
                shared,
                unit,
                #[inline(always)]
                |index, operand| {
                    let position = unit * UNIT_OPERANDS + index;
                    for r in 0..R {
                        let input = s.splat_bits(inputs[r].codes[position]);
                        products[r] =
                            s.in_register(add_product(s, shape.run, products[r], operand, input));
                        if ends_run(shape.run, index) {
                            let scale = (*scales).groups[position / shape.group_operands];
                            sums[r] = add_run(s, sums[r], products[r], scale);
                            products[r] = zeros[r];
                        }
                    }
                },
            );
        }
        for r in 0..R {
            let mut offsets = zeros[r];
            for (pair, &input_sums) in inputs[r].sums[shape.sums.clone()].iter().enumerate() {
                offsets = s.dot_words(
                    offsets,
                    (*scales).offsets[pair],
                    s.splat_bits(cast(input_sums)),
                );
            }
            let super_scales = [(*scales).scale, (*scales).offset];
            totals[r][c] = cast(add_superblock(
                s,
                cast(totals[r][c]),
                [sums[r], offsets],
                super_scales,
                inputs[r].scale,
            ));
        }
    }
}
