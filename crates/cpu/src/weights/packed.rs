//! A weight in the kernels' layout.

use std::sync::Arc;

use bytemuck::cast_slice;
use ops::{ActivationQuant, Common, Form, Result, Stored, Weight, WeightSpec, ZeroPoint};

use super::arena::{Arena, ArenaSlice};
use super::codebook::{INT8_ZERO_POINT, LookupTable};
use super::pack::pack;
use super::{Codec, PackedLayout, bit_fields, superblock};
use crate::Level;
use crate::level::match_level;
use crate::simd::{LANES, LINE};
use crate::workers::Workers;

pub struct PackedWeight {
    pub layout: PackedLayout,
    pub rounding: Option<Arc<ActivationQuant>>,
    memory: ArenaSlice,
    /// Where the sections after the codes begin.
    groups_start: usize,
    output_scales_start: usize,
    common_start: usize,
    /// The integer that each 4-bit code stands for, repeated to fill a line.
    pub table: [u8; LINE],
    /// What all products are multiplied by.
    pub global_scale: f32,
    /// The zero point of every group, if they all have the same.
    pub zero: Option<u8>,
    /// How far a narrow code's operand can lie from its zero point.
    pub max_distance: u8,
    level: Level,
    /// Whether it has an order of inputs that moves any of them.
    reorders_inputs: bool,
}

impl PackedWeight {
    pub fn load(workers: &mut Workers, arena: &mut Arena, stored: &Stored) -> Result<Self> {
        let layout = PackedLayout::new(&stored.spec, workers.level);
        let memory = arena.take(layout.bytes(), |bytes| {
            pack(workers, &layout, stored, bytes)
        })?;
        let sizes = layout.section_sizes();
        let mut packed = Self {
            layout,
            rounding: stored.rounding.clone(),
            memory,
            groups_start: sizes.codes,
            output_scales_start: sizes.codes + sizes.groups,
            common_start: sizes.codes + sizes.groups + sizes.output_scales,
            table: std::array::from_fn(|code| code as u8 % 16),
            global_scale: layout.codec.unpack_scale(),
            zero: None,
            max_distance: u8::MAX,
            level: workers.level,
            reorders_inputs: layout.spec.permuted,
        };
        packed.reorders_inputs = packed.order().is_some_and(|order| !order.is_sorted());
        match layout.spec.form {
            _ if layout.spec.superblock.is_some() => return Ok(packed),
            Form::Affine {
                zero: ZeroPoint::Fixed(zero),
                ..
            } => packed.zero = Some(zero),
            Form::Affine { .. } => packed.zero = packed.uniform_zero(),
            Form::Binary => packed.zero = Some(1),
            Form::Codebook => packed.load_codebook(),
            Form::Dense(_) | Form::Fp8 => {}
        }
        if layout.codec.has_bit_fields() || layout.codec == Codec::Int4AsInt8 {
            packed.max_distance = packed.max_distance_from_zero();
        }
        Ok(packed)
    }

    fn load_codebook(&mut self) {
        let table = if self.layout.codec == Codec::Int4AsInt16 {
            LookupTable::int16(self.levels())
        } else {
            self.zero = Some(INT8_ZERO_POINT);
            LookupTable::int8(self.levels())
        };
        self.table = table.entries;
        self.global_scale = table.scale;
    }

    fn max_distance_from_zero(&self) -> u8 {
        if self.layout.spec.form == Form::Codebook {
            let distances = self
                .table
                .iter()
                .map(|level| level.abs_diff(INT8_ZERO_POINT));
            return distances.fold(0, u8::max);
        }
        let max_code = u8::MAX >> (8 - self.layout.spec.form.bits());
        match self.zero {
            Some(zero) => zero.max(max_code.saturating_sub(zero)),
            None => self.zeros().fold(max_code, u8::max),
        }
    }

    #[inline(always)]
    pub fn codes(&self, strip: usize) -> &[u8] {
        &self.memory.bytes()[strip * self.layout.strip_bytes()..][..self.layout.strip_bytes()]
    }

    /// The scales, offsets and zero points of each group of a strip.
    #[inline(always)]
    pub fn groups(&self, strip: usize) -> &[u8] {
        let bytes = self.layout.strip_groups_bytes();
        &self.memory.bytes()[self.groups_start + strip * bytes..][..bytes]
    }

    #[inline(always)]
    pub fn output_scales(&self, strip: usize) -> &[f32; LANES] {
        let section = &self.memory.bytes()[self.output_scales_start..self.common_start];
        cast_slice(section).get(strip).unwrap_or(&[1.0; LANES])
    }

    fn levels(&self) -> &[f32] {
        cast_slice(&self.memory.bytes()[self.common_start..][..LINE])
    }

