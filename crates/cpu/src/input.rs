//! Turns rows of activations into what the tiles broadcast: normed, reordered, padded and rounded,
//! in one pass.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use ops::{Float, Norm};

use crate::layout::{Codec, Layout, TOP_WORDS, WORD_ORDER};
use crate::level::with_simd;
use crate::memory::{Disjoint, Tensor};
use crate::packed::Packed;
use crate::rowwise::normalize;
use crate::simd::{LANES, LINE, ROUNDER, Simd};
use crate::workers::Workers;
use crate::{Cpu, Level};

/// What goes with one chunk of integer activations. These follow the row's codes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ChunkScale {
    pub scale: f32,
    /// Minus the sum of the codes, which cancels a weight's zero. A pair, so that it is one operand
    /// of `dot_halves`.
    pub negated_sum: [i16; 2],
    /// That times 128, the usual zero.
    pub centring: i32,
    /// The sum of the rounded activations, which a weight's offset multiplies.
    pub sum: f32,
}

/// Rows of a tensor, and the norm that they pass through.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub tensor: &'a Tensor,
    /// These rows only, in this order.
    pub subset: Option<&'a [u32]>,
    pub norm: Option<&'a Norm<Cpu>>,
}

impl Input<'_> {
    pub fn rows(&self) -> usize {
        self.subset.map_or(self.tensor.rows, <[u32]>::len)
    }

    fn row(&self, row: usize) -> &[f32] {
        self.tensor
            .row(self.subset.map_or(row, |subset| subset[row] as usize))
    }

    /// These rows, normed.
    pub fn values(&self, rows: Range<usize>, level: Level) -> Vec<f32> {
        let mut values = Vec::with_capacity(rows.len() * self.tensor.columns);
        rows.for_each(|row| values.extend(self.row(row)));
        if let Some(norm) = self.norm {
            for row in values.chunks_mut(self.tensor.columns) {
                with_simd!(level, s => s.enter(#[inline(always)] || normalize(s, norm, row)));
            }
        }
        values
    }
}

pub fn codes_bytes(layout: &Layout) -> usize {
    layout.chunks.padded_inputs() * 4 / layout.codec.operand().inputs_per_line()
}

/// The distance between prepared rows: an odd number of lines.
pub fn row_bytes(layout: &Layout) -> usize {
    let scales = if layout.codec.is_integer() {
        layout.chunks.count * size_of::<ChunkScale>()
    } else {
        0
    };
    ((codes_bytes(layout) + scales).div_ceil(LINE) | 1) * LINE
}

/// Vectors of space that a thread needs to prepare a row.
pub fn space_lines(layout: &Layout) -> usize {
    2 * layout.chunks.padded_inputs().div_ceil(LANES)
}

/// Whether one preparation serves both weights.
pub fn is_shared(a: &Packed, b: &Packed) -> bool {
    (a.layout.codec.operand(), a.layout.chunks) == (b.layout.codec.operand(), b.layout.chunks)
        && a.rounding == b.rounding
        && a.order() == b.order()
        && a.input_scale() == b.input_scale()
}

/// `weight` gives each row's. They are all of one size.
pub fn prepare<'a>(
    workers: &mut Workers,
    input: Input,
    first: usize,
    weight: impl Fn(usize) -> &'a Packed + Sync,
    prepared: &mut [u8],
) {
    let layout = &weight(0).layout;
    let level = workers.level;
    let stride = row_bytes(layout);
    let prepared = Disjoint::new(prepared);
    let columns = first..first + layout.spec.inputs;
    assert!(input.norm.is_none() || columns.len() == input.tensor.columns);
    workers.for_each_row(input.rows(), space_lines(layout), |row, space| {
        let weight = weight(row);
        let values = &input.row(row)[columns.clone()];
        // SAFETY: each row is given to one task.
        let out = unsafe { prepared.slice(row * stride, stride) };
        with_simd!(level, s => s.enter(#[inline(always)] || prepare_row(s, values, input.norm, weight, cast_slice_mut(space), out)));
    });
}

#[inline(always)]
fn prepare_row<S: Simd>(
    s: S,
    row: &[f32],
    norm: Option<&Norm<Cpu>>,
    weight: &Packed,
    space: &mut [f32],
    out: &mut [u8],
) {
    let layout = &weight.layout;
    let inputs = row.len();
    let padded = weight.layout.chunks.padded_inputs();
    let (mut values, mut spare) = space.split_at_mut(space.len() / 2);
    let is_plain =
        weight.rounding.is_none() && weight.input_scale().is_none() && weight.order().is_none();
    if norm.is_none() && is_plain && padded == inputs {
        return round(layout, row, out);
    }
    values[..inputs].copy_from_slice(row);
    if let Some(norm) = norm {
        normalize(s, norm, &mut values[..inputs]);
    }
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
        (values, spare) = (spare, values);
    }
    if padded != inputs {
        layout
            .chunks
            .pad(&values[..inputs], 1, &mut spare[..padded]);
        values = spare;
    }
    round(layout, &values[..padded], out);
}

#[inline(always)]
fn round(layout: &Layout, values: &[f32], out: &mut [u8]) {
    let (codes, scales) = out.split_at_mut(codes_bytes(layout));
    match (layout.codec.operand(), layout.chunks.len) {
        (Codec::F32, _) => Float::F32.encode_into(values, codes),
        (Codec::Bf16, _) => Float::Bf16.encode_into(values, codes),
        (Codec::Int16, len) => quantize_words(values, len, codes, scales),
        // Naming the usual length lets its loops unroll.
        (_, 64) => quantize(values, 64, codes, scales),
        (_, len) => quantize(values, len, codes, scales),
    }
}

/// A pass of its own, so that no chunk's rounding waits on the search for its largest value, which
/// becomes `top`.
#[inline(always)]
fn find_scales<'a>(
    values: &[f32],
    len: usize,
    top: f32,
    scales: &'a mut [u8],
) -> &'a mut [ChunkScale] {
    let scales: &mut [ChunkScale] =
        cast_slice_mut(&mut scales[..values.len() / len * size_of::<ChunkScale>()]);
    for (values, chunk) in values.chunks_exact(len).zip(scales.iter_mut()) {
        // Magnitudes order as their bits do, and integer reductions vectorize.
        let mut largest = 1e-30f32.to_bits();
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        chunk.scale = f32::from_bits(largest) * (1.0 / top);
    }
    scales
}

