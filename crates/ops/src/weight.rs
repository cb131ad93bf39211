use std::sync::Arc;

use crate::Float;

/// How codes become numbers. Every stored format maps onto one of these; kernels know nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Dense(Float),
    /// `(code - zero) * scale`, plus a float offset a group if `offset`. Codes are unsigned, of 4
    /// or 8 bits.
    Affine {
        bits: u8,
        zero: Zero,
        offset: bool,
    },
    /// `levels[code] * scale`, with 4-bit codes.
    Codebook,
    /// `e4m3(code) * scale`.
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Zero {
    Fixed(u8),
    PerGroup,
}

impl Form {
    /// Signed integers, stored with half their range added.
    pub const fn symmetric(bits: u8) -> Self {
        Self::Affine {
            bits,
            zero: Zero::Fixed(1 << (bits - 1)),
            offset: false,
        }
    }

    /// Integers with a zero for each group.
    pub const fn with_zeros(bits: u8) -> Self {
        Self::Affine {
            bits,
            zero: Zero::PerGroup,
            offset: false,
        }
    }

    pub const fn bits(self) -> usize {
        match self {
            Self::Dense(float) => float.bytes() * 8,
            Self::Affine { bits, .. } => bits as usize,
            Self::Codebook => 4,
            Self::Fp8 => 8,
        }
    }

    pub const fn has_zeros(self) -> bool {
        matches!(
            self,
            Self::Affine {
                zero: Zero::PerGroup,
                ..
            }
        )
    }

    pub const fn has_offsets(self) -> bool {
        matches!(self, Self::Affine { offset: true, .. })
    }
}

/// A [`Weight`] without its data: all that a plan or a dummy load needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightSpec {
    pub outputs: usize,
    pub inputs: usize,
    pub form: Form,
    /// Consecutive inputs that share a scale. The last group may be short.
    pub group: usize,
    /// The width at which scales and offsets are kept.
    pub scale: Float,
    /// Whether groups run on from one row into the next, so that a row may begin within one. Only
    /// for a codebook in groups of 64.
    pub runs_on: bool,
    /// Whether a codebook is worth multiplying in more than 8 bits, at half the speed.
    pub precise: bool,
    pub permuted: bool,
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
            runs_on: false,
            precise: false,
            permuted: false,
            input_scaled: false,
        }
    }

    /// Scales in one output's row.
    #[inline]
    pub fn groups(&self) -> usize {
        if matches!(self.form, Form::Dense(_)) {
            0
        } else {
            self.inputs.div_ceil(self.group) + usize::from(self.runs_on)
        }
    }

    /// The [`Weight::lead`] of the row that comes `rows` after one with `lead`.
    pub fn lead_after(&self, lead: usize, rows: usize) -> usize {
        if self.runs_on {
            (lead + rows * self.inputs) % self.group
        } else {
            0
        }
    }

    /// Bytes of scale, zero and offset in one group.
    pub fn group_bytes(&self) -> usize {
        self.scale.bytes() * (1 + usize::from(self.form.has_offsets()))
            + usize::from(self.form.has_zeros())
    }

    /// The size with no padding, which is the least that any device needs.
    pub fn bytes(&self) -> u64 {
        let row = (self.inputs * self.form.bits()).div_ceil(8) + self.groups() * self.group_bytes();
        let per_input = 4 * (usize::from(self.permuted) + usize::from(self.input_scaled));
        (self.outputs * row + self.inputs * per_input) as u64
    }
}

/// What all rows of a weight have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Common {
    /// The values of a codebook's codes.
    pub levels: [f32; 16],
    /// Column `k` of the codes multiplies input `order[k]`.
    pub order: Option<Vec<u32>>,
    /// Input `i` is first multiplied by `input_scale[i]`.
    pub input_scale: Option<Vec<f32>>,
}

