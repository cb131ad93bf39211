//! Activation functions, on one vector.

use std::f32::consts::LOG2_E;

use ops::Activation;

use crate::simd::Simd;

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    // Both GELUs are x * sigmoid(an odd polynomial). That of the exact GELU is fitted to the
    // normal distribution.
    let coefficients: &[f32] = match activation {
        Activation::Identity => return x,
        Activation::Relu => return s.max(s.splat(0.0), x),
        Activation::ReluSquared => {
            let positive = s.max(s.splat(0.0), x);
            return s.mul(positive, positive);
        }
        Activation::Silu => return s.mul_sigmoid(x, x),
        Activation::Sigmoid => return s.mul_sigmoid(s.splat(1.0), x),
        Activation::Softplus => return softplus(s, x),
        Activation::SiluClamped { limit } => {
            let x = s.min(s.splat(limit), x);
            return s.mul_sigmoid(x, x);
        }
        Activation::SwigluStep { limit } => return s.min(s.splat(limit), s.mul_sigmoid(x, x)),
        Activation::SwigluOai { alpha, limit } => {
            let x = s.min(s.splat(limit), x);
            return s.mul_sigmoid(x, s.mul(x, s.splat(alpha)));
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
    let mut factor = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        factor = s.fma(factor, square, s.splat(coefficient));
    }
    s.mul_sigmoid(x, s.mul(x, factor))
}

/// What a gated MLP makes of `up` before it multiplies that by the activated `gate`.
#[inline(always)]
pub fn activate_up<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    match activation {
        Activation::SwigluOai { limit, .. } => s.add(clamp(s, x, limit), s.splat(1.0)),
        Activation::SiluClamped { limit } | Activation::SwigluStep { limit } => clamp(s, x, limit),
        _ => x,
    }
}

#[inline(always)]
pub fn clamp<S: Simd>(s: S, x: S::V, limit: f32) -> S::V {
    s.max(s.splat(-limit), s.min(s.splat(limit), x))
}

/// `e^x`, for `x` up to 88.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    s.exp2::<6>(s.mul(x, s.splat(LOG2_E)))
}

/// `ln(1 + e^x)`, which is `max(x, 0) + 2 atanh(t / (2 + t))` for `t = e^-|x|`.
#[inline(always)]
pub fn softplus<S: Simd>(s: S, x: S::V) -> S::V {
    let magnitude = s.and(x, s.splat_bits(0x7fff_ffff));
    let t = s.exp2::<6>(s.mul(magnitude, s.splat(-LOG2_E)));
    let ratio = s.div(t, s.add(t, s.splat(2.0)));
    let square = s.mul(ratio, ratio);
    let mut series = s.splat(2.0 / 13.0);
    for power in [11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = s.fma(series, square, s.splat(2.0 / power));
    }
    s.fma(series, ratio, s.max(s.splat(0.0), x))
}
