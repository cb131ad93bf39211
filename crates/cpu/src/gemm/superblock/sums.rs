//! The arithmetic that the fused kernel and the panel share, so that both give the same bits.
//!
//! A *run* is the operands whose products are added before their group's scale is applied. With
//! VNNI that is a whole group, added in 32 bits and scaled as a float. Without, it is as many as
//! fit 16 bits, and the instruction that widens them applies the scale.

use std::ops::Range;

use crate::simd::Simd;
use crate::weights::superblock::SuperblockCodec;

/// A run of one operand, which is too large for `dot_small_byte_pairs`.
pub const FULL_RANGE: usize = 0;

/// All that the products need to know of a type.
#[derive(Clone)]
pub struct Shape {
    /// The operands in a run, or [`FULL_RANGE`].
    pub run: usize,
    pub group_operands: usize,
    /// The pairs of [`super::QuantizedInputs::sums`] that the offsets multiply.
    pub sums: Range<usize>,
}

impl Shape {
    pub const fn of<S: Simd, C: SuperblockCodec>() -> Self {
        let (group_operands, sums) = if C::TYPE.group() == 16 {
            (4, 0..8)
        } else {
            (8, 8..12)
        };
        let fitting = i16::MAX as usize / (2 * 127 * C::MAX as usize);
        if !S::ADDS_IN_16_BITS || fitting >= group_operands {
            Self {
                run: group_operands,
                group_operands,
                sums,
            }
        } else if fitting > 0 {
            Self {
                run: 1 << fitting.ilog2(),
                group_operands,
                sums,
            }
        } else {
            // `dot_byte_pairs` removes the zero point itself.
            Self {
                run: FULL_RANGE,
                group_operands,
                sums: 0..0,
            }
        }
    }
}

/// Whether an operand is the last of its run.
#[inline(always)]
pub const fn ends_run(run: usize, operand: usize) -> bool {
    run == FULL_RANGE || (operand + 1).is_multiple_of(run)
}

#[inline(always)]
pub fn add_product<S: Simd>(s: S, run: usize, products: S::V, operand: S::V, inputs: S::V) -> S::V {
    if !S::ADDS_IN_16_BITS {
        s.dot_bytes(products, operand, inputs)
    } else if run == FULL_RANGE {
        s.dot_byte_pairs(operand, inputs)
    } else {
        s.add_halves(products, s.dot_small_byte_pairs(operand, inputs))
    }
}

#[inline(always)]
pub fn add_run<S: Simd>(s: S, sum: S::V, products: S::V, group_scale: S::V) -> S::V {
    if S::ADDS_IN_16_BITS {
        s.dot_words(sum, products, group_scale)
    } else {
        s.fma(s.integers_to_floats(products), group_scale, sum)
    }
}

/// Adds a superblock to `total`, given the sum of its runs and that of its offsets' products.
#[inline(always)]
pub fn add_superblock<S: Simd>(
    s: S,
    total: S::V,
    [sum, offsets]: [S::V; 2],
    [scale, offset]: [S::V; 2],
    input_scale: f32,
) -> S::V {
    let sum = if S::ADDS_IN_16_BITS {
        s.mul(s.integers_to_floats(sum), scale)
    } else {
        sum
    };
    let sum = s.fma(s.integers_to_floats(offsets), offset, sum);
    s.fma(sum, s.splat(input_scale), total)
}
