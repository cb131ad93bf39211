//! A weight in the kernels' layout: packing it, and reading a row back.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{Common, Form, Result, Rounding, Stored, Weight, Zero};

use crate::arena::{Arena, Blob};
use crate::layout::{Codec, Layout, TOP_WORDS};
use crate::memory::Disjoint;
use crate::simd::{LANES, LINE};
use crate::workers::Workers;

pub struct Packed {
    pub layout: Layout,
    pub rounding: Option<Arc<Rounding>>,
    blob: Blob,
    starts: [usize; 4],
    /// The integer that each 4-bit code stands for, repeated to fill a line.
    pub table: [u8; LINE],
    /// What all products are multiplied by.
    pub gain: f32,
    /// The zero of every group, if they all have the same.
    pub zero: Option<u8>,
    /// Whether 4-bit codes lie within 127 of their zeros, as they do unless a file is very odd, and
    /// whether within 64.
    pub spans_a_byte: bool,
    pub spans_seven_bits: bool,
    /// Whether the stored order of inputs moves any of them.
    reorders: bool,
}

impl Packed {
    pub fn load(workers: &mut Workers, arena: &mut Arena, stored: &Stored) -> Result<Self> {
        let layout = Layout::new(&stored.spec, workers.level);
        let blob = arena.take(layout.bytes(), |bytes| {
            pack(workers, &layout, stored, bytes)
        })?;
        let [codes, groups, scales, _] = layout.sections();
        let starts = [0, codes, codes + groups, codes + groups + scales];
        let table = std::array::from_fn(|code| code as u8 % 16);
        let mut packed = Self {
            layout,
            rounding: stored.rounding.clone(),
            blob,
            starts,
            table,
            gain: layout.codec.gain(),
            zero: None,
            spans_a_byte: false,
            spans_seven_bits: false,
            reorders: true,
        };
        packed.reorders = packed.order().is_some_and(|order| !order.is_sorted());
        match layout.spec.form {
            Form::Affine {
                zero: Zero::Fixed(zero),
                ..
            } => packed.zero = Some(zero),
            Form::Affine { .. } => packed.zero = packed.only_zero(),
            Form::Codebook if layout.codec == Codec::Int4AsInt16 => {
                (packed.table, packed.gain) = as_words(packed.levels())
            }
            Form::Codebook => (packed.table, packed.gain, packed.zero) = as_bytes(packed.levels()),
            Form::Dense(_) | Form::Fp8 => {}
        }
        let reach = match (layout.spec.form, packed.zero) {
            _ if layout.codec != Codec::Int4 => u8::MAX,
            (Form::Codebook, _) => packed
                .table
                .iter()
                .map(|level| level.abs_diff(128))
                .fold(0, u8::max),
            (_, Some(zero)) => zero,
            (_, None) => packed.zeros().fold(0, u8::max),
        };
        packed.spans_a_byte = reach <= 127;
        packed.spans_seven_bits = reach <= 64;
        Ok(packed)
    }

    #[inline(always)]
    pub fn codes(&self, strip: usize) -> &[u8] {
        &self.blob.bytes()[strip * self.layout.strip_bytes()..][..self.layout.strip_bytes()]
    }

    #[inline(always)]
    pub fn groups(&self, strip: usize) -> &[u8] {
        let bytes = self.layout.strip_groups_bytes();
        &self.blob.bytes()[self.starts[1] + strip * bytes..][..bytes]
    }

    #[inline(always)]
    pub fn output_scales(&self, strip: usize) -> &[f32; LANES] {
        cast_slice(&self.blob.bytes()[self.starts[2]..self.starts[3]])
            .get(strip)
            .unwrap_or(&[1.0; LANES])
    }

    fn levels(&self) -> &[f32] {
        cast_slice(&self.blob.bytes()[self.starts[3]..][..LINE])
    }

    fn per_input(&self, index: usize) -> &[u8] {
        let bytes = self.layout.spec.inputs * 4;
        &self.blob.bytes()[self.starts[3] + LINE + index * bytes..][..bytes]
    }

    pub fn order(&self) -> Option<&[u32]> {
        (self.layout.spec.permuted && self.reorders).then(|| cast_slice(self.per_input(0)))
    }

    pub fn input_scale(&self) -> Option<&[f32]> {
        self.layout
            .spec
            .input_scaled
            .then(|| cast_slice(self.per_input(self.layout.spec.permuted.into())))
    }

