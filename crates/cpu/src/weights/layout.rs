//! The memory layout of a packed weight.
//!
//! Outputs are cut into *strips* of sixteen, one to a lane. A strip is a run of 64-byte *lines*,
//! which hold the inputs' codes in sequence, four bytes to a lane. So a product needs no horizontal
//! sum, and adds its terms in one order whatever the batch. The KV cache uses the same lines.

use ops::{Float, Form, Superblock, WeightSpec};

use super::Codec;
use super::bit_fields::UNIT_INPUTS;
use super::superblock::record_bytes;
use crate::Level;
use crate::simd::{LANES, LINE};

/// How inputs are cut into *chunks*, the runs whose products are summed before they are scaled. A
/// group that its chunks do not fill is padded with zero inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputChunks {
    pub len: usize,
    pub count: usize,
    /// Inputs between one run of padding and the next, and the room that they take.
    pub run: usize,
    pub padded_run: usize,
}

impl InputChunks {
    pub fn padded_inputs(&self) -> usize {
        self.len * self.count
    }

    #[inline]
    pub fn padded_index(&self, input: usize) -> usize {
        if input < self.run {
            input
        } else {
            input / self.run * self.padded_run + input % self.run
        }
    }

    /// Copies a row into its padded places. Each input takes `width` elements.
    #[inline(always)]
    pub fn pad<T: Copy + Default>(&self, row: &[T], width: usize, padded: &mut [T]) {
        for (run, padded_run) in row
            .chunks(self.run * width)
            .zip(padded.chunks_mut(self.padded_run * width))
        {
            let (used, rest) = padded_run.split_at_mut(run.len());
            used.copy_from_slice(run);
            rest.fill(T::default());
        }
    }
}

/// The bytes in each section of a packed weight, in their order. Each is a whole number of lines.
pub struct SectionSizes {
    pub codes: usize,
    /// The scales, offsets and zero points of quantization groups.
    pub groups: usize,
    pub output_scales: usize,
    /// What all rows share.
    pub common: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PackedLayout {
    pub spec: WeightSpec,
    pub codec: Codec,
    pub chunks: InputChunks,
    /// What one chunk of a strip takes.
    pub chunk_bytes: usize,
    pub chunks_per_group: usize,
    pub strips: usize,
}

impl PackedLayout {
    pub fn new(spec: &WeightSpec, level: Level) -> Self {
        if let Some(superblock) = spec.superblock {
            return Self::in_superblocks(spec, superblock);
        }
        let group = if spec.groups() > 1 {
            spec.group
        } else {
            spec.inputs
        };
        let fills_units = spec.groups() == 1 || group.is_multiple_of(UNIT_INPUTS);
        let codec = match (spec.form, spec.form.bits()) {
            (Form::Dense(float), _) => Codec::for_float(float, level),
            (Form::Fp8, _) => Codec::for_float(Float::E4m3, level),
            (Form::Codebook, _) if spec.precise && !spec.runs_on => Codec::Int4AsInt16,
            (Form::Codebook, _) => Codec::Int4AsInt8,
            (Form::Binary, _) => Codec::Binary,
            (_, 2) if fills_units => Codec::Int2,
            (_, 3) if fills_units => Codec::Int3,
            (_, 4) if fills_units => Codec::Int4,
            (_, 5) if fills_units => Codec::Int5,
            (_, 6) if fills_units => Codec::Int6,
            (_, ..=4) => Codec::Int4AsInt8,
            _ => Codec::Int8,
        };
        let even_len = |max_len: usize| group.div_ceil(group.div_ceil(max_len)).next_multiple_of(8);
        let len = match codec.operand() {
            // Activations get a scale for each chunk: longer ones lose accuracy to outliers,
            // shorter ones lose speed.
            _ if codec.has_bit_fields() && group.div_ceil(UNIT_INPUTS) % 2 == 1 => UNIT_INPUTS,
            _ if codec.has_bit_fields() => 64,
            Codec::Int8 | Codec::Int16 => even_len(64),
            _ if spec.groups() > 1 => even_len(128),
            _ => codec.inputs_per_line(),
        };
        let chunks_per_group = group.div_ceil(len);
        let count = spec.inputs / group * chunks_per_group + (spec.inputs % group).div_ceil(len);
        let (run, padded_run) = if group % len == 0 || group == spec.inputs {
            (spec.inputs, len * count)
        } else {
            (group, len * chunks_per_group)
        };
        let chunks = InputChunks {
            len,
            count,
            run,
            padded_run,
        };
        Self {
            spec: *spec,
            codec,
            chunks,
            chunk_bytes: LANES * len * codec.bits() / 8,
            chunks_per_group,
            strips: spec.outputs.div_ceil(LANES),
        }
    }

