//! Floating-point dtypes, and conversions to and from `f32`.

use half::f16;

/// A floating-point storage type. Bytes are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
    /// FP8 with four exponent bits, no infinities and a largest value of 448.
    E4m3,
    /// A power of two, as the scales of the MX formats are.
    E8m0,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4m3 | Self::E8m0 => 1,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::E4m3 => "fp8",
            Self::E8m0 => "e8m0",
        }
    }

    /// The value of the low bits of `bits`.
    #[inline(always)]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => f16::from_bits(bits as u16).to_f32_const(),
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::E4m3 => {
                let magnitude = match bits & 0x7f {
                    0x7f => f32::NAN,
                    small @ 0..8 => small as f32 / 512.0,
                    normal => f32::from_bits((normal << 20) + (120 << 23)),
                };
                f32::from_bits(magnitude.to_bits() | (bits & 0x80) << 24)
            }
            Self::E8m0 => match bits & 0xff {
                0 => f32::MIN_POSITIVE / 2.0,
                0xff => f32::NAN,
                exponent => f32::from_bits(exponent << 23),
            },
        }
    }

    /// The bits of the nearest value, ties to even. FP8 saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        let bits = value.to_bits();
        match self {
            Self::F32 => bits,
            Self::F16 => f16::from_f32_const(value).to_bits().into(),
            Self::Bf16 if value.is_nan() => 0x7fc0,
            Self::Bf16 => bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16,
            Self::E4m3 => {
                let magnitude = value.abs().min(448.0);
                let raw = magnitude.to_bits();
                let code = if magnitude < 1.0 / 64.0 {
                    // Next to 2^14 an f32 steps by 2^-9, as FP8's subnormals do.
                    (magnitude + 16384.0).to_bits() & 0xf
                } else {
                    ((raw + 0x7ffff + (raw >> 20 & 1)) >> 20) - (120 << 3)
                };
                code | (bits >> 24 & 0x80)
            }
            Self::E8m0 => ((value.abs().to_bits() + 0x3f_ffff) >> 23).min(0xfe),
        }
    }

    #[inline(always)]
    pub fn round(self, value: f32) -> f32 {
        self.decode(self.encode(value))
    }

    /// Decodes as many values as both slices hold.
    #[inline]
    pub fn decode_into(self, bytes: &[u8], values: &mut [f32]) {
        #[inline(always)]
        fn convert<const N: usize>(float: Float, bytes: &[u8], values: &mut [f32]) {
            for (value, stored) in values.iter_mut().zip(bytes.as_chunks::<N>().0) {
                let bits = stored
                    .iter()
                    .rev()
                    .fold(0, |bits, &byte| bits << 8 | u32::from(byte));
                *value = float.decode(bits);
            }
        }
        match self {
            Self::F32 => convert::<4>(Self::F32, bytes, values),
            Self::F16 => convert::<2>(Self::F16, bytes, values),
            Self::Bf16 => convert::<2>(Self::Bf16, bytes, values),
            Self::E4m3 => convert::<1>(Self::E4m3, bytes, values),
            Self::E8m0 => convert::<1>(Self::E8m0, bytes, values),
        }
    }

    /// Encodes as many values as both slices hold.
    #[inline(always)]
    pub fn encode_into(self, values: &[f32], bytes: &mut [u8]) {
        #[inline(always)]
        fn convert<const N: usize>(float: Float, values: &[f32], bytes: &mut [u8]) {
            for (stored, &value) in bytes.as_chunks_mut::<N>().0.iter_mut().zip(values) {
                stored.copy_from_slice(&float.encode(value).to_le_bytes()[..N]);
            }
        }
        match self {
            Self::F32 => convert::<4>(Self::F32, values, bytes),
            Self::F16 => convert::<2>(Self::F16, values, bytes),
            Self::Bf16 => convert::<2>(Self::Bf16, values, bytes),
            Self::E4m3 => convert::<1>(Self::E4m3, values, bytes),
            Self::E8m0 => convert::<1>(Self::E8m0, values, bytes),
        }
    }

    pub fn decode_all(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.bytes()];
        self.decode_into(bytes, &mut values);
        values
    }

    pub fn encode_all(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * self.bytes()];
        self.encode_into(values, &mut bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_rounds_to_the_nearest_code_and_saturates() {
        let fp8 = Float::E4m3;
        assert_eq!(
            [0x01, 0x08, 0x38, 0x7e, 0xb8].map(|code| fp8.decode(code)),
            [0.001953125, 0.015625, 1.0, 448.0, -1.0]
        );
        for code in 0..0x7e {
            let low = fp8.decode(code);
            let high = fp8.decode(code + 1);
            let middle = (low + high) / 2.0;
            assert_eq!(fp8.encode(-low), code | 0x80);
            assert_eq!(fp8.encode(middle), code + code % 2);
            assert_eq!(fp8.encode(middle.next_down()), code);
            assert_eq!(fp8.encode(middle.next_up()), code + 1);
        }
        assert_eq!(fp8.round(1e9), 448.0);
    }

    #[test]
    fn e8m0_holds_every_power_of_two() {
        for code in 0..0xff {
            let power = 2f64.powi(code as i32 - 127) as f32;
            assert_eq!(Float::E8m0.decode(code), power);
            assert_eq!(Float::E8m0.encode(power), code);
        }
    }

    #[test]
    fn bf16_agrees_with_the_half_crate() {
        for bits in (0..u32::MAX)
            .step_by(32_768 * 7)
            .flat_map(|bits| [bits, bits + 1])
        {
            let value = f32::from_bits(bits);
            if !value.is_nan() {
                assert_eq!(
                    Float::Bf16.encode(value),
                    u32::from(half::bf16::from_f32(value).to_bits())
                );
            }
        }
    }
}
