//! Prepares a GEMM's input in one pass: normed, reordered, padded, and converted or dynamically
//! quantized to what the tiles broadcast.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use ops::{Float, Norm, Superblock};

use super::superblock::QuantizedInputs;
use crate::disjoint::Disjoint;
use crate::level::with_simd;
use crate::rowwise::normalize;
use crate::simd::{LANES, LINE, ROUNDER, Simd};
use crate::tensor::CpuTensor;
use crate::weights::{Codec, INT16_INPUT_ORDER, MAX_INT16_INPUT, PackedLayout, PackedWeight};
use crate::workers::Workers;
use crate::{Cpu, Level};

/// The scale and sums of one chunk of quantized activations. These follow the row's codes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChunkScale {
    pub scale: f32,
    /// Minus the sum of the codes, which cancels a weight's zero point. A pair, so that it is one
    /// operand of `dot_halves`.
    pub negated_sum: [i16; 2],
    /// That times 128, the usual zero point.
    pub zero_point_correction: i32,
    /// The sum of the rounded activations, which a weight's offset multiplies.
    pub sum: f32,
}

/// Rows of a tensor, and the norm that they pass through.
#[derive(Clone, Copy)]
pub struct GemmInput<'a> {
    pub tensor: &'a CpuTensor,
    /// These rows only, in this order.
    pub selected_rows: Option<&'a [u32]>,
    pub norm: Option<&'a Norm<Cpu>>,
    /// What each row is multiplied by after that.
    pub row_scales: Option<&'a [f32]>,
}

impl<'a> GemmInput<'a> {
    pub fn all_rows(tensor: &'a CpuTensor, norm: Option<&'a Norm<Cpu>>) -> Self {
        Self {
            tensor,
            selected_rows: None,
            norm,
            row_scales: None,
        }
    }

    pub fn rows(&self) -> usize {
        self.selected_rows.map_or(self.tensor.rows, <[u32]>::len)
    }

    fn row(&self, row: usize) -> &[f32] {
        self.tensor.row(
            self.selected_rows
                .map_or(row, |selected_rows| selected_rows[row] as usize),
        )
    }

    pub fn normed_values(&self, rows: Range<usize>, level: Level) -> Vec<f32> {
        let mut values = Vec::with_capacity(rows.len() * self.tensor.columns);
        for row in rows {
            let start = values.len();
            values.extend(self.row(row));
            with_simd!(level, |s| self.transform(s, row, &mut values[start..]));
        }
        values
    }

    /// Applies the norm and the scale to a copy of a row.
    #[inline(always)]
    fn transform<S: Simd>(&self, s: S, row: usize, values: &mut [f32]) {
        if let Some(norm) = self.norm {
            normalize(s, norm, values);
        }
        if let Some(scales) = self.row_scales {
            for value in values {
                *value *= scales[row];
            }
        }
    }
}

pub fn codes_bytes(layout: &PackedLayout) -> usize {
    layout.chunks.padded_inputs() * 4 / layout.codec.operand().inputs_per_line()
}

/// The distance between prepared rows: an odd number of lines.
pub fn row_bytes(layout: &PackedLayout) -> usize {
    let scales = if layout.spec.superblock.is_some() {
        layout.chunks.count * (size_of::<QuantizedInputs>() - Superblock::INPUTS)
    } else if layout.codec.is_integer() {
        layout.chunks.count * size_of::<ChunkScale>()
    } else {
        0
    };
    ((codes_bytes(layout) + scales).div_ceil(LINE) | 1) * LINE
}

/// Vectors of scratch that a thread needs to prepare a row.
pub fn scratch_lines(layout: &PackedLayout) -> usize {
    2 * layout.chunks.padded_inputs().div_ceil(LANES)
}

/// Whether one preparation serves both weights.
pub fn is_shared(a: &PackedWeight, b: &PackedWeight) -> bool {
    a.layout.codec.operand() == b.layout.codec.operand()
        && a.layout.chunks == b.layout.chunks
        && a.rounding == b.rounding
        && a.order() == b.order()
        && a.input_scale() == b.input_scale()
}

/// Prepares the columns from `first_input` on. `weight` gives the weight that each row is for, and
/// all have one shape.
pub fn prepare<'a>(
    workers: &mut Workers,
    input: GemmInput,
    first_input: usize,
    weight: impl Fn(usize) -> &'a PackedWeight + Sync,
    prepared: &mut [u8],
) {
    let layout = &weight(0).layout;
    let level = workers.level;
    let stride = row_bytes(layout);
    let prepared = Disjoint::new(prepared);
    let columns = first_input..first_input + layout.spec.inputs;
    assert!(input.norm.is_none() || columns.len() == input.tensor.columns);
    workers.for_each_row(input.rows(), scratch_lines(layout), |row, scratch| {
        let weight = weight(row);
        let values = &input.row(row)[columns.clone()];
        // SAFETY: each row is given to one task.
        let out = unsafe { prepared.slice(row * stride, stride) };
        let scratch = cast_slice_mut(scratch);
        with_simd!(level, |s| prepare_row(
            s, &input, row, values, weight, scratch, out
        ));
    });
}

