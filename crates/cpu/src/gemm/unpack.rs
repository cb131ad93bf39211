//! Turns stored codes and scales into the vectors that are multiplied.

use bytemuck::cast;
use ops::Float;

use crate::simd::{LANES, LINE, Simd, read, repeat};
use crate::weights::Codec;
use crate::weights::bit_fields::{self, UNIT_OPERANDS};
use crate::workers::Line;

/// One of the vectors that a line unpacks into, or a unit of bit fields.
///
/// # Safety
///
/// `line` must be readable for a whole line or unit.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(
    s: S,
    codec: Codec,
    line: *const u8,
    index: usize,
    table: S::V,
) -> S::V {
    // SAFETY: every read lies within it.
    unsafe {
        match codec {
            Codec::F32 | Codec::Bf16 | Codec::Int8 | Codec::Int16 => read(line),
            Codec::Int4AsInt16 => {
                s.look_up_words(table, s.shift_right(read(line), 4 * index as u32))
            }
            Codec::F16AsF32 => s.widen_f16(read(line.add(index * 32))),
            Codec::Fp8AsF32 => s.widen_fp8(read(line.add(index * 16))),
            Codec::Bf16AsF32 if index == 0 => s.shift_left(read(line), 16),
            Codec::Bf16AsF32 => s.and(read(line), s.splat_bits(0xffff_0000)),
            Codec::Fp8AsBf16 => s.fp8_to_bf16(read(line), index == 1),
            Codec::Binary => s.shift_left(bit_fields::unpack(s, 1, line, index), 1),
            Codec::Int2 | Codec::Int3 | Codec::Int4 | Codec::Int5 | Codec::Int6 => {
                bit_fields::unpack(s, codec.bits(), line, index)
            }
            Codec::Superblock(_) => unreachable!(),
            Codec::Int4AsInt8 => {
                let shifted = s.shift_right(read(line), 4 * index as u32);
                s.look_up(table, s.and(shifted, s.splat_bits(0x0f0f_0f0f)))
            }
        }
    }
}

/// Unpacks a run of lines once, for many rows to use.
#[inline(always)]
pub fn unpack_lines<S: Simd>(
    s: S,
    codec: Codec,
    lines: &[u8],
    table: [u8; LINE],
    out: &mut [Line],
) {
    let table: S::V = cast(table);
    if codec.has_bit_fields() {
        let units = lines.chunks_exact(codec.bits() * LINE);
        for (unit, out) in units.zip(out.as_chunks_mut::<UNIT_OPERANDS>().0) {
            repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                // SAFETY: `unit` is a whole unit.
                out[index] = cast(unsafe { unpack(s, codec, unit.as_ptr(), index, table) });
            });
        }
        return;
    }
    let lines = lines.as_chunks::<LINE>().0;
    for (line, out) in lines
        .iter()
        .zip(out.chunks_exact_mut(codec.operands_per_line()))
    {
        for index in 0..codec.operands_per_line() {
            // SAFETY: `line` is a whole line.
            out[index] = cast(unsafe { unpack(s, codec, line.as_ptr(), index, table) });
        }
    }
}

/// For weights whose groups run on between rows, where each lane's group changes within a chunk of
/// 64 unpacked levels. Keeps the levels before (side 0) or after (side 1) that, and zeroes the
/// rest.
#[inline(always)]
pub fn keep_side(lines: &mut [Line], leads: [usize; LANES], side: usize) {
    let positions: [u8; LINE] = std::array::from_fn(|byte| (leads[byte / 4] + byte % 4) as u8);
    let lines = bytemuck::cast_slice_mut::<_, [u8; LINE]>(lines);
    for (index, line) in lines.iter_mut().enumerate() {
        for (level, position) in line.iter_mut().zip(positions) {
            let is_kept = (position + index as u8 % 16 * 4) / 64 == side as u8;
            *level = if is_kept { *level } else { 128 };
        }
    }
}

/// # Safety
///
/// `address` must be readable for sixteen values.
#[inline(always)]
pub unsafe fn load_floats<S: Simd, const C: usize>(
    s: S,
    float: Float,
    address: [*const u8; C],
    offset: usize,
) -> [S::V; C] {
    let mut vectors = [s.splat(0.0); C];
    for c in 0..C {
        // SAFETY: the caller's promise.
        vectors[c] = unsafe {
            let address = address[c].add(offset);
            match float {
                Float::F32 => read(address),
                Float::F16 => s.widen_f16(read(address)),
                Float::Bf16 => s.shift_left(s.widen_halves(read(address)), 16),
                Float::E8m0 => s.shift_left(s.widen_bytes(read(address)), 23),
                Float::E4m3 => s.mul(s.widen_fp8(read(address)), s.splat(256.0)),
            }
        };
    }
    vectors
}