#[inline(always)]
fn quantize_words(values: &[f32], len: usize, codes: &mut [u8], scales: &mut [u8]) {
    let scales = find_scales(values, len, TOP_WORDS[1], scales);
    let codes = cast_slice_mut::<_, [u16; 8]>(codes);
    for ((values, codes), chunk) in values
        .chunks_exact(len)
        .zip(codes.chunks_exact_mut(len / 8))
        .zip(scales)
    {
        let factor = chunk.scale.recip();
        for (codes, values) in codes.iter_mut().zip(values.as_chunks::<8>().0) {
            for at in 0..8 {
                codes[at] = (values[WORD_ORDER[at]] * factor + ROUNDER).to_bits() as u16;
            }
        }
    }
}

#[inline(always)]
fn quantize(values: &[f32], len: usize, codes: &mut [u8], scales: &mut [u8]) {
    let scales = find_scales(values, len, 127.0, scales);
    for ((values, codes), chunk) in values
        .chunks_exact(len)
        .zip(codes.chunks_exact_mut(len))
        .zip(scales)
    {
        let factor = chunk.scale.recip();
        let mut sum = 0i32;
        for (code, value) in codes.iter_mut().zip(values) {
            let rounded = (value * factor + ROUNDER)
                .to_bits()
                .wrapping_sub(ROUNDER.to_bits()) as i32;
            *code = rounded as u8;
            sum = sum.wrapping_add(rounded);
        }
        chunk.negated_sum = [sum.wrapping_neg() as i16, 0];
        chunk.sum = sum as f32 * chunk.scale;
        chunk.centring = sum.wrapping_mul(-128);
    }
}
