//! Codes of one to six bits. A *unit* of 32 inputs fills as many lines as a code has bits, and
//! unpacks into eight operands.

use crate::simd::{LINE, Simd, read};

pub const UNIT_INPUTS: usize = 32;
pub const UNIT_OPERANDS: usize = UNIT_INPUTS / 4;

/// Some bits of an operand's codes, which lie at the same place in each byte of a line.
#[derive(Clone, Copy)]
struct Field {
    line: usize,
    /// Its lowest bit in the line's bytes, and in the codes.
    stored_at: u32,
    code_bit: u32,
    width: u32,
}

impl Field {
    const NONE: Self = Self::new(0, 0, 0, 0);

    const fn new(line: usize, stored_at: u32, code_bit: u32, width: u32) -> Self {
        Self {
            line,
            stored_at,
            code_bit,
            width,
        }
    }

    const fn code_mask(self) -> u32 {
        (((1 << self.width) - 1) << self.code_bit) * 0x0101_0101
    }
}

/// Most operands lie in one piece, and the others in the bits that those leave.
#[inline(always)]
const fn fields(bits: usize, operand: usize) -> [Field; 3] {
    const NONE: Field = Field::NONE;
    const fn whole(line: usize, slot: usize, bits: usize) -> [Field; 3] {
        [
            Field::new(line, (slot * bits) as u32, 0, bits as u32),
            NONE,
            NONE,
        ]
    }
    match (bits, operand) {
        (3, 6) => [Field::new(0, 6, 0, 2), Field::new(2, 6, 2, 1), NONE],
        (3, 7) => [Field::new(1, 6, 0, 2), Field::new(2, 7, 2, 1), NONE],
        (5, 5) => [Field::new(0, 5, 0, 3), Field::new(3, 5, 3, 2), NONE],
        (5, 6) => [Field::new(1, 5, 0, 3), Field::new(4, 5, 3, 2), NONE],
        (5, 7) => [
            Field::new(2, 5, 0, 3),
            Field::new(3, 7, 3, 1),
            Field::new(4, 7, 4, 1),
        ],
        (6, 3 | 7) => {
            let line = operand / 4 * 3;
            [
                Field::new(line, 6, 0, 2),
                Field::new(line + 1, 6, 2, 2),
                Field::new(line + 2, 6, 4, 2),
            ]
        }
        (6, _) => whole(operand - operand / 4, 0, bits),
        _ => whole(operand / (8 / bits), operand % (8 / bits), bits),
    }
}

/// Packs one lane's operands, of four codes each, into its words of each unit.
pub fn pack(bits: usize, operands: &[u32], words: &mut [u32]) {
    #[inline(always)]
    fn pack_units<const BITS: usize>(operands: &[u32], words: &mut [u32]) {
        let units = operands.as_chunks::<UNIT_OPERANDS>().0;
        for (operands, words) in units.iter().zip(words.as_chunks_mut::<BITS>().0) {
            *words = [0; BITS];
            for index in 0..UNIT_OPERANDS {
                for field in fields(BITS, index) {
                    let bits = (operands[index] & field.code_mask()) >> field.code_bit;
                    words[field.line] |= bits << field.stored_at;
                }
            }
        }
    }
    match bits {
        1 => pack_units::<1>(operands, words),
        2 => pack_units::<2>(operands, words),
        3 => pack_units::<3>(operands, words),
        4 => pack_units::<4>(operands, words),
        5 => pack_units::<5>(operands, words),
        _ => pack_units::<6>(operands, words),
    }
}

/// A lane's codes, from its words of a unit.
pub fn unpack_lane(bits: usize, words: &[u32]) -> [u8; UNIT_INPUTS] {
    let piece =
        |field: Field| words[field.line] >> field.stored_at << field.code_bit & field.code_mask();
    let operands: [u32; UNIT_OPERANDS] =
        std::array::from_fn(|operand| fields(bits, operand).map(piece).into_iter().sum());
    bytemuck::cast(operands)
}

/// One operand of all lanes.
///
/// # Safety
///
/// `unit` must be readable for `bits` lines.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(s: S, bits: usize, unit: *const u8, operand: usize) -> S::V {
    let mut codes = s.splat_bits(0);
    for field in fields(bits, operand) {
        // SAFETY: the caller's promise.
        let line = unsafe { read(unit.add(field.line * LINE)) };
        let shift = field.stored_at as i32 - field.code_bit as i32;
        codes = s.or(codes, s.bit_field(line, shift, field.code_mask()));
    }
    codes
}
