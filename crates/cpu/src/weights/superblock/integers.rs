//! The K types and TQ2_0, whose codes are the operands.

use ops::{Form, Superblock, ZeroPoint};

use super::{SuperblockCodec, UNITS, Words, in_input_order};
use crate::simd::{LINE, Simd, repeat};
use crate::weights::bit_fields;

/// `TYPE` is an index of [`Superblock::ALL`], here and in the other codecs.
pub struct Integers<const TYPE: usize>;

impl<const TYPE: usize> Integers<TYPE> {
    const BITS: usize = Self::TYPE.form().bits();
}

impl<const TYPE: usize> SuperblockCodec for Integers<TYPE> {
    const TYPE: Superblock = Superblock::ALL[TYPE];
    const ZERO: u8 = match Self::TYPE.form() {
        Form::Affine {
            zero: ZeroPoint::Fixed(zero),
            ..
        } => zero,
        _ => unreachable!(),
    };
    const MAX: u8 = (1 << Self::BITS) - 1;
    const CODE_LINES: usize = UNITS * Self::BITS;

    fn pack(codes: &[u8; Superblock::INPUTS], _: u32, words: &mut Words) {
        bit_fields::pack(Self::BITS, &in_input_order(codes), words);
    }

    #[inline(always)]
    unsafe fn unpack<S: Simd>(
        s: S,
        codes: *const u8,
        _: S::V,
        unit: usize,
        mut take: impl FnMut(usize, S::V),
    ) {
        let lines = codes.wrapping_add(unit * Self::BITS * LINE);
        repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
            // SAFETY: the unit's lines are within the codes.
            take(index, unsafe { bit_fields::unpack(s, Self::BITS, lines, index) });
        });
    }
}
