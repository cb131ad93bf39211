//! Weight formats, as the GEMM kernels tell them apart.

use ops::{Float, Form, Superblock, WeightSpec, ZeroPoint};

use crate::params::{self, TILE_M, TILE_N};

/// Everything that the GEMM kernels are specialized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub(crate) form: Form,
    /// The quantization group size, or zero for per-channel scales.
    pub(crate) group: usize,
    pub(crate) scale: Float,
    pub(crate) superblock: Option<Superblock>,
    pub(crate) runs_on: bool,
    /// Whether every group begins at a multiple of eight inputs.
    pub(crate) is_aligned: bool,
}

impl Format {
    pub fn of(spec: &WeightSpec) -> Self {
        // f32 weights are stored as bf16, for the tensor cores.
        let form = if matches!(spec.form, Form::Dense(float) if float != Float::F16) {
            Form::Dense(Float::Bf16)
        } else {
            spec.form
        };
        // A superblock sets the group size, even if a row has only one.
        let has_groups = spec.groups() > 1 || spec.superblock.is_some();
        let group = if has_groups { spec.group } else { 0 };
        let is_aligned =
            group.is_multiple_of(8) && (!spec.runs_on || spec.inputs.is_multiple_of(8));
        Self {
            form,
            group,
            scale: spec.scale,
            superblock: spec.superblock,
            runs_on: spec.runs_on,
            is_aligned,
        }
    }

    /// The activation type that this crate's GEMM kernels use with it.
    pub(crate) fn input_type(self) -> u32 {
        if self.form == Form::Dense(Float::F16) {
            params::TYPE_F16
        } else {
            params::TYPE_BF16
        }
    }

    /// The activation type for a W8A8 GEMM in cuBLASLt, which needs per-channel scales.
    pub(crate) fn quantized_input_type(self) -> Option<u32> {
        if self.group != 0 {
            None
        } else if self.form == Form::Fp8 {
            Some(params::TYPE_FP8)
        } else if self.form == Form::symmetric(8) {
            Some(params::TYPE_I8)
        } else {
            None
        }
    }

    /// The inputs in a K tile.
    pub(crate) fn tile_inputs(self) -> usize {
        match self.form.bits() {
            ..8 => 128,
            bits => 512 / bits,
        }
    }

    /// `inputs`, rounded up to whole K tiles.
    pub(crate) fn padded(self, inputs: usize) -> usize {
        inputs.next_multiple_of(self.tile_inputs())
    }

    /// The bits of a code in a row's low plane, and in its high plane. Each is a power of two, or
    /// zero.
    pub(crate) fn plane_bits(self) -> [usize; 2] {
        let bits = self.form.bits();
        let low = 1 << bits.ilog2();
        [low, bits - low]
    }

    /// The width of a group's integer scale, and of its offset, if scales have two levels. Six bits
    /// take a byte, which adds at most 4% to a weight and saves unpacking them. The ternary types'
    /// only integer is 1, so they have one level.
    pub(crate) fn integer_bits(self) -> Option<usize> {
        let superblock = self
            .superblock
            .filter(|superblock| superblock.groups() > 1)?;
        let fits_one_byte = self.form.has_offsets() && *superblock.scales().end() < 16;
        Some(if fits_one_byte { 4 } else { 8 })
    }

    /// As many as let two blocks share an A100's multiprocessor.
    fn stages(self) -> u32 {
        match self.form.bits() {
            ..6 => 3,
            6 => 2,
            _ => 4,
        }
    }

    pub(crate) fn tile_shared_bytes(self) -> u32 {
        let inputs = self.tile_inputs() as u32;
        let code_bytes = inputs * self.form.bits() as u32 / 8;
        self.stages() * (code_bytes * TILE_N + 2 * inputs * TILE_M + 128)
    }

    pub(crate) fn defines(self) -> Vec<(&'static str, u32)> {
        let (form, zero) = match self.form {
            Form::Dense(_) => (params::FORM_DENSE, 0),
            Form::Affine {
                zero: ZeroPoint::Fixed(zero),
                ..
            } => (params::FORM_AFFINE, zero.into()),
            Form::Affine { .. } => (params::FORM_AFFINE, params::ZERO_PER_GROUP),
            Form::Binary => (params::FORM_BINARY, 0),
            Form::Codebook => (params::FORM_CODEBOOK, 0),
            Form::Fp8 => (params::FORM_FP8, 0),
        };
        vec![
            ("FORM", form),
            ("BITS", self.form.bits() as u32),
            ("HIGH_BITS", self.plane_bits()[1] as u32),
            ("INPUT", self.input_type()),
            ("GROUP", self.group as u32),
            ("SCALE", params::dtype_of(self.scale)),
            ("ZERO", zero),
            ("OFFSET", self.form.has_offsets().into()),
            ("INTEGER_BITS", self.integer_bits().unwrap_or(0) as u32),
            ("RUNS_ON", self.runs_on.into()),
            ("ALIGNED", self.is_aligned.into()),
            ("STAGES", self.stages()),
            ("TILE_SHARED", self.tile_shared_bytes()),
        ]
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(superblock) = self.superblock {
            return f.write_str(superblock.name());
        }
        match self.form {
            Form::Dense(float) => return f.write_str(float.name()),
            Form::Affine { bits, .. } => write!(f, "int{bits}"),
            Form::Binary => write!(f, "binary"),
            Form::Codebook => write!(f, "codebook"),
            Form::Fp8 => write!(f, "fp8"),
        }?;
        if self.group == 0 {
            write!(f, " by row")
        } else {
            write!(f, " by {}", self.group)
        }?;
        let extras = [
            (self.form.has_zeros(), "zeros"),
            (self.form.has_offsets(), "offsets"),
            (self.runs_on, "run-on"),
            (!self.is_aligned, "ragged"),
        ];
        for (is_present, extra) in extras {
            if is_present {
                write!(f, " {extra}")?;
            }
        }
        Ok(())
    }
}
