//! A record with its operands and scales written out, alike for all types.

use bytemuck::{Pod, Zeroable, cast};
use ops::{Float, Form, Superblock, Weight, WeightSpec, ZeroPoint};

use super::{INPUT_ORDER, OPERANDS, Scales, SuperblockCodec, UNITS, record_bytes, with_superblock};
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch};
use crate::weights::bit_fields::{UNIT_INPUTS, UNIT_OPERANDS};

/// One record.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Unpacked<V> {
    pub operands: [V; OPERANDS],
    pub scales: Scales<V>,
}

// SAFETY: all fields are made of `V`, so there is no padding.
unsafe impl<V: Pod> Zeroable for Unpacked<V> {}
// SAFETY: as above.
unsafe impl<V: Pod> Pod for Unpacked<V> {}

pub type Unpack<S> = fn(S, &[u8], &mut Unpacked<<S as Simd>::V>, *const u8, usize);

/// Unpacks a record, and prefetches `next_bytes` from `next` on.
pub fn unpack<S: Simd, C: SuperblockCodec>(
    s: S,
    record: &[u8],
    out: &mut Unpacked<S::V>,
    next: *const u8,
    next_bytes: usize,
) {
    let record = record[..record_bytes(C::TYPE)].as_ptr();
    let prefetches = const { record_bytes(C::TYPE).div_ceil(UNITS * LINE) };
    let step = next_bytes.div_ceil(UNITS * prefetches);
    s.enter(
        #[inline(always)]
        // SAFETY: `record` is a whole one, and there are that many units.
        move || unsafe {
            let codes = record.add(C::CODES_START);
            let shared = C::shared(s, codes);
            Scales::unpack::<S, C>(s, record, shared, &raw mut out.scales);
            for (unit, operands) in out
                .operands
                .as_chunks_mut::<UNIT_OPERANDS>()
                .0
                .iter_mut()
                .enumerate()
            {
                for index in 0..prefetches {
                    prefetch(
                        next.wrapping_add((unit * prefetches + index) * step),
                        CacheLevel::L1,
                    );
                }
                C::unpack(
                    s,
                    codes,
                    shared,
                    unit,
                    #[inline(always)]
                    |index, operand| operands[index] = operand,
                );
            }
        },
    )
}

/// One lane of a strip, with the same values in 8-bit codes and one level of scales.
pub fn unpack_row<S: Simd>(s: S, superblock: Superblock, strip: &[u8], lane: usize) -> Weight {
    let (zero, unpack): (_, Unpack<S>) =
        with_superblock!(superblock, |C| (C::ZERO, unpack::<S, C>));
    let records = strip.chunks_exact(record_bytes(superblock));
    let form = Form::Affine {
        bits: 8,
        zero: ZeroPoint::Fixed(zero),
        offset: superblock.form().has_offsets(),
    };
    let inputs = records.len() * Superblock::INPUTS;
    let group = superblock.group().min(UNIT_INPUTS);
    let spec = WeightSpec::quantized(1, inputs, form, group, Float::F32);
    let mut row = Weight::new(spec, Vec::with_capacity(inputs), Vec::new());
    let float = |v: S::V| s.lanes(v)[lane];
    let halves = |v: S::V| cast::<_, [[i16; 2]; LANES]>(v)[lane].map(f32::from);
    let mut unpacked = Unpacked::zeroed();
    for record in records {
        unpack(s, record, &mut unpacked, record.as_ptr(), 0);
        for operands in unpacked.operands.as_chunks::<4>().0 {
            let codes: [u8; 16] = cast(operands.map(float));
            let mut in_order = [0; 16];
            for (code, input) in codes.into_iter().zip(INPUT_ORDER) {
                in_order[input] = code;
            }
            row.codes.extend(in_order);
        }
        let scales = &unpacked.scales;
        for index in 0..Superblock::INPUTS / group {
            let scale = if S::ADDS_IN_16_BITS {
                float(scales.scale) * halves(scales.groups[index])[0]
            } else {
                float(scales.groups[index])
            };
            row.scales.push(scale * superblock.step());
            if form.has_offsets() {
                row.offsets
                    .push(float(scales.offset) * halves(scales.offsets[index / 2])[index % 2]);
            }
        }
    }
    row
}
