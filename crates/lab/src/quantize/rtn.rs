//! Round-to-nearest (RTN) quantization, and the choice of each group's scale and zero point.

use std::sync::Arc;

use ops::{Common, E2M1, Float, Form, Levels, Weight, WeightSpec, nearest};
use rayon::prelude::*;

/// The shares of a group's minimum and maximum that the clipping search tries.
const CLIP_RATIOS: [f32; 8] = [1.0, 0.97, 0.94, 0.9, 0.86, 0.81, 0.75, 0.68];
/// Where a search tries to put a group's largest weight among FP4's levels, whose last step is
/// wide.
const FP4_ABSMAX_LEVELS: [f32; 6] = [6.0, 6.6, 5.5, 5.0, 4.4, 4.0];

/// The scale and zero point of one 4-bit group.
#[derive(Clone, Copy)]
pub struct Int4Params {
    pub scale: f32,
    pub zero: f32,
}

impl Int4Params {
    const SYMMETRIC_ZERO: f32 = 8.0;

    /// The range must include zero.
    fn for_range(min: f32, max: f32, spec: WeightSpec) -> Self {
        if !spec.form.has_zeros() {
            let scale = storable((-min / 8.0).max(max / 7.0), spec.scale);
            return Self {
                scale,
                zero: Self::SYMMETRIC_ZERO,
            };
        }
        let scale = storable((max - min) / 15.0, spec.scale);
        Self {
            scale,
            zero: nearest(-min / scale).clamp(0.0, 15.0),
        }
    }

    pub fn min_max(values: &[f32], spec: WeightSpec) -> Self {
        Self::for_range(-extent(values, -1.0), extent(values, 1.0), spec)
    }

    /// Clips the minimum, and then the maximum, where that lowers the squared error weighted by
    /// each channel's `importance`.
    fn search_clipping(values: &[f32], importance: &[f32], spec: WeightSpec) -> Self {
        let min = -extent(values, -1.0);
        let max = extent(values, 1.0);
        let mut best = Self::for_range(min, max, spec);
        let mut best_error = f32::INFINITY;
        let mut improves = |min, max| {
            let params = Self::for_range(min, max, spec);
            let error = weighted_sum(values, importance, |value| {
                (value - params.round(value)).powi(2)
            });
            let is_better = error < best_error;
            if is_better {
                best = params;
                best_error = error;
            }
            is_better
        };
        let mut best_min = min;
        for ratio in CLIP_RATIOS {
            if improves(min * ratio, max) {
                best_min = min * ratio;
            }
        }
        for ratio in CLIP_RATIOS {
            improves(best_min, max * ratio);
        }
        best
    }

    /// Those of a quantized weight's group, counted row after row.
    #[inline]
    pub fn of_group(scales: &[f32], zeros: &[u8], group: usize) -> Self {
        let zero = zeros
            .get(group)
            .map_or(Self::SYMMETRIC_ZERO, |&zero| zero.into());
        Self {
            scale: scales[group],
            zero,
        }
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
        Float::E4m3 | Float::E8m0 => 1.0 / 512.0,
        Float::F32 | Float::Bf16 => 1e-30,
    }))
}

/// How far values reach from zero in one direction. Positive floats order as their bits do.
fn extent(values: &[f32], sign: f32) -> f32 {
    f32::from_bits(
        values
            .iter()
            .map(|value| (sign * value).to_bits() as i32)
            .fold(0, i32::max) as u32,
    )
}

pub fn absmax(values: &[f32]) -> f32 {
    extent(values, 1.0).max(extent(values, -1.0))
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
/// may clip their ends. `fused_absmax` is the largest magnitude in all the weights that other
/// engines fuse with this one.
pub fn quantize(
    values: &[f32],
    spec: WeightSpec,
    importance: Option<&[f32]>,
    fused_absmax: f32,
) -> Weight {
    let mut codes = vec![0; values.len()];
    let global_scale = fp4_global_scale(fused_absmax);
    let groups = values
        .par_chunks(spec.group)
        .zip(codes.par_chunks_mut(spec.group))
        .enumerate();
    let (scales, zeros): (Vec<f32>, Vec<u8>) = groups
        .map(|(index, (values, codes))| {
            let mut encode = |code: &dyn Fn(f32) -> u8| {
                for (slot, &value) in codes.iter_mut().zip(values) {
                    *slot = code(value);
                }
            };
            match spec.form {
                Form::Fp8 => {
                    let scale = storable(absmax(values) / 448.0, spec.scale);
                    encode(&|value| Float::E4m3.encode(value / scale) as u8);
                    (scale, 0)
                }
                Form::Codebook => {
                    let scale = fp4_scale(values, global_scale);
                    encode(&|value| fp4_code(value / (scale * global_scale)));
                    (scale, 0)
                }
                Form::Affine { bits: 4, .. } => {
                    let params = match importance {
                        Some(importance) => {
                            let start = index % spec.groups() * spec.group;
                            let importance = &importance[start..start + spec.group];
                            Int4Params::search_clipping(values, importance, spec)
                        }
                        None => Int4Params::min_max(values, spec),
                    };
                    encode(&|value| params.code(value) as u8);
                    (params.scale, params.zero as u8)
                }
                _ => {
                    let scale = storable(absmax(values) / 127.0, spec.scale);
                    encode(&|value| (Levels::INT8.round(value / scale) + 128.0) as u8);
                    (scale, 0)
                }
            }
        })
        .unzip();
    let levels = std::array::from_fn(|code| {
        E2M1[code % 8]
            * if code < 8 {
                global_scale
            } else {
                -global_scale
            }
    });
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

/// The file holds the reciprocal of this global scale, and a power of two survives that exactly. It
/// loses nothing, since the groups' scales are floats.
fn fp4_global_scale(absmax: f32) -> f32 {
    (absmax.max(1e-20) / (4.0 * 448.0)).log2().ceil().exp2()
}

/// The FP8 multiple of the global scale under which a group rounds best.
fn fp4_scale(values: &[f32], global_scale: f32) -> f32 {
    let absmax = absmax(values);
    let candidates = FP4_ABSMAX_LEVELS.map(|level| {
        let scale = storable(absmax / level / global_scale, Float::E4m3);
        let step = scale * global_scale;
        let squared_error = |value: &f32| (value - Levels::Fp4.round(value / step) * step).powi(2);
        (scale, values.iter().map(squared_error).sum::<f32>())
    });
    let (mut best_scale, mut best_error) = candidates[0];
    for (scale, error) in candidates {
        if error < best_error {
            best_scale = scale;
            best_error = error;
        }
    }
    best_scale
}

fn fp4_code(value: f32) -> u8 {
    let magnitude = Levels::Fp4.round(value).abs();
    let sign_bit = if value < 0.0 { 8 } else { 0 };
    E2M1.iter().filter(|&&level| level < magnitude).count() as u8 | sign_bit
}
