//! 4-bit codebooks in groups: our own, with searched scales, and nf4.

use ops::{Float, Weight};

use super::{ROUNDER, abs_max};
use crate::formats::NF4;

pub const GROUP_SIZE: usize = 64;
/// Fitted to bell-shaped weights with slightly heavy tails, by Lloyd's algorithm together with the
/// search in `to_int4`. A group's scale takes the sign of its largest weight, so only the positive
/// end must reach far. The levels are even, to fit the seven bits that AVX2 multiplies fastest.
pub const INT4_LEVELS: [i8; 16] = [
    -108, -82, -62, -46, -34, -22, -10, 0, 10, 20, 30, 42, 56, 72, 94, 126,
];
/// The levels to which the search tries to map a group's largest weight.
const INT4_PEAKS: [f32; 3] = [114.0, 126.0, 138.0];

/// As bitsandbytes does it: each group's largest magnitude is its scale.
pub fn to_nf4(row: &[f32], _absmax: f32, weight: &mut Weight) {
    for group in row.chunks(GROUP_SIZE) {
        let scale = abs_max(group).max(1e-30);
        // Counting the midpoints below a value has no branches, so it vectorizes.
        let nearest_code = |value: f32| {
            (1..16)
                .map(|code| u8::from(2.0 * value > NF4[code - 1] + NF4[code]))
                .sum::<u8>()
        };
        weight
            .codes
            .extend(group.iter().map(|value| nearest_code(value / scale)));
        weight.scales.push(scale);
    }
}

/// The nearest int4 code and its level for each value from -256 to 256, indexed by the value's
/// floor plus 256.
struct NearestTable {
    codes: [u8; 512],
    levels: [f32; 512],
}

const NEAREST: NearestTable = {
    let mut codes = [0; 512];
    let mut levels = [0.0; 512];
    let mut index = 0;
    let mut code = 0;
    while index < 512 {
        let doubled_value = 2 * (index as i32 - 256) + 1;
        if code < 15 && doubled_value > INT4_LEVELS[code] as i32 + INT4_LEVELS[code + 1] as i32 {
            code += 1;
        }
        codes[index] = code as u8;
        levels[index] = INT4_LEVELS[code] as f32;
        index += 1;
    }
    NearestTable { codes, levels }
};

/// Tries each of `INT4_PEAKS` on a group, fits a least-squares scale to each, and keeps the one
/// with the least error.
pub fn to_int4(row: &[f32], _absmax: f32, weight: &mut Weight) {
    for group in row.chunks(GROUP_SIZE) {
        let mut values = [0.0; GROUP_SIZE];
        values[..group.len()].copy_from_slice(group);
        let absmax = abs_max(&values).max(1e-30);
        // A fold vectorizes, where `contains` would stop early.
        let is_positive = values
            .iter()
            .fold(false, |found, &value| found | (value == absmax));
        let signed_absmax = if is_positive { absmax } else { -absmax };
        let table_indices = |peak: f32| {
            values.map(|value| {
                ((value * (peak / signed_absmax) - 0.5) + (ROUNDER + 256.0)).to_bits() as u16 % 512
            })
        };
        let mut best_gain = 0.0;
        let mut best_scale = 0.0;
        let mut best_peak = INT4_PEAKS[0];
        for peak in INT4_PEAKS {
            let levels = table_indices(peak).map(|index| NEAREST.levels[usize::from(index % 512)]);
            let correlation = dot(&levels, &values);
            let squared_norm = dot(&levels, &levels);
            if correlation * correlation / squared_norm > best_gain {
                best_gain = correlation * correlation / squared_norm;
                best_scale = correlation / squared_norm;
                best_peak = peak;
            }
        }
        weight.codes.extend(
            table_indices(best_peak)[..group.len()]
                .iter()
                .map(|&index| NEAREST.codes[usize::from(index % 512)]),
        );
        weight
            .scales
            .push(Float::F16.round((best_scale * 126.0).clamp(-65504.0, 65504.0)));
    }
}

fn dot(a: &[f32; GROUP_SIZE], b: &[f32; GROUP_SIZE]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum()
}
