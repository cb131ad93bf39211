//! One row, which multiplies each operand as it is unpacked.

use std::mem::MaybeUninit;

use bytemuck::{cast, cast_slice};

use super::QuantizedInputs;
use super::sums::{Shape, add_product, add_run, add_superblock, ends_run};
use crate::gemm::blocking::GemmTask;
use crate::simd::{CacheLevel, LINE, Simd, prefetch};
use crate::weights::bit_fields::UNIT_OPERANDS;
use crate::weights::superblock::{Scales, SuperblockCodec, UNITS, record_bytes};
use crate::workers::Line;

/// The strips take turns, so that memory is read in several streams.
#[inline(always)]
pub fn sum<S: Simd, C: SuperblockCodec>(s: S, task: &GemmTask, totals: &mut [Line]) {
    let count = task.weight.layout.chunks.count;
    let inputs: &[QuantizedInputs] =
        cast_slice(&task.inputs[..count * size_of::<QuantizedInputs>()]);
    for (index, inputs) in inputs.iter().enumerate() {
        let chunks = index..index + 1;
        for (c, &strip) in task.strips.iter().enumerate() {
            let record = &task.codes(strip, &chunks)[..record_bytes(C::TYPE)];
            let total = if index == 0 {
                s.splat(0.0)
            } else {
                cast(totals[c])
            };
            let next = task.codes_after(c, &chunks);
            // SAFETY: the slice is a whole record.
            totals[c] = cast(unsafe { multiply::<S, C>(s, total, record.as_ptr(), inputs, next) });
        }
    }
}

/// # Safety
///
/// `record` must be readable for a record of this type.
#[inline(always)]
unsafe fn multiply<S: Simd, C: SuperblockCodec>(
    s: S,
    total: S::V,
    record: *const u8,
    inputs: &QuantizedInputs,
    next: *const u8,
) -> S::V {
    let shape = const { Shape::of::<S, C>() };
    let unit_bytes = record_bytes(C::TYPE) / UNITS;
    let mut scales = MaybeUninit::<Scales<S::V>>::uninit();
    let scales = scales.as_mut_ptr();
    // SAFETY: the caller's promise. Only the scales that `unpack` writes are read.
    unsafe {
        let shared = C::shared(s, record);
        Scales::unpack::<S, C>(s, record, shared, scales);
        let mut sum = s.splat(0.0);
        for (unit, codes) in inputs
            .codes
            .as_chunks::<UNIT_OPERANDS>()
            .0
            .iter()
            .enumerate()
        {
            for line in 0..unit_bytes.div_ceil(LINE) {
                prefetch(
                    next.wrapping_add(unit * unit_bytes + line * LINE),
                    CacheLevel::L1,
                );
            }
            let first_group = unit * (UNIT_OPERANDS / shape.group_operands);
            let mut products = s.splat(0.0);
            C::unpack(
                s,
                record,
                shared,
                unit,
                #[inline(always)]
                |index, operand| {
                    products =
                        add_product(s, shape.run, products, operand, s.splat_bits(codes[index]));
                    if ends_run(shape.run, index) {
                        let group = first_group + index / shape.group_operands;
                        sum = add_run(s, sum, products, (*scales).groups[group]);
                        products = s.splat(0.0);
                    }
                },
            );
        }
        let mut offsets = s.splat(0.0);
        for (pair, &sums) in inputs.sums[shape.sums].iter().enumerate() {
            offsets = s.dot_words(offsets, (*scales).offsets[pair], s.splat_bits(cast(sums)));
        }
        add_superblock(
            s,
            total,
            [sum, offsets],
            [(*scales).scale, (*scales).offset],
            inputs.scale,
        )
    }
}
