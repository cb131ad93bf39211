//! Queries, keys and values as integers, with a scale for each position and head.
//!
//! The limits here keep every sum of products within 32 bits, so a product is exact, and needs no
//! rescaling on the way.

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};
use ops::{BLOCK_TOKENS, MAX_HEAD_DIM};

use super::page::{KvCodec, PageLayout};
use crate::simd::{LANES, LINE, ROUNDER, Simd};
use crate::workers::Line;

/// Limits on a vector's integers, before rounding.
#[derive(Clone, Copy)]
struct Limits {
    largest: f32,
    /// The Euclidean norm. By Cauchy–Schwarz, a query's times a key's bounds their product.
    norm: f32,
}

const QUERY: Limits = Limits {
    largest: 32767.0,
    norm: 65000.0,
};
const INT16_KEY: Limits = Limits {
    largest: 32700.0,
    norm: 32700.0,
};
const INT16_VALUE: Limits = Limits {
    largest: 8191.0,
    norm: f32::MAX,
};
const INT8: Limits = Limits {
    largest: 127.0,
    norm: f32::MAX,
};

/// Smaller vectors are scaled as if they were this large, so that reciprocals stay finite.
const MIN_MAGNITUDE: f32 = 1e-20;
/// An int16 page has no room for scales. They are powers of two, and the lowest bits of a key's
/// first lines hold their exponents: the key's in each lane's low half, and the value's in the high.
const EXPONENT_BITS: usize = 8;

/// The scales of sixteen positions.
#[derive(Clone, Copy, Zeroable)]
pub struct Scales {
    pub keys: Line,
    pub values: Line,
}

impl PageLayout {
    /// Turns a query into 16-bit integers in place. Returns their scale, which is NaN if any number
    /// is.
    #[inline(always)]
    pub fn quantize_query<S: Simd>(&self, s: S, query: &mut [Line]) -> f32 {
        if self.codec == KvCodec::Int8AsInt16 {
            hadamard(s, query);
        }
        let scale = least_scale(s, query, QUERY);
        for index in 0..query.len() {
            let words = round(s, query[index], scale).map(|code| code as i16);
            cast_slice_mut(query)[index] = words;
        }
        scale
    }

    /// Writes one position of an integer page.
    #[inline(always)]
    pub fn write_quantized<S: Simd>(
        &self,
        s: S,
        page: &mut [u8],
        slot: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let mut padded = [Line::zeroed(); 2 * MAX_HEAD_DIM / LANES];
        let (key_lines, value_lines) = padded[..2 * self.lines].split_at_mut(self.lines);
        cast_slice_mut(key_lines)[..key.len()].copy_from_slice(key);
        cast_slice_mut(value_lines)[..value.len()].copy_from_slice(value);
        let mut buffer = [0; _];
        let bytes = self.position_bytes(&mut buffer);
        let value_scale;
        if self.codec == KvCodec::Int16 {
            let key_scale = next_power_of_two(least_scale(s, key_lines, INT16_KEY));
            value_scale = next_power_of_two(least_scale(s, value_lines, INT16_VALUE));
            embed_exponents(&mut key_lines[0], [key_scale, value_scale]);
            self.round_into(s, key_lines, key_scale, bytes);
        } else {
            hadamard(s, key_lines);
            let key_scale = least_scale(s, key_lines, INT8);
            value_scale = least_scale(s, value_lines, INT8);
            let scales = cast_slice_mut(&mut page[self.key_bytes..self.values_offset]);
            scales[slot] = key_scale;
            scales[BLOCK_TOKENS + slot] = value_scale;
            self.round_into(s, key_lines, key_scale, bytes);
        }
        self.write_key(page, slot, bytes);
        self.round_into(s, value_lines, value_scale, bytes);
        self.write_value(&mut page[self.values_offset..], slot, bytes);
    }

    #[inline(always)]
    fn round_into<S: Simd>(&self, s: S, lines: &[Line], scale: f32, bytes: &mut [u8]) {
        if self.codec == KvCodec::Int16 {
            for (bytes, &line) in bytes
                .as_chunks_mut::<{ 2 * LANES }>()
                .0
                .iter_mut()
                .zip(lines)
            {
                *bytes = cast(round(s, line, scale).map(|code| code as u16));
            }
        } else {
            for (bytes, &line) in bytes.as_chunks_mut().0.iter_mut().zip(lines) {
                *bytes = round(s, line, scale).map(|code| code as u8);
            }
        }
    }

    /// Copies one position's scales, if they are not part of its key.
    #[inline(always)]
    pub fn copy_scales(&self, source: &[u8], source_slot: usize, page: &mut [u8], slot: usize) {
        let range = self.key_bytes..self.values_offset;
        let sources = cast_slice::<_, [f32; BLOCK_TOKENS]>(&source[range.clone()]);
        let targets = cast_slice_mut::<_, [f32; BLOCK_TOKENS]>(&mut page[range]);
        for (target, source) in targets.iter_mut().zip(sources) {
            target[slot] = source[source_slot];
        }
    }

