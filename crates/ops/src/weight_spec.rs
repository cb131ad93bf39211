//! The shape of a weight and its quantization scheme, whatever format it was stored in.

use crate::{Float, Superblock};

/// How codes become numbers. Every stored format maps onto one of these; kernels know nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Dense(Float),
    /// `(code - zero) * scale`, plus a float offset a group if `offset`. Codes are unsigned, of 2
    /// to 6 bits or of 8.
    Affine {
        bits: u8,
        zero: ZeroPoint,
        offset: bool,
    },
    /// `scale` for a set bit, and `-scale` for a clear one.
    Binary,
    /// `levels[code] * scale`, with 4-bit codes.
    Codebook,
    /// `e4m3(code) * scale`.
    Fp8,
}

/// The zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ZeroPoint {
    Fixed(u8),
    PerGroup,
}

impl Form {
    /// Signed integers, stored with half their range added.
    pub const fn symmetric(bits: u8) -> Self {
        Self::Affine {
            bits,
            zero: ZeroPoint::Fixed(1 << (bits - 1)),
            offset: false,
        }
    }

    /// Integers with a zero point for each group.
    pub const fn with_zeros(bits: u8) -> Self {
        Self::Affine {
            bits,
            zero: ZeroPoint::PerGroup,
            offset: false,
        }
    }

    /// Unsigned integers, with a float offset for each group.
    pub const fn with_offsets(bits: u8) -> Self {
        Self::Affine {
            bits,
            zero: ZeroPoint::Fixed(0),
            offset: true,
        }
    }

    pub const fn bits(self) -> usize {
        match self {
            Self::Dense(float) => float.bytes() * 8,
            Self::Affine { bits, .. } => bits as usize,
            Self::Binary => 1,
            Self::Codebook => 4,
            Self::Fp8 => 8,
        }
    }

    pub const fn has_zeros(self) -> bool {
        matches!(
            self,
            Self::Affine {
                zero: ZeroPoint::PerGroup,
                ..
            }
        )
    }

    pub const fn has_offsets(self) -> bool {
        matches!(self, Self::Affine { offset: true, .. })
    }
}

/// A [`crate::Weight`] without its data: all that a plan or a dummy load needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightSpec {
    pub outputs: usize,
    pub inputs: usize,
    pub form: Form,
    /// The group size: consecutive inputs that share a scale. The last group may be short.
    pub group: usize,
    /// The dtype of scales and offsets.
    pub scale: Float,
    /// If scales have two levels, the type that sets the form, the group size and the storage.
    /// `scale` is then the dtype of the upper level.
    pub superblock: Option<Superblock>,
    /// Whether groups run on from one row into the next, as bitsandbytes' blocks do, so that a row
    /// may begin within one. Only for a codebook in groups of 64.
    pub runs_on: bool,
    /// Whether a codebook is worth multiplying in more than 8 bits, at half the speed.
    pub precise: bool,
    /// Whether it has a [`crate::Common::order`].
    pub permuted: bool,
    /// Whether it has a [`crate::Common::input_scale`].
    pub input_scaled: bool,
}

impl WeightSpec {
    pub fn dense(outputs: usize, inputs: usize, float: Float) -> Self {
        Self::quantized(outputs, inputs, Form::Dense(float), inputs, Float::F32)
    }

    pub fn quantized(
        outputs: usize,
        inputs: usize,
        form: Form,
        group: usize,
        scale: Float,
    ) -> Self {
        Self {
            outputs,
            inputs,
            form,
            group: group.min(inputs),
            scale,
            superblock: None,
            runs_on: false,
            precise: false,
            permuted: false,
            input_scaled: false,
        }
    }

    /// `inputs` must be a multiple of [`Superblock::INPUTS`].
    pub fn in_superblocks(outputs: usize, inputs: usize, superblock: Superblock) -> Self {
        assert!(inputs.is_multiple_of(Superblock::INPUTS));
        let form = superblock.form();
        Self {
            superblock: Some(superblock),
            ..Self::quantized(outputs, inputs, form, superblock.group(), Float::F16)
        }
    }

    /// Superblocks in one output's row.
    #[inline]
    pub fn superblocks(&self) -> usize {
        self.superblock
            .map_or(0, |_| self.inputs / Superblock::INPUTS)
    }

    /// Scales in one output's row.
    #[inline]
    pub fn groups(&self) -> usize {
        match self.form {
            Form::Dense(_) => 0,
            _ if self.runs_on => self.inputs.div_ceil(self.group) + 1,
            _ => self.inputs.div_ceil(self.group),
        }
    }

    /// The [`crate::Weight::lead`] of the row that comes `rows` after one with `lead`.
    pub fn lead_after(&self, lead: usize, rows: usize) -> usize {
        if self.runs_on {
            (lead + rows * self.inputs) % self.group
        } else {
            0
        }
    }

    /// Bytes of scale, zero and offset in one group.
    pub fn group_bytes(&self) -> usize {
        let mut bytes = self.scale.bytes();
        if self.form.has_offsets() {
            bytes += self.scale.bytes();
        }
        if self.form.has_zeros() {
            bytes += 1;
        }
        bytes
    }

    /// The size with no padding, which is the least that any device needs.
    pub fn bytes(&self) -> u64 {
        let code_bytes = (self.inputs * self.form.bits()).div_ceil(8);
        let row_bytes = match self.superblock {
            Some(superblock) => self.superblocks() * superblock.bytes(),
            None => code_bytes + self.groups() * self.group_bytes(),
        };
        let mut bytes = self.outputs * row_bytes;
        if self.permuted {
            bytes += self.inputs * size_of::<u32>();
        }
        if self.input_scaled {
            bytes += self.inputs * size_of::<f32>();
        }
        bytes as u64
    }
}
