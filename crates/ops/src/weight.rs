//! Rows of a weight with their quantization state, and their dequantization.

use std::sync::Arc;

use crate::{Float, Form, WeightSpec, ZeroPoint};

/// What all rows of a weight have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Common {
    /// The values of a codebook's codes.
    pub levels: [f32; 16],
    /// GPTQ's activation order: column `k` of the codes multiplies input `order[k]`.
    pub order: Option<Vec<u32>>,
    /// Input `i` is first multiplied by `input_scale[i]`.
    pub input_scale: Option<Vec<f32>>,
}

/// Rows of a projection with all their quantization state, on the way from a checkpoint to a
/// device.
///
/// It is read a few rows at a time and dropped once packed, so it favours ease over size: a narrow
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
    /// `[outputs, superblocks]`, where scales have two levels. These multiply `scales` and
    /// `offsets`, which are then small integers.
    pub super_scales: Vec<f32>,
    pub super_offsets: Vec<f32>,
    /// Where groups run on, how many inputs of the first row's first group belong to earlier rows.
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
            super_scales: Vec::new(),
            super_offsets: Vec::new(),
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
        fn select<T: Copy>(all: &[T], outputs: usize, rows: impl Iterator<Item = usize>) -> Vec<T> {
            let width = all.len() / outputs.max(1);
            Vec::from_iter(rows.map(|row| &all[row * width..][..width])).concat()
        }
        let outputs = self.spec.outputs;
        Self {
            spec: WeightSpec {
                outputs: rows.len(),
                ..self.spec
            },
            codes: select(&self.codes, outputs, rows.clone()),
            scales: select(&self.scales, outputs, rows.clone()),
            zeros: select(&self.zeros, outputs, rows.clone()),
            offsets: select(&self.offsets, outputs, rows.clone()),
            super_scales: select(&self.super_scales, outputs, rows.clone()),
            super_offsets: select(&self.super_offsets, outputs, rows.clone()),
            lead: self
                .spec
                .lead_after(self.lead, rows.clone().next().unwrap_or(0)),
            common: self.common.clone(),
        }
    }

    /// The scale and offset of a group, counted over all rows, with both levels multiplied out.
    fn scale_and_offset(&self, group: usize) -> (f32, f32) {
        let scale = self.scales[group];
        let offset = self.offsets.get(group).copied().unwrap_or(0.0);
        let Some(superblock) = self.spec.superblock else {
            return (scale, offset);
        };
        let index = group / superblock.groups();
        let super_offset = self.super_offsets.get(index).copied().unwrap_or(0.0);
        (self.super_scales[index] * scale, super_offset * offset)
    }

    /// Writes the numbers that multiply each input in one row. This defines what every form means.
    pub fn dequantize_row(&self, row: usize, values: &mut [f32]) {
        let spec = &self.spec;
        let codes = self.row_codes(row);
        if let Form::Dense(float) = spec.form {
            float.decode_into(codes, values);
        }
        let group_start = |group: usize| {
            (group * spec.group)
                .saturating_sub(spec.lead_after(self.lead, row))
                .min(spec.inputs)
        };
        for group in 0..spec.groups() {
            let index = row * spec.groups() + group;
            let inputs = group_start(group)..group_start(group + 1);
            let codes = &codes[inputs.clone()];
            let values = &mut values[inputs];
            let (scale, offset) = self.scale_and_offset(index);
            let zero = match spec.form {
                Form::Affine {
                    zero: ZeroPoint::Fixed(zero),
                    ..
                } => zero,
                _ => self.zeros.get(index).copied().unwrap_or(0),
            };
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = match spec.form {
                    Form::Codebook => self.common.levels[usize::from(code & 15)] * scale,
                    Form::Binary => (2.0 * f32::from(code) - 1.0) * scale,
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
            for (value, scale) in values.iter_mut().zip(scales) {
                *value *= scale;
            }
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
