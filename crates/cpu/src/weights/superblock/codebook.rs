//! IQ4_XS, whose 4-bit codes name levels.

use bytemuck::cast;
use ops::Superblock;

use super::{SuperblockCodec, UNITS, Words, in_input_order};
use crate::simd::{LINE, Simd, repeat};
use crate::weights::bit_fields;

pub struct Codebook<const TYPE: usize>;

/// The operand for each code, as [`Simd::look_up`] takes it.
pub const fn operands(superblock: Superblock, zero: u8) -> [u8; LINE] {
    let mut table = [0; LINE];
    let mut index = 0;
    while index < LINE {
        table[index] = zero.wrapping_add_signed(superblock.integer_levels()[index % 16]);
        index += 1;
    }
    table
}

impl<const TYPE: usize> SuperblockCodec for Codebook<TYPE> {
    const TYPE: Superblock = Superblock::ALL[TYPE];
    const ZERO: u8 = 128;
    const MAX: u8 = u8::MAX;
    const CODE_LINES: usize = UNITS * 4;

    fn pack(codes: &[u8; Superblock::INPUTS], _: u32, words: &mut Words) {
        bit_fields::pack(4, &in_input_order(codes), words);
    }

    #[inline(always)]
    unsafe fn unpack<S: Simd>(
        s: S,
        codes: *const u8,
        _: S::V,
        unit: usize,
        mut take: impl FnMut(usize, S::V),
    ) {
        let table = cast(const { operands(Self::TYPE, Self::ZERO) });
        let lines = codes.wrapping_add(unit * 4 * LINE);
        repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
            // SAFETY: the unit's lines are within the codes.
            let indices = unsafe { bit_fields::unpack(s, 4, lines, index) };
            take(index, s.look_up(table, indices));
        });
    }
}