    /// The scales of one of a page's two strips. `page` need not go on to its values.
    #[inline(always)]
    pub fn read_scales<S: Simd>(&self, s: S, page: &[u8], strip: usize) -> Scales {
        let lines = cast_slice::<_, Line>(page);
        let keys;
        let values;
        if self.codec == KvCodec::Int16 {
            let mut exponents = s.splat_bits(0);
            let first = &lines[strip * self.key_bytes / 2 / LINE..][..EXPONENT_BITS];
            for bit in 0..EXPONENT_BITS {
                let bits = s.and(cast(first[bit]), s.splat_bits(0x1_0001));
                exponents = s.add_integers(exponents, s.shift_left(bits, bit as u32));
            }
            keys = s.shift_left(exponents, 23);
            values = s.shift_left(s.shift_right(exponents, 16), 23);
        } else {
            let scales = &lines[self.key_bytes / LINE + strip..];
            keys = cast(scales[0]);
            values = cast(scales[BLOCK_TOKENS / LANES]);
        }
        // An unwritten position has any bits, and its weight of zero must stay zero.
        let values = s.min(s.max(values, s.splat(0.0)), s.splat(f32::MAX));
        Scales {
            keys: cast(keys),
            values: cast(values),
        }
    }

    /// The scale that makes 16-bit integers of a partition's weights, from their largest and sum.
    #[inline(always)]
    pub fn weight_scale(&self, largest: f32, sum: f32) -> f32 {
        // Rounding adds at most 128 to the sum.
        const MAX_SUM: f32 = i32::MAX as f32 / INT16_VALUE.largest - 256.0;
        let scale = largest * (1.0 / i16::MAX as f32);
        if self.codec == KvCodec::Int16 {
            scale.max(sum * (1.0 / MAX_SUM))
        } else {
            scale
        }
    }
}

/// The least scale that keeps a vector's integers within `limits`, or NaN if any number is.
#[inline(always)]
fn least_scale<S: Simd>(s: S, lines: &[Line], limits: Limits) -> f32 {
    let mut magnitudes = s.splat(MIN_MAGNITUDE);
    for &line in lines {
        magnitudes = s.max(s.and(cast(line), s.splat_bits(0x7fff_ffff)), magnitudes);
    }
    let largest = s.reduce_max(magnitudes);
    if limits.norm == f32::MAX {
        return largest / limits.largest;
    }
    // Relative to the largest, so that no square overflows.
    let mut squares = s.splat(0.0);
    for &line in lines {
        let relative = s.mul(cast(line), s.splat(1.0 / largest));
        squares = s.fma(relative, relative, squares);
    }
    let by_norm = s.reduce_sum(squares).sqrt() / limits.norm;
    let by_largest = 1.0 / limits.largest;
    largest
        * if by_largest > by_norm {
            by_largest
        } else {
            by_norm
        }
}

#[inline(always)]
fn next_power_of_two(scale: f32) -> f32 {
    f32::from_bits((scale.to_bits() + 0x7f_ffff) & 0x7f80_0000)
}

/// The nearest multiples of `scale`, in the low bits of each lane.
#[inline(always)]
fn round<S: Simd>(s: S, line: Line, scale: f32) -> [u32; LANES] {
    cast(s.fma(cast(line), s.splat(1.0 / scale), s.splat(ROUNDER)))
}

/// Moves each of a key's first numbers to the nearest multiple of its scale that is odd or even, as
/// a bit of an exponent says.
#[inline(always)]
fn embed_exponents(first: &mut Line, scales: [f32; 2]) {
    let [key_scale, _] = scales;
    for (index, number) in first.0.iter_mut().enumerate() {
        let bit = (scales[index % 2].to_bits() >> (23 + index / 2) & 1) as f32;
        let pairs = (*number * (1.0 / key_scale) - bit) / 2.0;
        *number = ((pairs + ROUNDER - ROUNDER) * 2.0 + bit) * key_scale;
    }
}

/// The orthonormal Walsh–Hadamard transform, in blocks of the largest power of two that fits. On
/// queries and keys alike it changes no score, and it spreads a key's outliers over all its
/// dimensions (Ashkboos et al., arXiv:2404.00456).
#[inline(always)]
fn hadamard<S: Simd>(s: S, lines: &mut [Line]) {
    #[inline(always)]
    fn butterfly<const DISTANCE: usize>(x: [f32; LANES]) -> [f32; LANES] {
        let mut y = x;
        for lane in 0..LANES {
            let sign = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
            y[lane] = x[lane ^ DISTANCE] + sign * x[lane];
        }
        y
    }
    let block = 1 << lines.len().trailing_zeros();
    let factor = s.splat(((block * LANES) as f32).sqrt().recip());
    for line in lines.iter_mut() {
        let scaled = s.lanes(s.mul(cast(*line), factor));
        line.0 = butterfly::<8>(butterfly::<4>(butterfly::<2>(butterfly::<1>(scaled))));
    }
    for stage in 0..block.trailing_zeros() {
        for pair in lines.chunks_exact_mut(2 << stage) {
            let (lows, highs) = pair.split_at_mut(1 << stage);
            for (low, high) in lows.iter_mut().zip(highs) {
                let sum = s.add(cast(*low), cast(*high));
                *high = cast(s.sub(cast(*low), cast(*high)));
                *low = cast(sum);
            }
        }
    }
}
