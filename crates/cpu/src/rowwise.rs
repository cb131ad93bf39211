//! Arithmetic on one row at a time. These inline into a kernel and take its instruction set.

use ops::{Activation, Norm, NormKind};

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
    let mut sum = s.sum(sums);
    for value in rest {
        sum += if squared {
            (value - mean).powi(2)
        } else {
            value - mean
        };
    }
    sum
}

#[inline(always)]
pub fn normalize<S: Simd>(s: S, norm: &Norm<Cpu>, values: &mut [f32]) {
    let len = values.len() as f32;
    let mean = if norm.kind == NormKind::Layer {
        moment(s, values, 0.0, false) / len
    } else {
        0.0
    };
    let factor = 1.0 / (moment(s, values, mean, true) / len + norm.epsilon).sqrt();
    let one = if norm.kind == NormKind::GemmaRms {
        1.0
    } else {
        0.0
    };
    for (value, weight) in values.iter_mut().zip(&norm.weight) {
        *value = (*value - mean) * factor * (weight + one);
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

/// Rotates the pairs `(i, i + n)` of a head by `n` cosines followed by `n` sines.
#[inline(always)]
pub fn rotate(head: &mut [f32], angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in firsts
        .iter_mut()
        .zip(seconds)
        .zip(cosines.iter().zip(sines))
    {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    // Both GELUs are x * logistic(an odd polynomial). The exact one's is fitted to the normal
    // distribution.
    let odd_powers: &[f32] = match activation {
        Activation::Relu => return s.max(s.splat(0.0), x),
        Activation::ReluSquared => {
            let positive = s.max(s.splat(0.0), x);
            return s.mul(positive, positive);
        }
        Activation::Silu => return s.logistic(x, x),
        Activation::Sigmoid => return s.logistic(s.splat(1.0), x),
        Activation::SwigluOai { alpha, limit } => {
            let x = s.min(s.splat(limit), x);
            return s.logistic(x, s.mul(x, s.splat(alpha)));
        }
        Activation::GeluTanh => &[0.071_354_816, 1.595_769_2],
        Activation::Gelu => &[
            2.244_45e-6,
            -6.122_554e-5,
            -2.497_46e-4,
            7.293_872e-2,
            1.595_654_7,
        ],
    };
    let square = s.mul(x, x);
    let mut factor = s.splat(odd_powers[0]);
    for &coefficient in &odd_powers[1..] {
        factor = s.fma(factor, square, s.splat(coefficient));
    }
    s.logistic(x, s.mul(x, factor))
}

/// What a gate makes of its second part.
#[inline(always)]
pub fn gated<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    match activation {
        Activation::SwigluOai { limit, .. } => s.add(
            s.max(s.splat(-limit), s.min(s.splat(limit), x)),
            s.splat(1.0),
        ),
        _ => x,
    }
}