    /// See [`Weight::lead`]. The first output's is the blob's last byte.
    pub fn lead(&self, output: usize) -> usize {
        let spec = &self.layout.spec;
        spec.lead_after(
            self.blob.bytes().last().copied().unwrap_or(0).into(),
            output,
        )
    }

    fn zeros(&self) -> impl Iterator<Item = u8> {
        let layout = &self.layout;
        (0..layout.strips)
            .flat_map(move |strip| {
                let lanes = LANES.min(layout.spec.outputs - strip * LANES);
                self.groups(strip)
                    .chunks(layout.group_bytes())
                    .flat_map(move |group| &group[layout.zeros_at()..][..lanes])
            })
            .copied()
    }

    /// Symmetric checkpoints often store zeros all the same, and the kernel is faster without them.
    fn only_zero(&self) -> Option<u8> {
        let first = self.zeros().next()?;
        self.zeros().all(|zero| zero == first).then_some(first)
    }

    /// Unpacks one output's row, so that an embedding can be gathered from the head that it is tied
    /// to.
    pub fn row(&self, output: usize) -> Weight {
        let layout = &self.layout;
        let spec = self.layout.spec;
        let strip = output / LANES;
        let lane = output % LANES;
        let places = [0, 1, 2, 3].map(|byte| layout.codec.place(lane, byte));
        let words = self
            .codes(strip)
            .as_chunks::<LINE>()
            .0
            .iter()
            .map(|line| places.map(|place| line[place]));
        let padded: Vec<u8> = match layout.codec {
            Codec::Int4 | Codec::Int4AsInt16 => words
                .flat_map(|word| [word.map(|b| b & 15), word.map(|b| b >> 4)])
                .flatten()
                .collect(),
            _ => words.flatten().collect(),
        };
        let width = spec.form.bits().div_ceil(8);
        let mut codes = Vec::with_capacity(spec.inputs * width);
        for start in (0..spec.inputs).step_by(layout.chunks.run) {
            let len = layout.chunks.run.min(spec.inputs - start);
            codes.extend(&padded[layout.chunks.place(start) * width..][..len * width]);
        }
        let mut row = Weight::new(ops::WeightSpec { outputs: 1, ..spec }, codes, Vec::new());
        row.lead = self.lead(output);
        for group in 0..spec.groups() {
            let bytes = &self.groups(strip)[group * layout.group_bytes()..];
            let float = |at: usize| {
                let mut value = [0.0];
                spec.scale
                    .decode_into(&bytes[at + lane * spec.scale.bytes()..], &mut value);
                value[0]
            };
            row.scales.push(if layout.scales_groups() {
                float(0)
            } else {
                self.output_scales(strip)[lane]
            });
            row.offsets
                .extend(spec.form.has_offsets().then(|| float(layout.offsets_at())));
            row.zeros.extend(
                spec.form
                    .has_zeros()
                    .then(|| bytes[layout.zeros_at() + lane]),
            );
        }
        if spec.groups() > 0 {
            let levels = std::array::from_fn(|code| self.levels()[code]);
            let order = self.order().map(Vec::from);
            let input_scale = self.input_scale().map(Vec::from);
            row.common = Common {
                levels,
                order,
                input_scale,
            }
            .into();
        }
        row
    }
}

/// The step in which a codebook's levels round best, if the largest is one of `tops` steps. Of
/// exact steps it takes the longest, since small codes multiply faster on AVX2.
fn best_step(levels: &[f32], tops: RangeInclusive<u16>) -> f32 {
    let largest = levels
        .iter()
        .fold(f32::MIN_POSITIVE, |largest, level| largest.max(level.abs()));
    let error = |step: &f32| {
        levels
            .iter()
            .map(|level| (level - (level / step).round() * step).powi(2))
            .sum::<f32>()
    };
    let steps = tops.map(|top| largest / f32::from(top));
    let exact = steps
        .clone()
        .find(|step| error(step) < (largest * 1e-6).powi(2));
    exact
        .or_else(|| steps.min_by(|a, b| error(a).total_cmp(&error(b))))
        .unwrap_or(1.0)
}

/// Levels as bytes around 128, with their step. That is exact for E2M1, and within 0.4% of the
/// largest level for nf4.
fn as_bytes(levels: &[f32]) -> ([u8; LINE], f32, Option<u8>) {
    let step = best_step(levels, 32..=127);
    (
        std::array::from_fn(|code| ((levels[code % 16] / step).round() + 128.0) as u8),
        step,
        Some(128),
    )
}

