//! How a checkpoint says that a projection's inputs are rounded. Serving rounds them its own way,
//! which is finer; this is for scores that must hold on other engines too.

use crate::Float;

/// The magnitudes of FP4.
pub const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Debug, PartialEq)]
pub struct Rounding {
    pub levels: Levels,
    pub scaling: Scaling,
    /// Consecutive inputs that share a measured scale. Absent for all of a token's.
    pub group: Option<usize>,
    /// What each input is multiplied by while it is rounded.
    pub input_scale: Option<Vec<f32>>,
    /// Larger inputs stay exact, and count for no scale.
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
    Measured,
    Fixed {
        scale: f32,
        zero: f32,
    },
    /// Measured, and kept in FP8 after it is multiplied by this.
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

    /// The magnitude that a measured scale gives the largest value.
    fn reach(self) -> f32 {
        match self {
            Self::Integers { bits, .. } => f32::from(1u16 << (bits - 1)) - 0.5,
            Self::Fp8 => 448.0,
            Self::Fp4 => 6.0,
        }
    }

    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Integers { .. } => nearest(value.clamp(-self.reach() - 0.5, self.reach() - 0.5)),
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

impl Rounding {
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
        let limit = self.outliers.unwrap_or(f32::MAX);
        values
            .iter_mut()
            .zip(factors)
            .for_each(|(value, factor)| *value *= factor);
        for group in values.chunks_mut(self.group.unwrap_or(usize::MAX)) {
            let (scale, zero) = self.scale_and_zero(group, limit);
            for value in group {
                let rounded = (self.levels.round(*value / scale + zero) - zero) * scale;
                *value = if value.abs() < limit { rounded } else { *value };
            }
        }
        values
            .iter_mut()
            .zip(factors)
            .filter(|(_, factor)| **factor != 0.0)
            .for_each(|(value, factor)| *value /= factor);
    }

    #[inline(always)]
    fn scale_and_zero(&self, values: &[f32], limit: f32) -> (f32, f32) {
        // Positive floats order as their bits do, and integer reductions vectorize.
        let furthest = |sign: f32| {
            let bits = values.iter().map(|value| {
                if value.abs() < limit {
                    (sign * value).to_bits() as i32
                } else {
                    0
                }
            });
            f32::from_bits(bits.fold(0, i32::max) as u32)
        };
        let reach = self.levels.reach();
        let least = 1e-30;
        match (self.scaling, self.levels) {
            (Scaling::Fixed { scale, zero }, _) => (scale.max(least), zero),
            (
                Scaling::Measured,
                Levels::Integers {
                    symmetric: false, ..
                },
            ) => {
                let scale = ((furthest(1.0) + furthest(-1.0)) / (2.0 * reach)).max(least);
                (
                    scale,
                    self.levels.round(furthest(-1.0) / scale - reach - 0.5),
                )
            }
            (Scaling::Measured, _) => ((furthest(1.0).max(furthest(-1.0)) / reach).max(least), 0.0),
            (Scaling::InFp8(factor), _) => (
                (Float::E4m3.round(furthest(1.0).max(furthest(-1.0)) / reach * factor) / factor)
                    .max(least),
                0.0,
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded<const N: usize>(rounding: Rounding, mut values: [f32; N]) -> [f32; N] {
        rounding.apply(&mut values);
        values
    }

    #[test]
    fn inputs_round_as_declared() {
        let int8 = Rounding::per_token(Levels::INT8);
        assert_eq!(
            rounded(int8.clone(), [-255.0, 2.9, 0.9, 255.0]),
            [-256.0, 2.0, 0.0, 254.0]
        );
        let fixed = Rounding {
            scaling: Scaling::Fixed {
                scale: 0.5,
                zero: 100.0,
            },
            ..int8.clone()
        };
        assert_eq!(rounded(fixed, [20.0, -20.2]), [13.5, -20.0]);
        assert_eq!(
            rounded(
                Rounding {
                    outliers: Some(300.0),
                    ..int8.clone()
                },
                [900.1, 255.0, 2.9]
            ),
            [900.1, 254.0, 2.0]
        );
        assert_eq!(
            rounded(
                Rounding {
                    input_scale: Some(vec![1.0, 8.0]),
                    ..int8
                },
                [255.0, 0.3]
            ),
            [254.0, 0.25]
        );
        let skewed = Rounding::per_token(Levels::Integers {
            bits: 4,
            symmetric: false,
        });
        assert_eq!(rounded(skewed, [-1.0, 14.0, 6.4]), [-1.0, 14.0, 6.0]);
        let fp4 = Rounding {
            group: Some(4),
            scaling: Scaling::InFp8(2.0),
            ..Rounding::per_token(Levels::Fp4)
        };
        assert_eq!(
            rounded(fp4, [6.1, -2.5, 0.7, 5.0, 0.75, 0.1]),
            [6.0, -2.0, 0.5, 4.0, 0.75, 0.125]
        );
    }
}