    fn in_superblocks(spec: &WeightSpec, superblock: Superblock) -> Self {
        Self {
            spec: *spec,
            codec: Codec::Superblock(superblock),
            chunks: InputChunks {
                len: Superblock::INPUTS,
                count: spec.superblocks(),
                run: spec.inputs,
                padded_run: spec.inputs,
            },
            chunk_bytes: record_bytes(superblock),
            chunks_per_group: 1,
            strips: spec.outputs.div_ceil(LANES),
        }
    }

    #[inline]
    pub fn lines_per_chunk(&self) -> usize {
        self.chunk_bytes / LINE
    }

    #[inline]
    pub fn operands_per_chunk(&self) -> usize {
        self.chunks.len / self.codec.operand().inputs_per_line()
    }

    #[inline]
    pub fn strip_bytes(&self) -> usize {
        self.chunks.count * self.chunk_bytes
    }

    /// Whether scales change along a row. If not, the epilogue applies the row's one scale.
    #[inline]
    pub fn has_group_scales(&self) -> bool {
        self.spec.groups() > 1 || self.spec.form.has_offsets()
    }

    /// One group of one strip has sixteen scales, then offsets, then zero points, as far as the
    /// form has them.
    #[inline]
    pub fn offsets_start(&self) -> usize {
        if self.has_group_scales() {
            LANES * self.spec.scale.bytes()
        } else {
            0
        }
    }

    #[inline]
    pub fn zeros_start(&self) -> usize {
        if self.spec.form.has_offsets() {
            2 * self.offsets_start()
        } else {
            self.offsets_start()
        }
    }

    #[inline]
    pub fn group_bytes(&self) -> usize {
        let zeros = if self.spec.form.has_zeros() { LANES } else { 0 };
        self.zeros_start() + zeros
    }

    #[inline]
    pub fn strip_groups_bytes(&self) -> usize {
        match self.codec {
            Codec::Superblock(_) => 0,
            _ => self.spec.groups() * self.group_bytes(),
        }
    }

    pub fn section_sizes(&self) -> SectionSizes {
        let spec = &self.spec;
        let mut output_scales = 0;
        let mut common = 0;
        if spec.groups() > 0 {
            common += LINE;
            if !self.has_group_scales() && spec.superblock.is_none() {
                output_scales = self.strips * LINE;
            }
        }
        if spec.permuted {
            common += spec.inputs * size_of::<u32>();
        }
        if spec.input_scaled {
            common += spec.inputs * size_of::<f32>();
        }
        if spec.runs_on {
            common += 1;
        }
        SectionSizes {
            codes: (self.strips * self.strip_bytes()).next_multiple_of(LINE),
            groups: (self.strips * self.strip_groups_bytes()).next_multiple_of(LINE),
            output_scales,
            common: common.next_multiple_of(LINE),
        }
    }

    pub fn bytes(&self) -> usize {
        let sizes = self.section_sizes();
        sizes.codes + sizes.groups + sizes.output_scales + sizes.common
    }
}
