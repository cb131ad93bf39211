//! Norms, sums and RoPE, on one row at a time. These inline into a kernel and take its instruction
//! set.

use ops::{Norm, NormKind, RopeStyle};

use crate::Cpu;
use crate::simd::{LANES, Simd};

/// The sum of `(value - mean)` to the first or second power, in an order that depends only on the
/// length.
#[inline(always)]
pub fn moment<S: Simd>(s: S, values: &[f32], mean: f32, squared: bool) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = s.splat(0.0);
    for vector in vectors {
        let v = s.sub(s.load(vector), s.splat(mean));
        sums = if squared {
            s.fma(v, v, sums)
        } else {
            s.add(v, sums)
        };
    }
    let mut sum = s.reduce_sum(sums);
    for value in rest {
        sum += if squared {
            (value - mean).powi(2)
        } else {
            value - mean
        };
    }
    sum
}

/// RMSNorm or LayerNorm, in place.
#[inline(always)]
pub fn normalize<S: Simd>(s: S, norm: &Norm<Cpu>, values: &mut [f32]) {
    let len = values.len() as f32;
    let mean = if norm.kind == NormKind::Layer {
        moment(s, values, 0.0, false) / len
    } else {
        0.0
    };
    let inverse_deviation = 1.0 / (moment(s, values, mean, true) / len + norm.epsilon).sqrt();
    let weight_offset = if norm.kind == NormKind::GemmaRms {
        1.0
    } else {
        0.0
    };
    for (value, weight) in values.iter_mut().zip(&norm.weight) {
        *value = (*value - mean) * inverse_deviation * (weight + weight_offset);
    }
    if let Some(bias) = &norm.bias {
        add(values, bias, 1.0);
    }
}

/// `values += weight * update`.
#[inline(always)]
pub fn add(values: &mut [f32], update: &[f32], weight: f32) {
    for (value, update) in values.iter_mut().zip(update) {
        *value += weight * update;
    }
}

/// Rotates a head by `n` cosines followed by `n` sines. A `direction` of -1 undoes that.
#[inline(always)]
pub fn apply_rope(head: &mut [f32], cos_sin: &[f32], style: RopeStyle, direction: f32) {
    let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
    let angles = cosines.iter().zip(sines);
    match style {
        RopeStyle::Neox => {
            let (firsts, seconds) = head.split_at_mut(cosines.len());
            for ((x, y), (&cos, &sin)) in firsts.iter_mut().zip(seconds).zip(angles) {
                rotate(x, y, cos, direction * sin);
            }
        }
        RopeStyle::TrailingInterleaved => {
            let first = head.len() - cos_sin.len();
            for ([x, y], (&cos, &sin)) in head[first..].as_chunks_mut().0.iter_mut().zip(angles) {
                rotate(x, y, cos, direction * sin);
            }
        }
    }
}

#[inline(always)]
fn rotate(x: &mut f32, y: &mut f32, cos: f32, sin: f32) {
    (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
}
