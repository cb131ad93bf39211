//! Codebooks such as NF4 and FP4, as integer lookup tables for the kernels.

use std::array::from_fn;
use std::ops::RangeInclusive;

use bytemuck::cast;

use super::codec::MAX_INT16_LEVEL;
use crate::simd::LINE;

/// The zero point of a codebook's 8-bit levels.
pub const INT8_ZERO_POINT: u8 = 128;

pub struct LookupTable {
    /// The integer that each 4-bit code stands for, repeated to fill a line.
    pub entries: [u8; LINE],
    /// The value of one integer step.
    pub scale: f32,
}

impl LookupTable {
    /// Exact for E2M1, and within 0.4% of the largest level for NF4.
    pub fn int8(levels: &[f32]) -> Self {
        let scale = best_scale(levels, 1..=127);
        let entry = |code: usize| (levels[code % 16] / scale).round() + f32::from(INT8_ZERO_POINT);
        Self {
            entries: from_fn(|code| entry(code) as u8),
            scale,
        }
    }

    pub fn int16(levels: &[f32]) -> Self {
        let scale = best_scale(levels, MAX_INT16_LEVEL - 127..=MAX_INT16_LEVEL);
        let entries: [i16; LINE / 2] = from_fn(|code| (levels[code % 16] / scale).round() as i16);
        Self {
            entries: cast(entries),
            scale,
        }
    }
}

/// The scale at which the levels round best, if the largest becomes one of `max_codes`. Of exact
/// scales it takes the largest, since small codes multiply faster on AVX2.
fn best_scale(levels: &[f32], max_codes: RangeInclusive<u16>) -> f32 {
    let absmax = levels
        .iter()
        .fold(f32::MIN_POSITIVE, |absmax, level| absmax.max(level.abs()));
    let squared_error = |scale: &f32| {
        let errors = levels
            .iter()
            .map(|level| level - (level / scale).round() * scale);
        errors.map(|error| error.powi(2)).sum::<f32>()
    };
    let scales = max_codes.map(|max_code| absmax / f32::from(max_code));
    let exact = scales
        .clone()
        .find(|scale| squared_error(scale) < (absmax * 1e-6).powi(2));
    exact
        .or_else(|| scales.min_by(|a, b| squared_error(a).total_cmp(&squared_error(b))))
        .unwrap_or(1.0)
}
