//! Weights with scales in two levels, at the size that they have in a file.
//!
//! A *record* is one superblock of a strip. It has lines of the groups' scales, the superblock's
//! offset and scale in f16, and then lines of codes. That is the order in which they are read, which
//! the hardware's prefetcher needs. A [`SuperblockCodec`] says how codes become operands, and the
//! kernels do the rest alike for all types.

mod codebook;
mod grid;
mod integers;
mod scales;
mod ternary;
mod unpacked;

use bytemuck::cast;
pub use codebook::Codebook;
pub use grid::Grid;
pub use integers::Integers;
use ops::{Superblock, Weight};
pub use scales::Scales;
pub use ternary::Base3;
pub use unpacked::{Unpack, Unpacked, unpack, unpack_row};

use super::bit_fields::UNIT_INPUTS;
use crate::simd::{LANES, LINE, Simd};

pub const UNITS: usize = Superblock::INPUTS / UNIT_INPUTS;
pub const OPERANDS: usize = Superblock::INPUTS / 4;

/// Each sixteen inputs are multiplied in this order. It lets a grid's points, which are looked up
/// into halves of a lane, stay where they are.
pub const INPUT_ORDER: [usize; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];

/// A lane's part of a record's codes. No type has more.
type Words = [u32; OPERANDS];

pub trait SuperblockCodec {
    const TYPE: Superblock;
    /// The operand that stands for zero, and the largest.
    const ZERO: u8;
    const MAX: u8;
    const CODE_LINES: usize;
    const CODES_START: usize = record_bytes(Self::TYPE) - Self::CODE_LINES * LINE;
    /// Whether the groups' scales lie among the codes.
    const HIDES_SCALES: bool = false;

    /// `scales` is the first word of the packed scales.
    fn pack(codes: &[u8; Superblock::INPUTS], scales: u32, words: &mut Words);

    /// Gives `take` each operand of a unit, with its index there.
    ///
    /// # Safety
    ///
    /// `codes` must be readable for [`Self::CODE_LINES`], and `unit` below [`UNITS`].
    unsafe fn unpack<S: Simd>(
        s: S,
        codes: *const u8,
        shared: S::V,
        unit: usize,
        take: impl FnMut(usize, S::V),
    );

    /// What all of a record's units need, or its hidden scales.
    ///
    /// # Safety
    ///
    /// As for `unpack`.
    #[inline(always)]
    unsafe fn shared<S: Simd>(s: S, _codes: *const u8) -> S::V {
        s.splat_bits(0)
    }
}

/// Evaluates `$body` with `$codec` as the [`SuperblockCodec`] of a type.
macro_rules! with_superblock {
    ($superblock:expr, |$codec:ident| $body:expr) => {
        with_superblock!(@each $superblock, $codec, $body,
            Q2K Integers, Q3K Integers, Q4K Integers, Q5K Integers, Q6K Integers, Tq2 Integers,
            Tq1 Base3, Iq4Xs Codebook,
            Iq3Xxs Grid, Iq3S Grid, Iq2Xxs Grid, Iq2Xs Grid, Iq2S Grid, Iq1S Grid, Iq1M Grid
        )
    };
    (@each $superblock:expr, $codec:ident, $body:expr, $($name:ident $kind:ident),+) => {
        match $superblock {
            $(ops::Superblock::$name => {
                type $codec = $crate::weights::superblock::$kind<{ ops::Superblock::$name as usize }>;
                $body
            })+
        }
    };
}
pub(crate) use with_superblock;

pub const fn record_bytes(superblock: Superblock) -> usize {
    LANES * superblock.bytes()
}

/// Four values to a word, in [`INPUT_ORDER`].
#[inline(always)]
pub fn in_input_order(values: &[u8; Superblock::INPUTS]) -> [u32; OPERANDS] {
    let mut ordered = [0; Superblock::INPUTS];
    for (ordered, run) in ordered
        .as_chunks_mut::<16>()
        .0
        .iter_mut()
        .zip(values.as_chunks::<16>().0)
    {
        for index in 0..16 {
            ordered[index] = run[INPUT_ORDER[index]];
        }
    }
    cast(ordered)
}

/// Packs up to sixteen rows.
pub fn pack_strip(superblock: Superblock, weight: &Weight, strip: &mut [u8]) {
    with_superblock!(superblock, |C| pack_records::<C>(weight, strip))
}

fn pack_records<C: SuperblockCodec>(weight: &Weight, strip: &mut [u8]) {
    let mut words = [0; OPERANDS];
    for (column, record) in strip.chunks_exact_mut(record_bytes(C::TYPE)).enumerate() {
        for lane in 0..weight.spec.outputs {
            let index = lane * weight.spec.superblocks() + column;
            let first_scales = scales::pack::<C>(weight, index, lane, record);
            C::pack(&weight.codes.as_chunks().0[index], first_scales, &mut words);
            for (line, word) in record[C::CODES_START..].chunks_exact_mut(LINE).zip(words) {
                line.as_chunks_mut().0[lane] = word.to_le_bytes();
            }
        }
    }
}
