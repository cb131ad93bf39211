//! How codes lie within a line, and which instruction multiplies them.

use ops::{Float, Superblock};

use crate::Level;
use crate::simd::{LANES, LINE};

/// What a lane's four bytes hold. `AAsB` is stored as `A`, and unpacked to `B` to be multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    F32,
    F16AsF32,
    Bf16AsF32,
    Fp8AsF32,
    Bf16,
    Fp8AsBf16,
    Int8,
    /// These six are [`super::bit_fields`]. `Binary`'s operands are twice its codes.
    Binary,
    Int2,
    Int3,
    Int4,
    Int5,
    Int6,
    /// Stored as `Int4` is, where a line's low nibbles are four inputs' codes and its high nibbles
    /// the next four's. A table gives the operands, and a chunk may have any number of lines.
    Int4AsInt8,
    Int16,
    /// Stored as `Int4` is. Each four bits of a 16-bit half make one operand, which has its inputs
    /// in [`INT16_INPUT_ORDER`].
    Int4AsInt16,
    /// See [`super::superblock`].
    Superblock(Superblock),
}

/// The order in which [`Codec::Int4AsInt16`] multiplies each eight inputs.
pub const INT16_INPUT_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
/// With these limits, a chunk of 64 products of 16-bit levels and inputs fits 32 bits.
pub const MAX_INT16_LEVEL: u16 = 4095;
pub const MAX_INT16_INPUT: f32 = 8191.0;

impl Codec {
    pub fn for_float(float: Float, level: Level) -> Self {
        let has_bf16 = level == Level::Avx512Bf16;
        match float {
            Float::F32 => Self::F32,
            Float::F16 => Self::F16AsF32,
            Float::Bf16 if has_bf16 => Self::Bf16,
            Float::Bf16 => Self::Bf16AsF32,
            Float::E4m3 if has_bf16 => Self::Fp8AsBf16,
            Float::E4m3 => Self::Fp8AsF32,
            Float::E8m0 => unreachable!("only scales are powers of two"),
        }
    }

    /// The codec of the vectors that a line unpacks into, which is also the type of the
    /// activations.
    #[inline(always)]
    pub const fn operand(self) -> Self {
        match self {
            Self::F32 | Self::F16AsF32 | Self::Bf16AsF32 | Self::Fp8AsF32 => Self::F32,
            Self::Bf16 | Self::Fp8AsBf16 => Self::Bf16,
            Self::Int16 | Self::Int4AsInt16 => Self::Int16,
            _ => Self::Int8,
        }
    }

    #[inline(always)]
    pub const fn is_integer(self) -> bool {
        matches!(self.operand(), Self::Int8 | Self::Int16)
    }

    /// The width of a stored code. A superblock has no single one.
    #[inline(always)]
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16AsF32 | Self::Bf16AsF32 | Self::Bf16 | Self::Int16 => 16,
            Self::Fp8AsF32 | Self::Fp8AsBf16 | Self::Int8 => 8,
            Self::Binary => 1,
            Self::Int2 => 2,
            Self::Int3 => 3,
            Self::Int4 | Self::Int4AsInt8 | Self::Int4AsInt16 => 4,
            Self::Int5 => 5,
            Self::Int6 => 6,
            Self::Superblock(_) => unreachable!(),
        }
    }

    #[inline(always)]
    pub const fn has_bit_fields(self) -> bool {
        matches!(
            self,
            Self::Binary | Self::Int2 | Self::Int3 | Self::Int4 | Self::Int5 | Self::Int6
        )
    }

    /// This and `operands_per_line` are for widths that divide 32.
    #[inline(always)]
    pub const fn inputs_per_line(self) -> usize {
        32 / self.bits()
    }

    #[inline(always)]
    pub const fn operands_per_line(self) -> usize {
        self.inputs_per_line() / self.operand().inputs_per_line()
    }

    /// What products must be multiplied by, to undo a shortcut in unpacking.
    pub const fn unpack_scale(self) -> f32 {
        match self {
            Self::Fp8AsF32 => 256.0,
            Self::Superblock(superblock) => superblock.step(),
            _ => 1.0,
        }
    }

    /// Where in a line one of a lane's four bytes lies, so that unpacking leaves every value in its
    /// lane.
    #[inline(always)]
    pub const fn byte_offset(self, lane: usize, byte: usize) -> usize {
        match self {
            Self::F16AsF32 => byte / 2 * 32 + lane * 2 + byte % 2,
            Self::Fp8AsF32 => byte * 16 + lane,
            Self::Fp8AsBf16 => lane / 4 * 16 + byte / 2 * 8 + lane % 4 * 2 + byte % 2,
            _ => lane * 4 + byte,
        }
    }

    /// Spreads one lane's bytes over a strip.
    #[inline(always)]
    pub fn write_lane(self, strip: &mut [u8], lane: usize, bytes: &[u8]) {
        let pairs = strip
            .as_chunks_mut::<LINE>()
            .0
            .iter_mut()
            .zip(bytes.as_chunks::<4>().0);
        let lane = lane % LANES;
        if matches!(self, Self::F16AsF32 | Self::Fp8AsF32 | Self::Fp8AsBf16) {
            let offsets = [0, 1, 2, 3].map(|byte| self.byte_offset(lane, byte) % LINE);
            for (line, word) in pairs {
                for byte in 0..4 {
                    line[offsets[byte]] = word[byte];
                }
            }
        } else {
            for (line, word) in pairs {
                line.as_chunks_mut().0[lane] = *word;
            }
        }
    }

    /// Gathers them again.
    #[inline(always)]
    pub fn read_lane(self, strip: &[u8], lane: usize, bytes: &mut [u8]) {
        let pairs = strip
            .as_chunks::<LINE>()
            .0
            .iter()
            .zip(bytes.as_chunks_mut::<4>().0);
        let lane = lane % LANES;
        if matches!(self, Self::F16AsF32 | Self::Fp8AsF32 | Self::Fp8AsBf16) {
            let offsets = [0, 1, 2, 3].map(|byte| self.byte_offset(lane, byte) % LINE);
            for (line, word) in pairs {
                *word = offsets.map(|offset| line[offset]);
            }
        } else {
            for (line, word) in pairs {
                *word = line.as_chunks().0[lane];
            }
        }
    }
}
