//! TQ1_0. Each byte of a line is a fraction of 256, whose first five digits in base 3 are codes of
//! five operands.

use bytemuck::cast;
use ops::Superblock;

use super::{OPERANDS, SuperblockCodec, Words, in_input_order};
use crate::simd::{LINE, Simd, read, repeat};
use crate::weights::bit_fields::UNIT_OPERANDS;

const DIGITS: usize = 5;

/// Each operand's line, and what moves its digit to the front of both halves of a lane.
const PLACES: [(usize, u32); OPERANDS] = {
    let mut places = [(0, 0); OPERANDS];
    let mut index = 0;
    while index < OPERANDS {
        places[index] = (
            index / DIGITS,
            3u32.pow((index % DIGITS) as u32) * 0x0001_0001,
        );
        index += 1;
    }
    places
};

pub struct Base3<const TYPE: usize>;

impl<const TYPE: usize> SuperblockCodec for Base3<TYPE> {
    const TYPE: Superblock = Superblock::ALL[TYPE];
    const ZERO: u8 = 1;
    const MAX: u8 = 2;
    const CODE_LINES: usize = OPERANDS.div_ceil(DIGITS);

    fn pack(codes: &[u8; Superblock::INPUTS], _: u32, words: &mut Words) {
        for (operands, word) in in_input_order(codes).chunks(DIGITS).zip(words) {
            // No byte carries: the largest is 242.
            let digit = |digit: usize| operands.get(digit).copied().unwrap_or(0);
            let numbers: [u8; 4] = cast((0..DIGITS).fold(0, |sum, index| 3 * sum + digit(index)));
            *word = cast(numbers.map(|number| (u32::from(number) * 256).div_ceil(243) as u8));
        }
    }

    #[inline(always)]
    unsafe fn unpack<S: Simd>(
        s: S,
        codes: *const u8,
        _: S::V,
        unit: usize,
        mut take: impl FnMut(usize, S::V),
    ) {
        let three = s.splat_bits(0x0003_0003);
        repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
            let (line, power) = PLACES[(unit * UNIT_OPERANDS + index) % OPERANDS];
            // SAFETY: the line is within the codes.
            let line = unsafe { read(codes.add(line * LINE)) };
            let even = s.mul_halves_low(line, s.splat_bits(power << 8));
            let odd = s.mul_halves_low(s.bit_field(line, 0, 0xff00_ff00), s.splat_bits(power));
            let odd_digits = s.shift_left(s.mul_halves_high(odd, three), 8);
            take(index, s.or(s.mul_halves_high(even, three), odd_digits));
        });
    }
}
