//! The innermost loop, which adds products to a tile's sums as it prefetches.

use super::tile::ROWS;
use super::unpack::unpack;
use crate::simd::{CacheLevel, LINE, Simd, prefetch, read, repeat};
use crate::weights::Codec;
use crate::weights::bit_fields::UNIT_OPERANDS;

/// How far ahead of its loads a strip is prefetched.
const L1_PREFETCH_BYTES: usize = 1024;
/// For one row of 8-bit codes on AVX2, where it makes decoding 3% faster on Zen 3.
const SHORT_L1_PREFETCH_BYTES: usize = 640;

/// Where a product reads, and what it prefetches on the way. All of it advances as lines are
/// multiplied.
pub struct Streams<const C: usize> {
    pub codes: [*const u8; C],
    pub inputs: *const u8,
    pub input_stride: usize,
    pub prefetcher: Prefetch,
}

#[derive(Clone, Copy)]
pub struct Prefetch {
    /// Whether each strip is prefetched into L1, [`L1_PREFETCH_BYTES`] ahead.
    pub into_l1: bool,
    /// Part of the next block, which goes to L2 and advances by `step` bytes a line.
    pub next_block: *const u8,
    /// With `into_l1`, the distance from `next_block` to a second such stream.
    pub second_stream: usize,
    pub step: usize,
}

impl<const C: usize> Streams<C> {
    /// What goes with one line of a tile of `R` rows.
    #[inline(always)]
    fn prefetch<const R: usize>(&mut self, l1_distance: usize) {
        let Prefetch {
            into_l1,
            next_block,
            second_stream,
            step,
        } = self.prefetcher;
        if into_l1 {
            for c in 0..C {
                prefetch(self.codes[c].wrapping_add(l1_distance), CacheLevel::L1);
            }
        }
        if into_l1 && R > 1 {
            prefetch(next_block.wrapping_add(second_stream), CacheLevel::L2);
        }
        prefetch(next_block, CacheLevel::L2);
        self.prefetcher.next_block = next_block.wrapping_add(step);
    }
}

/// Adds the products of `lines` lines to `sums`.
///
/// # Safety
///
/// Each of `streams.codes` must be readable for `lines` lines, and each of `R` rows of
/// inputs for as many inputs.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const R: usize, const C: usize>(
    s: S,
    codec: Codec,
    table: S::V,
    streams: &mut Streams<C>,
    lines: usize,
    sums: &mut [[S::V; C]; R],
) {
    if codec.has_bit_fields() {
        // SAFETY: the caller's promise.
        return unsafe { accumulate_units(s, codec, streams, lines / codec.bits(), sums) };
    }
    let has_few_registers = S::WIDE_ROWS < ROWS;
    let l1_distance = if R == 1 && codec == Codec::Int8 && has_few_registers {
        SHORT_L1_PREFETCH_BYTES
    } else {
        L1_PREFETCH_BYTES
    };
    for _ in 0..lines {
        streams.prefetch::<R>(l1_distance);
        for index in 0..codec.operands_per_line() {
            let mut operands = [table; C];
            for c in 0..C {
                // SAFETY: the caller's promise.
                operands[c] = unsafe { unpack(s, codec, streams.codes[c], index, table) };
            }
            for r in 0..R {
                // SAFETY: the caller's promise.
                let input = s.splat(unsafe { read(streams.inputs.add(r * streams.input_stride)) });
                for c in 0..C {
                    sums[r][c] = match codec.operand() {
                        Codec::F32 => s.fma(operands[c], input, sums[r][c]),
                        Codec::Bf16 => s.dot_bf16(sums[r][c], operands[c], input),
                        Codec::Int16 => s.dot_words(sums[r][c], operands[c], input),
                        _ => s.dot_bytes(sums[r][c], operands[c], input),
                    };
                }
            }
            streams.inputs = streams.inputs.wrapping_add(4);
        }
        for c in 0..C {
            streams.codes[c] = streams.codes[c].wrapping_add(LINE);
        }
    }
}

/// The same for bit fields, whose codes are small enough to need no [`Simd::CODE_BIAS`].
///
/// # Safety
///
/// As for [`accumulate`], with the lines of `units` units.
#[inline(always)]
unsafe fn accumulate_units<S: Simd, const R: usize, const C: usize>(
    s: S,
    codec: Codec,
    streams: &mut Streams<C>,
    units: usize,
    sums: &mut [[S::V; C]; R],
) {
    // As many products as fit 16 bits.
    let run = UNIT_OPERANDS.min(128 >> codec.bits());
    for _ in 0..units {
        for line in 0..codec.bits() {
            streams.prefetch::<R>(L1_PREFETCH_BYTES + line * LINE);
        }
        for c in 0..C {
            let mut pairs = [s.splat_bits(0); R];
            repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                // SAFETY: the caller's promise.
                let operand = unsafe { unpack(s, codec, streams.codes[c], index, pairs[0]) };
                for r in 0..R {
                    // SAFETY: the caller's promise.
                    let input = unsafe { read(streams.inputs.add(r * streams.input_stride + 4 * index)) };
                    if !S::ADDS_IN_16_BITS {
                        sums[r][c] = s.dot_bytes(sums[r][c], operand, s.splat(input));
                        continue;
                    }
                    let products = s.dot_small_byte_pairs(operand, s.splat(input));
                    pairs[r] = s.in_register(s.add_halves(pairs[r], products));
                    if (index + 1).is_multiple_of(run) {
                        sums[r][c] = s.add_pairs(sums[r][c], pairs[r]);
                        pairs[r] = s.splat_bits(0);
                    }
                }
            });
            streams.codes[c] = streams.codes[c].wrapping_add(codec.bits() * LINE);
        }
        streams.inputs = streams.inputs.wrapping_add(4 * UNIT_OPERANDS);
    }
}