/// Rows of a projection with all their quantization state, on the way from a checkpoint to a
/// device.
///
/// It is read a few rows at a time and dropped once packed, so it favours ease over size: a 4-bit
/// code takes a byte and scales are `f32`. Devices keep both at the widths in `spec`, which lose
/// nothing.
#[derive(Clone, Debug)]
pub struct Weight {
    pub spec: WeightSpec,
    /// `[outputs, inputs]`.
    pub codes: Vec<u8>,
    /// `[outputs, groups]`, as are `zeros` and `offsets` where the form has them.
    pub scales: Vec<f32>,
    pub zeros: Vec<u8>,
    pub offsets: Vec<f32>,
    /// How much of the first row's first group lies before that row.
    pub lead: usize,
    pub common: Arc<Common>,
}

impl Weight {
    pub fn new(spec: WeightSpec, codes: Vec<u8>, scales: Vec<f32>) -> Self {
        Self {
            spec,
            codes,
            scales,
            zeros: Vec::new(),
            offsets: Vec::new(),
            lead: 0,
            common: Arc::default(),
        }
    }

    pub fn row_codes(&self, row: usize) -> &[u8] {
        let bytes = self.spec.inputs * self.spec.form.bits().div_ceil(8);
        &self.codes[row * bytes..][..bytes]
    }

    /// A copy of some of its rows. Where groups run on, they must be consecutive.
    pub fn rows(&self, rows: impl ExactSizeIterator<Item = usize> + Clone) -> Self {
        fn cut<T: Copy>(all: &[T], outputs: usize, rows: impl Iterator<Item = usize>) -> Vec<T> {
            let width = all.len() / outputs.max(1);
            Vec::from_iter(rows.map(|row| &all[row * width..][..width])).concat()
        }
        let outputs = self.spec.outputs;
        Self {
            spec: WeightSpec {
                outputs: rows.len(),
                ..self.spec
            },
            codes: cut(&self.codes, outputs, rows.clone()),
            scales: cut(&self.scales, outputs, rows.clone()),
            zeros: cut(&self.zeros, outputs, rows.clone()),
            offsets: cut(&self.offsets, outputs, rows.clone()),
            lead: self
                .spec
                .lead_after(self.lead, rows.clone().next().unwrap_or(0)),
            common: self.common.clone(),
        }
    }

    /// Writes the numbers that multiply each input in one row. This defines what every form means.
    pub fn dequantize_row(&self, row: usize, values: &mut [f32]) {
        let spec = &self.spec;
        let codes = self.row_codes(row);
        if let Form::Dense(float) = spec.form {
            float.decode_into(codes, values);
        }
        let start = |group: usize| {
            (group * spec.group)
                .saturating_sub(spec.lead_after(self.lead, row))
                .min(spec.inputs)
        };
        for group in 0..spec.groups() {
            let at = row * spec.groups() + group;
            let inputs = start(group)..start(group + 1);
            let codes = &codes[inputs.clone()];
            let values = &mut values[inputs];
            let scale = self.scales[at];
            let offset = self.offsets.get(at).copied().unwrap_or(0.0);
            let zero = match spec.form {
                Form::Affine {
                    zero: Zero::Fixed(zero),
                    ..
                } => zero,
                _ => self.zeros.get(at).copied().unwrap_or(0),
            };
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = match spec.form {
                    Form::Codebook => self.common.levels[usize::from(code & 15)] * scale,
                    Form::Fp8 => Float::E4m3.decode(code.into()) * scale,
                    _ => (f32::from(code) - f32::from(zero)) * scale + offset,
                };
            }
        }
        if let Some(order) = &self.common.order {
            for (&input, value) in order.iter().zip(values.to_vec()) {
                values[input as usize] = value;
            }
        }
        if let Some(scales) = &self.common.input_scale {
            values
                .iter_mut()
                .zip(scales)
                .for_each(|(value, scale)| *value *= scale);
        }
    }

    pub fn dequantize(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.spec.outputs * self.spec.inputs];
        for (row, values) in values.chunks_mut(self.spec.inputs).enumerate() {
            self.dequantize_row(row, values);
        }
        values
    }
}
