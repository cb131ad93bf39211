//! Simulated activation quantization (fake quantization), as a checkpoint declares it. Serving
//! quantizes activations more finely; this is for scores that must hold on other engines too.

use crate::Float;

/// The magnitudes of FP4.
pub const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Debug, PartialEq)]
pub struct ActivationQuant {
    pub levels: Levels,
    pub scaling: Scaling,
    /// Consecutive inputs that share a dynamic scale. `None` is one scale for each token.
    pub group: Option<usize>,
    /// What each input is multiplied by while it is rounded.
    pub input_scale: Option<Vec<f32>>,
    /// LLM.int8()'s outlier threshold: larger inputs stay exact, and count for no scale.
    pub outliers: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    Integers { bits: u8, symmetric: bool },
    Fp8,
    Fp4,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// Dynamic quantization.
    Measured,
    /// Static quantization.
    Fixed { scale: f32, zero: f32 },
    /// As in NVFP4: dynamic, and rounded to FP8 after it is multiplied by this global scale.
    InFp8(f32),
}

/// The nearest integer, ties to even, in a form that vectorizes on every x86-64. For magnitudes
/// below 2^22.
#[inline(always)]
pub fn nearest(value: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    (value + ROUNDER) - ROUNDER
}

impl Levels {
    pub const INT8: Self = Self::Integers {
        bits: 8,
        symmetric: true,
    };

    /// The magnitude that a dynamic scale gives the largest value.
    fn qmax(self) -> f32 {
        match self {
            Self::Integers { bits, .. } => f32::from(1u16 << (bits - 1)) - 0.5,
            Self::Fp8 => 448.0,
            Self::Fp4 => 6.0,
        }
    }

    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Integers { .. } => nearest(value.clamp(-self.qmax() - 0.5, self.qmax() - 0.5)),
            Self::Fp8 => Float::E4m3.round(value),
            Self::Fp4 => {
                let step = match value.abs() {
                    ..2.0 => 0.5,
                    ..4.0 => 1.0,
                    _ => 2.0,
                };
                nearest(value.clamp(-6.0, 6.0) / step) * step
            }
        }
    }
}

impl ActivationQuant {
    pub fn per_token(levels: Levels) -> Self {
        Self {
            levels,
            scaling: Scaling::Measured,
            group: None,
            input_scale: None,
            outliers: None,
        }
    }

    /// Replaces one token's inputs with the values that they round to.
    #[inline(always)]
    pub fn apply(&self, values: &mut [f32]) {
        let factors = self.input_scale.as_deref().unwrap_or_default();
        let outlier_threshold = self.outliers.unwrap_or(f32::MAX);
        for (value, factor) in values.iter_mut().zip(factors) {
            *value *= factor;
        }
        for group in values.chunks_mut(self.group.unwrap_or(usize::MAX)) {
            let (scale, zero) = self.scale_and_zero(group, outlier_threshold);
            for value in group {
                let rounded = (self.levels.round(*value / scale + zero) - zero) * scale;
                *value = if value.abs() < outlier_threshold {
                    rounded
                } else {
                    *value
                };
            }
        }
        for (value, &factor) in values.iter_mut().zip(factors) {
            if factor != 0.0 {
                *value /= factor;
            }
        }
    }

    #[inline(always)]
    fn scale_and_zero(&self, values: &[f32], outlier_threshold: f32) -> (f32, f32) {
        // Positive floats order as their bits do, and integer reductions vectorize.
        let max_magnitude = |sign: f32| {
            let bits = values.iter().map(|value| {
                if value.abs() < outlier_threshold {
                    (sign * value).to_bits() as i32
                } else {
                    0
                }
            });
            f32::from_bits(bits.fold(0, i32::max) as u32)
        };
        const MIN_SCALE: f32 = 1e-30;
        let qmax = self.levels.qmax();
        let is_asymmetric = matches!(
            self.levels,
            Levels::Integers {
                symmetric: false,
                ..
            }
        );
        match self.scaling {
            Scaling::Fixed { scale, zero } => (scale.max(MIN_SCALE), zero),
            Scaling::Measured if is_asymmetric => {
                let scale =
                    ((max_magnitude(1.0) + max_magnitude(-1.0)) / (2.0 * qmax)).max(MIN_SCALE);
                let zero = self.levels.round(max_magnitude(-1.0) / scale - qmax - 0.5);
                (scale, zero)
            }
            Scaling::Measured => {
                let absmax = max_magnitude(1.0).max(max_magnitude(-1.0));
                ((absmax / qmax).max(MIN_SCALE), 0.0)
            }
            Scaling::InFp8(global_scale) => {
                let absmax = max_magnitude(1.0).max(max_magnitude(-1.0));
                let scale = Float::E4m3.round(absmax / qmax * global_scale) / global_scale;
                (scale.max(MIN_SCALE), 0.0)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded<const N: usize>(rounding: ActivationQuant, mut values: [f32; N]) -> [f32; N] {
        rounding.apply(&mut values);
        values
    }

    #[test]
    fn inputs_round_as_declared() {
        let int8 = ActivationQuant::per_token(Levels::INT8);
        assert_eq!(
            rounded(int8.clone(), [-255.0, 2.9, 0.9, 255.0]),
            [-256.0, 2.0, 0.0, 254.0]
        );
        let fixed = ActivationQuant {
            scaling: Scaling::Fixed {
                scale: 0.5,
                zero: 100.0,
            },
            ..int8.clone()
        };
        assert_eq!(rounded(fixed, [20.0, -20.2]), [13.5, -20.0]);
        assert_eq!(
            rounded(
                ActivationQuant {
                    outliers: Some(300.0),
                    ..int8.clone()
                },
                [900.1, 255.0, 2.9]
            ),
            [900.1, 254.0, 2.0]
        );
        assert_eq!(
            rounded(
                ActivationQuant {
                    input_scale: Some(vec![1.0, 8.0]),
                    ..int8
                },
                [255.0, 0.3]
            ),
            [254.0, 0.25]
        );
        let skewed = ActivationQuant::per_token(Levels::Integers {
            bits: 4,
            symmetric: false,
        });
        assert_eq!(rounded(skewed, [-1.0, 14.0, 6.4]), [-1.0, 14.0, 6.0]);
        let fp4 = ActivationQuant {
            group: Some(4),
            scaling: Scaling::InFp8(2.0),
            ..ActivationQuant::per_token(Levels::Fp4)
        };
        assert_eq!(
            rounded(fp4, [6.1, -2.5, 0.7, 5.0, 0.75, 0.1]),
            [6.0, -2.0, 0.5, 4.0, 0.75, 0.125]
        );
    }
}
