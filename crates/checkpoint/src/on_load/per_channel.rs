//! 8-bit weights with one scale for each output.

use ops::{Float, Weight};

use super::ROUNDER;

pub fn to_int8(row: &[f32], absmax: f32, weight: &mut Weight) {
    let scale = absmax.max(1e-30) / 127.0;
    let factor = 1.0 / scale;
    weight.codes.extend(
        row.iter()
            .map(|value| (value * factor + (ROUNDER + 128.0)).to_bits() as u8),
    );
    weight.scales.push(scale);
}

pub fn to_fp8(row: &[f32], absmax: f32, weight: &mut Weight) {
    let scale = absmax.max(1e-30) / 448.0;
    weight.codes.extend(
        row.iter()
            .map(|value| Float::E4m3.encode(value / scale) as u8),
    );
    weight.scales.push(scale);
}
