//! Activation functions, on one vector.

use ops::Activation;

use crate::simd::Simd;

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    // Both GELUs are x * sigmoid(an odd polynomial). That of the exact GELU is fitted to the
    // normal distribution.
    let coefficients: &[f32] = match activation {
        Activation::Relu => return s.max(s.splat(0.0), x),
        Activation::ReluSquared => {
            let positive = s.max(s.splat(0.0), x);
            return s.mul(positive, positive);
        }
        Activation::Silu => return s.mul_sigmoid(x, x),
        Activation::Sigmoid => return s.mul_sigmoid(s.splat(1.0), x),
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
        Activation::SwigluOai { limit, .. } => {
            let clamped = s.max(s.splat(-limit), s.min(s.splat(limit), x));
            s.add(clamped, s.splat(1.0))
        }
        _ => x,
    }
}
