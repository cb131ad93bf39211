//! Chooses each group's scale and zero, and rounds weights to the nearest code.

use std::sync::Arc;

use ops::{Common, E2M1, Float, Form, Levels, Weight, WeightSpec, nearest};
use rayon::prelude::*;

/// The shares of a group's range that a search tries to cover, in each direction.
const REACHES: [f32; 8] = [1.0, 0.97, 0.94, 0.9, 0.86, 0.81, 0.75, 0.68];
/// Where a search tries to put a group's largest weight among FP4's levels, whose last step is
/// wide.
const FP4_PEAKS: [f32; 6] = [6.0, 6.6, 5.5, 5.0, 4.4, 4.0];

/// The 4-bit grid of one group.
#[derive(Clone, Copy)]
pub struct Steps {
    pub scale: f32,
    pub zero: f32,
}

impl Steps {
    /// It always has a code for zero.
    fn covering(low: f32, high: f32, float: Float) -> Self {
        let scale = storable((high - low) / 15.0, float);
        Self {
            scale,
            zero: nearest(-low / scale).clamp(0.0, 15.0),
        }
    }

    pub fn of_range(values: &[f32], float: Float) -> Self {
        Self::covering(-furthest(values, -1.0), furthest(values, 1.0), float)
    }

    /// Gives up the ends of the range where that lowers the error, weighted by each input's
    /// `importance`.
    fn searched(values: &[f32], importance: &[f32], float: Float) -> Self {
        let mut ends = [-furthest(values, -1.0), furthest(values, 1.0)];
        let mut best = (f32::INFINITY, Self::of_range(values, float));
        for end in [0, 1] {
            let whole = ends[end];
            let mut tried = ends;
            for reach in REACHES {
                tried[end] = whole * reach;
                let steps = Self::covering(tried[0], tried[1], float);
                let error = weighted_sum(values, importance, |value| {
                    (value - steps.round(value)).powi(2)
                });
                if error < best.0 {
                    best = (error, steps);
                    ends = tried;
                }
            }
        }
        best.1
    }

    #[inline]
    pub fn code(self, value: f32) -> f32 {
        nearest((value * self.scale.recip() + self.zero).clamp(0.0, 15.0))
    }

    #[inline]
    pub fn round(self, value: f32) -> f32 {
        (self.code(value) - self.zero) * self.scale
    }
}

/// A scale as it is stored, which is never zero.
fn storable(scale: f32, float: Float) -> f32 {
    float.round(scale.max(match float {
        Float::F16 => 6e-8,
        Float::E4m3 => 1.0 / 512.0,
        Float::F32 | Float::Bf16 => 1e-30,
    }))
}

/// How far values reach from zero in one direction. Positive floats order as their bits do.
fn furthest(values: &[f32], sign: f32) -> f32 {
    f32::from_bits(
        values
            .iter()
            .map(|value| (sign * value).to_bits() as i32)
            .fold(0, i32::max) as u32,
    )
}

pub fn largest_magnitude(values: &[f32]) -> f32 {
    furthest(values, 1.0).max(furthest(values, -1.0))
}

/// In eight sums at once, so that it vectorizes.
#[inline]
pub fn weighted_sum(values: &[f32], weights: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (values, last_values) = values.as_chunks::<8>();
    let (weights, last_weights) = weights.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (values, weights) in values.iter().zip(weights) {
        sums = std::array::from_fn(|lane| sums[lane] + weights[lane] * term(values[lane]));
    }
    sums.into_iter()
        .chain(
            last_values
                .iter()
                .zip(last_weights)
                .map(|(&value, weight)| weight * term(value)),
        )
        .sum()
}

/// Rounds each value to its nearest code. With `importance` for each input, 4-bit integer groups
/// may clip their ends. `largest` is the largest magnitude in all the weights that other engines
/// fuse with this one.
pub fn quantize(
    values: &[f32],
    spec: WeightSpec,
    importance: Option<&[f32]>,
    largest: f32,
) -> Weight {
    let mut codes = vec![0; values.len()];
    let unit = fp4_unit(largest);
    let groups = values
        .par_chunks(spec.group)
        .zip(codes.par_chunks_mut(spec.group))
        .enumerate();
    let (scales, zeros): (Vec<f32>, Vec<u8>) = groups
        .map(|(index, (values, codes))| {
            let mut encode = |code: &dyn Fn(f32) -> u8| {
                codes
                    .iter_mut()
                    .zip(values)
                    .for_each(|(slot, &value)| *slot = code(value))
            };
            match spec.form {
                Form::Fp8 => {
                    let scale = storable(largest_magnitude(values) / 448.0, spec.scale);
                    encode(&|value| Float::E4m3.encode(value / scale) as u8);
                    (scale, 0)
                }
                Form::Codebook => {
                    let scale = fp4_scale(values, unit);
                    encode(&|value| fp4_code(value / (scale * unit)));
                    (scale, 0)
                }
                Form::Affine { bits: 4, .. } => {
                    let steps = match importance {
                        Some(all) => Steps::searched(
                            values,
                            &all[index % spec.groups() * spec.group..][..spec.group],
                            spec.scale,
                        ),
                        None => Steps::of_range(values, spec.scale),
                    };
                    encode(&|value| steps.code(value) as u8);
                    (steps.scale, steps.zero as u8)
                }
                _ => {
                    let scale = storable(largest_magnitude(values) / 127.0, spec.scale);
                    encode(&|value| (Levels::INT8.round(value / scale) + 128.0) as u8);
                    (scale, 0)
                }
            }
        })
        .unzip();
    let levels = std::array::from_fn(|code| E2M1[code % 8] * if code < 8 { unit } else { -unit });
    let common = Arc::new(Common {
        levels,
        ..Common::default()
    });
    Weight {
        zeros: if spec.form.has_zeros() {
            zeros
        } else {
            Vec::new()
        },
        common,
        ..Weight::new(spec, codes, scales)
    }
}

/// The file holds the reciprocal of a weight's unit, and a power of two survives that exactly. It
/// loses nothing, since the groups' scales are floats.
fn fp4_unit(largest: f32) -> f32 {
    (largest.max(1e-20) / (4.0 * 448.0)).log2().ceil().exp2()
}

/// The FP8 multiple of `unit` under which a group rounds best.
fn fp4_scale(values: &[f32], unit: f32) -> f32 {
    let largest = largest_magnitude(values);
    let tried = FP4_PEAKS.map(|peak| {
        let scale = storable(largest / peak / unit, Float::E4m3);
        let step = scale * unit;
        (
            values
                .iter()
                .map(|value| (value - Levels::Fp4.round(value / step) * step).powi(2))
                .sum::<f32>(),
            scale,
        )
    });
    tried
        .into_iter()
        .fold(
            tried[0],
            |best, next| if next.0 < best.0 { next } else { best },
        )
        .1
}

fn fp4_code(value: f32) -> u8 {
    let magnitude = Levels::Fp4.round(value).abs();
    E2M1.iter().filter(|&&level| level < magnitude).count() as u8 | u8::from(value < 0.0) << 3
}