fn as_words(levels: &[f32]) -> ([u8; LINE], f32) {
    let step = best_step(levels, TOP_WORDS[0] as u16 - 127..=TOP_WORDS[0] as u16);
    (
        cast::<[i16; LINE / 2], _>(std::array::from_fn(|code| {
            (levels[code % 16] / step).round() as i16
        })),
        step,
    )
}

fn pack(workers: &mut Workers, layout: &Layout, stored: &Stored, bytes: &mut [u8]) -> Result<()> {
    let outputs = layout.spec.outputs;
    let [codes_bytes, groups_bytes, scales_bytes, _] = layout.sections();
    let (codes, rest) = bytes.split_at_mut(codes_bytes);
    let (groups, rest) = rest.split_at_mut(groups_bytes);
    let (scales, common) = rest.split_at_mut(scales_bytes);
    let codes = Disjoint::new(codes);
    let groups = Disjoint::new(groups);
    let scales = Disjoint::new(scales);
    let shared = OnceLock::new();
    let failure = OnceLock::new();
    workers.for_each(layout.strips, 0, |strip, _| {
        let weight = match failure
            .get()
            .is_none()
            .then(|| stored.read(strip * LANES..outputs.min((strip + 1) * LANES)))
        {
            Some(Ok(weight)) => weight,
            Some(Err(error)) => return drop(failure.set(error)),
            None => return,
        };
        let sizes = [
            layout.strip_bytes(),
            layout.strip_groups_bytes(),
            scales_bytes / layout.strips,
        ];
        // SAFETY: each task takes its own strip of each section.
        let [codes, groups, scales] = unsafe {
            [
                codes.slice(strip * sizes[0], sizes[0]),
                groups.slice(strip * sizes[1], sizes[1]),
                scales.slice(strip * sizes[2], sizes[2]),
            ]
        };
        pack_codes(layout, &weight, codes);
        pack_scales(layout, &weight, groups, cast_slice_mut(scales));
        if strip == 0 {
            shared.get_or_init(|| (weight.common, weight.lead));
        }
    });
    if let Some(error) = failure.into_inner() {
        return Err(error);
    }
    if let Some((shared, lead)) = shared.get().filter(|_| layout.spec.groups() > 0) {
        let order = shared.order.as_deref().unwrap_or_default();
        let input_scale = shared.input_scale.as_deref().unwrap_or_default();
        let joined = [
            cast_slice::<_, u8>(&shared.levels),
            cast_slice(order),
            cast_slice(input_scale),
        ]
        .concat();
        common[..joined.len()].copy_from_slice(&joined);
        if layout.spec.runs_on {
            common[common.len() - 1] = *lead as u8;
        }
    }
    Ok(())
}

fn pack_codes(layout: &Layout, weight: &Weight, strip: &mut [u8]) {
    let width = layout.spec.form.bits().div_ceil(8);
    let mut padded = vec![0; layout.chunks.padded_inputs() * width];
    let mut nibbles = Vec::new();
    for lane in 0..weight.spec.outputs {
        let mut row = weight.row_codes(lane);
        if row.len() != padded.len() {
            layout.chunks.pad(row, width, &mut padded);
            row = &padded;
        }
        if layout.spec.form.bits() == 4 {
            nibbles.clear();
            nibbles.extend(row.as_chunks::<8>().0.iter().map(|codes| {
                let codes = u64::from_le_bytes(*codes) & 0x0f0f_0f0f_0f0f_0f0f;
                (codes | codes >> 28) as u32
            }));
            row = cast_slice(&nibbles);
        }
        layout.codec.write_lane(strip, lane, row);
    }
}

fn pack_scales(layout: &Layout, weight: &Weight, groups: &mut [u8], output_scales: &mut [f32]) {
    let count = layout.spec.groups();
    let float = layout.spec.scale;
    output_scales.fill(1.0);
    for lane in 0..weight.spec.outputs {
        for group in 0..count {
            let at = lane * count + group;
            let bytes = &mut groups[group * layout.group_bytes()..];
            if layout.scales_groups() {
                float.encode_into(&[weight.scales[at]], &mut bytes[lane * float.bytes()..]);
            } else {
                output_scales[lane] = weight.scales[at];
            }
            if layout.spec.form.has_offsets() {
                float.encode_into(
                    &[weight.offsets[at]],
                    &mut bytes[layout.offsets_at() + lane * float.bytes()..],
                );
            }
            if layout.spec.form.has_zeros() {
                bytes[layout.zeros_at() + lane] = weight.zeros[at];
            }
        }
    }
}
