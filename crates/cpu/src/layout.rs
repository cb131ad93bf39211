//! How weights lie in memory.
//!
//! Outputs are cut into *strips* of sixteen, one to a lane. A strip is a run of 64-byte *lines*,
//! which hold the inputs' codes in sequence, four bytes to a lane. So a product needs no horizontal
//! sum, and adds its terms in one order whatever the batch. The KV cache uses the same lines.

use ops::{Float, Form, WeightSpec};

use crate::Level;
use crate::simd::{LANES, LINE};

/// What a lane's four bytes hold, and which instruction multiplies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    F32,
    F16AsF32,
    Bf16AsF32,
    Fp8AsF32,
    Bf16,
    Fp8AsBf16,
    Int8,
    /// The low nibbles are four inputs' codes, and the high nibbles the next four's.
    Int4,
    Int16,
    /// Lies as `Int4` does. Each four bits of a 16-bit half make one operand, which has its inputs
    /// in [`WORD_ORDER`].
    Int4AsInt16,
}

/// Of eight inputs.
pub const WORD_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
/// The largest 16-bit level and activation. A chunk of 64 of their products fits 32 bits.
pub const TOP_WORDS: [f32; 2] = [4095.0, 8191.0];

impl Codec {
    pub fn for_float(float: Float, level: Level) -> Self {
        match (float, level == Level::Avx512Bf16) {
            (Float::F32, _) => Self::F32,
            (Float::F16, _) => Self::F16AsF32,
            (Float::Bf16, false) => Self::Bf16AsF32,
            (Float::Bf16, true) => Self::Bf16,
            (Float::E4m3, false) => Self::Fp8AsF32,
            (Float::E4m3, true) => Self::Fp8AsBf16,
        }
    }

    /// The codec of the vectors that a line unpacks into, which is also the type of the
    /// activations.
    #[inline(always)]
    pub const fn operand(self) -> Self {
        match self {
            Self::F32 | Self::F16AsF32 | Self::Bf16AsF32 | Self::Fp8AsF32 => Self::F32,
            Self::Bf16 | Self::Fp8AsBf16 => Self::Bf16,
            Self::Int8 | Self::Int4 => Self::Int8,
            Self::Int16 | Self::Int4AsInt16 => Self::Int16,
        }
    }

    #[inline(always)]
    pub const fn is_integer(self) -> bool {
        matches!(self.operand(), Self::Int8 | Self::Int16)
    }

    #[inline(always)]
    pub const fn inputs_per_line(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::F16AsF32 | Self::Bf16AsF32 | Self::Bf16 | Self::Int16 => 2,
            Self::Fp8AsF32 | Self::Fp8AsBf16 | Self::Int8 => 4,
            Self::Int4 | Self::Int4AsInt16 => 8,
        }
    }

    #[inline(always)]
    pub const fn operands_per_line(self) -> usize {
        self.inputs_per_line() / self.operand().inputs_per_line()
    }

    /// What products must be multiplied by, to undo a shortcut in unpacking.
    pub const fn gain(self) -> f32 {
        if matches!(self, Self::Fp8AsF32) {
            256.0
        } else {
            1.0
        }
    }

    /// Where in a line one of a lane's four bytes lies, so that unpacking leaves every value in its
    /// lane.
    #[inline(always)]
    pub const fn place(self, lane: usize, byte: usize) -> usize {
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
            let places = [0, 1, 2, 3].map(|byte| self.place(lane, byte) % LINE);
            pairs.for_each(|(line, word)| (0..4).for_each(|byte| line[places[byte]] = word[byte]));
        } else {
            pairs.for_each(|(line, word)| line.as_chunks_mut().0[lane] = *word);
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
            let places = [0, 1, 2, 3].map(|byte| self.place(lane, byte) % LINE);
            pairs.for_each(|(line, word)| *word = places.map(|place| line[place]));
        } else {
            pairs.for_each(|(line, word)| *word = line.as_chunks().0[lane]);
        }
    }
}

/// How inputs are cut into *chunks*, the runs whose products are summed before they are scaled. A
/// group that its chunks do not fill is padded with zero inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunks {
    pub len: usize,
    pub count: usize,
    /// Inputs between one run of padding and the next, and the room that they take.
    pub run: usize,
    pub padded_run: usize,
}

impl Chunks {
    pub fn padded_inputs(&self) -> usize {
        self.len * self.count
    }

    #[inline]
    pub fn place(&self, input: usize) -> usize {
        if input < self.run {
            input
        } else {
            input / self.run * self.padded_run + input % self.run
        }
    }