#[inline(always)]
fn prepare_row<S: Simd>(
    s: S,
    input: &GemmInput,
    index: usize,
    row: &[f32],
    weight: &PackedWeight,
    scratch: &mut [f32],
    out: &mut [u8],
) {
    let layout = &weight.layout;
    let inputs = row.len();
    let padded = layout.chunks.padded_inputs();
    let (mut values, mut spare) = scratch.split_at_mut(scratch.len() / 2);
    let is_plain =
        weight.rounding.is_none() && weight.input_scale().is_none() && weight.order().is_none();
    if input.norm.is_none() && input.row_scales.is_none() && is_plain && padded == inputs {
        return encode(s, layout, row, out);
    }
    values[..inputs].copy_from_slice(row);
    input.transform(s, index, &mut values[..inputs]);
    if let Some(rounding) = &weight.rounding {
        rounding.apply(&mut values[..inputs]);
    }
    for (value, scale) in values
        .iter_mut()
        .zip(weight.input_scale().unwrap_or_default())
    {
        *value *= scale;
    }
    if let Some(order) = weight.order() {
        for (value, &input) in spare.iter_mut().zip(order) {
            *value = values[input as usize];
        }
        std::mem::swap(&mut values, &mut spare);
    }
    if padded != inputs {
        layout
            .chunks
            .pad(&values[..inputs], 1, &mut spare[..padded]);
        values = spare;
    }
    encode(s, layout, &values[..padded], out);
}

#[inline(always)]
fn encode<S: Simd>(s: S, layout: &PackedLayout, values: &[f32], out: &mut [u8]) {
    if layout.spec.superblock.is_some() {
        let bytes = layout.chunks.count * size_of::<QuantizedInputs>();
        let out: &mut [QuantizedInputs] = cast_slice_mut(&mut out[..bytes]);
        for (out, values) in out.iter_mut().zip(values.as_chunks().0) {
            out.quantize(s, values);
        }
        return;
    }
    let (codes, scales) = out.split_at_mut(codes_bytes(layout));
    match (layout.codec.operand(), layout.chunks.len) {
        (Codec::F32, _) => Float::F32.encode_into(values, codes),
        (Codec::Bf16, _) => Float::Bf16.encode_into(values, codes),
        (Codec::Int16, len) => quantize_int16(values, len, codes, scales),
        // The usual lengths are constants, so that their loops unroll.
        (_, 64) => quantize_int8(values, 64, codes, scales),
        (_, 32) => quantize_int8(values, 32, codes, scales),
        (_, len) => quantize_int8(values, len, codes, scales),
    }
}

/// Scales each chunk's absmax to `max_code`. This is a pass of its own, so that no chunk's rounding
/// waits for its reduction.
#[inline(always)]
fn find_scales<'a>(
    values: &[f32],
    len: usize,
    max_code: f32,
    scales: &'a mut [u8],
) -> &'a mut [ChunkScale] {
    let scales: &mut [ChunkScale] =
        cast_slice_mut(&mut scales[..values.len() / len * size_of::<ChunkScale>()]);
    for (values, chunk) in values.chunks_exact(len).zip(scales.iter_mut()) {
        // Magnitudes order as their bits do, and integer reductions vectorize.
        let mut absmax = 1e-30f32.to_bits();
        for value in values {
            absmax = absmax.max(value.abs().to_bits());
        }
        chunk.scale = f32::from_bits(absmax) * (1.0 / max_code);
    }
    scales
}

#[inline(always)]
fn quantize_int16(values: &[f32], len: usize, codes: &mut [u8], scales: &mut [u8]) {
    let scales = find_scales(values, len, MAX_INT16_INPUT, scales);
    let codes = cast_slice_mut::<_, [u16; 8]>(codes);
    for ((values, codes), chunk) in values
        .chunks_exact(len)
        .zip(codes.chunks_exact_mut(len / 8))
        .zip(scales)
    {
        let inverse_scale = chunk.scale.recip();
        for (codes, values) in codes.iter_mut().zip(values.as_chunks::<8>().0) {
            for index in 0..8 {
                codes[index] =
                    (values[INT16_INPUT_ORDER[index]] * inverse_scale + ROUNDER).to_bits() as u16;
            }
        }
    }
}

#[inline(always)]
fn quantize_int8(values: &[f32], len: usize, codes: &mut [u8], scales: &mut [u8]) {
    let scales = find_scales(values, len, 127.0, scales);
    for ((values, codes), chunk) in values
        .chunks_exact(len)
        .zip(codes.chunks_exact_mut(len))
        .zip(scales)
    {
        let inverse_scale = chunk.scale.recip();
        let mut sum = 0i32;
        for (code, value) in codes.iter_mut().zip(values) {
            let biased = (value * inverse_scale + ROUNDER).to_bits();
            let rounded = biased.wrapping_sub(ROUNDER.to_bits()) as i32;
            *code = rounded as u8;
            sum = sum.wrapping_add(rounded);
        }
        chunk.negated_sum = [sum.wrapping_neg() as i16, 0];
        chunk.sum = sum as f32 * chunk.scale;
        chunk.zero_point_correction = sum.wrapping_mul(-128);
    }
}