    /// One of the arrays after the levels, which have four bytes for each input.
    fn per_input_array(&self, index: usize) -> &[u8] {
        let bytes = self.layout.spec.inputs * 4;
        &self.memory.bytes()[self.common_start + LINE + index * bytes..][..bytes]
    }

    /// See [`Common::order`].
    pub fn order(&self) -> Option<&[u32]> {
        self.reorders_inputs
            .then(|| cast_slice(self.per_input_array(0)))
    }

    /// See [`Common::input_scale`].
    pub fn input_scale(&self) -> Option<&[f32]> {
        let spec = &self.layout.spec;
        let index = if spec.permuted { 1 } else { 0 };
        spec.input_scaled
            .then(|| cast_slice(self.per_input_array(index)))
    }

    /// See [`Weight::lead`].
    pub fn lead(&self, output: usize) -> usize {
        let first_lead = self.memory.bytes().last().copied().unwrap_or(0);
        self.layout.spec.lead_after(first_lead.into(), output)
    }

    fn zeros(&self) -> impl Iterator<Item = u8> {
        let layout = &self.layout;
        let zeros_of_strip = move |strip| {
            let lanes = LANES.min(layout.spec.outputs - strip * LANES);
            let groups = self.groups(strip).chunks(layout.group_bytes());
            groups.flat_map(move |group| &group[layout.zeros_start()..][..lanes])
        };
        (0..layout.strips).flat_map(zeros_of_strip).copied()
    }

    /// Symmetric checkpoints often store zero points all the same, and the kernel is faster without
    /// them.
    fn uniform_zero(&self) -> Option<u8> {
        let first = self.zeros().next()?;
        self.zeros().all(|zero| zero == first).then_some(first)
    }

    /// One output's row, so that a tied embedding can be read from the packed LM head.
    pub fn unpack_row(&self, output: usize) -> Weight {
        let layout = &self.layout;
        let spec = layout.spec;
        let strip = output / LANES;
        let lane = output % LANES;
        if let Some(kind) = spec.superblock {
            let codes = self.codes(strip);
            return Weight {
                common: self.common(),
                ..match_level!(self.level, |s| superblock::unpack_row(s, kind, codes, lane))
            };
        }
        let codes = self.unpack_codes(strip, lane);
        let mut row = Weight::new(WeightSpec { outputs: 1, ..spec }, codes, Vec::new());
        row.lead = self.lead(output);
        for group in 0..spec.groups() {
            let bytes = &self.groups(strip)[group * layout.group_bytes()..];
            let float_at = |start: usize| {
                let mut value = [0.0];
                spec.scale
                    .decode_into(&bytes[start + lane * spec.scale.bytes()..], &mut value);
                value[0]
            };
            if layout.has_group_scales() {
                row.scales.push(float_at(0));
            } else {
                row.scales.push(self.output_scales(strip)[lane]);
            }
            if spec.form.has_offsets() {
                row.offsets.push(float_at(layout.offsets_start()));
            }
            if spec.form.has_zeros() {
                row.zeros.push(bytes[layout.zeros_start() + lane]);
            }
        }
        if spec.groups() > 0 {
            row.common = self.common();
        }
        row
    }

    fn common(&self) -> Arc<Common> {
        Arc::new(Common {
            levels: std::array::from_fn(|code| self.levels()[code]),
            order: self.order().map(Vec::from),
            input_scale: self.input_scale().map(Vec::from),
        })
    }

    /// One lane's codes, without padding, and with a byte for each narrow code.
    fn unpack_codes(&self, strip: usize, lane: usize) -> Vec<u8> {
        let PackedLayout {
            spec,
            codec,
            chunks,
            ..
        } = self.layout;
        let offsets = [0, 1, 2, 3].map(|byte| codec.byte_offset(lane, byte));
        let lines = self.codes(strip).as_chunks::<LINE>().0;
        let words = lines.iter().map(|line| offsets.map(|offset| line[offset]));
        let padded: Vec<u8> = match codec {
            _ if codec.has_bit_fields() => {
                let words = Vec::from_iter(words.map(u32::from_le_bytes));
                let units = words.chunks(codec.bits());
                units
                    .flat_map(|unit| bit_fields::unpack_lane(codec.bits(), unit))
                    .collect()
            }
            Codec::Int4AsInt8 | Codec::Int4AsInt16 => words
                .flat_map(|word| [word.map(|byte| byte & 15), word.map(|byte| byte >> 4)])
                .flatten()
                .collect(),
            _ => words.flatten().collect(),
        };
        let code_bytes = spec.form.bits().div_ceil(8);
        let mut codes = Vec::with_capacity(spec.inputs * code_bytes);
        for start in (0..spec.inputs).step_by(chunks.run) {
            let len = chunks.run.min(spec.inputs - start);
            codes.extend(&padded[chunks.padded_index(start) * code_bytes..][..len * code_bytes]);
        }
        codes
    }
}