    /// Copies a row into its padded places. `width` is the number of elements an input.
    #[inline(always)]
    pub fn pad<T: Copy + Default>(&self, row: &[T], width: usize, padded: &mut [T]) {
        for (run, room) in row
            .chunks(self.run * width)
            .zip(padded.chunks_mut(self.padded_run * width))
        {
            let (used, rest) = room.split_at_mut(run.len());
            used.copy_from_slice(run);
            rest.fill(T::default());
        }
    }
}

/// The places of everything in one packed weight: codes, groups' scales, outputs' scales, and what
/// all rows share.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub spec: WeightSpec,
    pub codec: Codec,
    pub chunks: Chunks,
    pub chunks_per_group: usize,
    pub strips: usize,
}

impl Layout {
    pub fn new(spec: &WeightSpec, level: Level) -> Self {
        let codec = match spec.form {
            Form::Dense(float) => Codec::for_float(float, level),
            Form::Fp8 => Codec::for_float(Float::E4m3, level),
            Form::Codebook if spec.precise && !spec.runs_on => Codec::Int4AsInt16,
            _ if spec.form.bits() == 8 => Codec::Int8,
            _ => Codec::Int4,
        };
        let group = if spec.groups() > 1 {
            spec.group
        } else {
            spec.inputs
        };
        let even_cut = |longest: usize| group.div_ceil(group.div_ceil(longest)).next_multiple_of(8);
        let len = match codec.operand() {
            // Activations get a scale for each chunk: longer ones lose accuracy to outliers,
            // shorter ones lose speed.
            Codec::Int8 | Codec::Int16 => even_cut(64),
            _ if spec.groups() > 1 => even_cut(128),
            _ => codec.inputs_per_line(),
        };
        let chunks_per_group = group.div_ceil(len);
        let count = spec.inputs / group * chunks_per_group + (spec.inputs % group).div_ceil(len);
        let (run, padded_run) = if group % len == 0 || group == spec.inputs {
            (spec.inputs, len * count)
        } else {
            (group, len * chunks_per_group)
        };
        let chunks = Chunks {
            len,
            count,
            run,
            padded_run,
        };
        Self {
            spec: *spec,
            codec,
            chunks,
            chunks_per_group,
            strips: spec.outputs.div_ceil(LANES),
        }
    }

    #[inline]
    pub fn lines_per_chunk(&self) -> usize {
        self.chunks.len / self.codec.inputs_per_line()
    }

    #[inline]
    pub fn operands_per_chunk(&self) -> usize {
        self.lines_per_chunk() * self.codec.operands_per_line()
    }

    #[inline]
    pub fn strip_bytes(&self) -> usize {
        self.chunks.count * self.lines_per_chunk() * LINE
    }

    /// Whether scales change along a row. If not, the one scale is applied at the end, as the
    /// output's.
    #[inline]
    pub fn scales_groups(&self) -> bool {
        self.spec.groups() > 1 || self.spec.form.has_offsets()
    }

    /// Within one group of one strip: sixteen scales, then offsets, then zeros, as far as the form
    /// has them.
    #[inline]
    pub fn offsets_at(&self) -> usize {
        if self.scales_groups() {
            LANES * self.spec.scale.bytes()
        } else {
            0
        }
    }

    #[inline]
    pub fn zeros_at(&self) -> usize {
        self.offsets_at() * (1 + usize::from(self.spec.form.has_offsets()))
    }

    #[inline]
    pub fn group_bytes(&self) -> usize {
        self.zeros_at() + LANES * usize::from(self.spec.form.has_zeros())
    }

    #[inline]
    pub fn strip_groups_bytes(&self) -> usize {
        self.spec.groups() * self.group_bytes()
    }

    /// The sizes of the codes, the groups, the outputs' scales and the common part, each a whole
    /// number of lines.
    pub fn sections(&self) -> [usize; 4] {
        let quantized = usize::from(self.spec.groups() > 0);
        let per_input = usize::from(self.spec.permuted) + usize::from(self.spec.input_scaled);
        let common =
            quantized * LINE + per_input * self.spec.inputs * 4 + usize::from(self.spec.runs_on);
        let per_strip = [
            self.strip_bytes(),
            self.strip_groups_bytes(),
            quantized * LINE,
        ]
        .map(|bytes| bytes * self.strips);
        [per_strip[0], per_strip[1], per_strip[2], common].map(|bytes| bytes.next_multiple_of(LINE))
    }

    pub fn bytes(&self) -> usize {
        self.sections().iter().sum()
    }
}
