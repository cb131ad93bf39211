//! Repacks a stored weight, a strip to a task.

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use ops::{Common, Result, Stored, Weight};

use super::{Codec, PackedLayout, bit_fields, superblock};
use crate::disjoint::Disjoint;
use crate::simd::LANES;
use crate::workers::Workers;

/// `bytes` must be zeroed, and as long as the layout says.
pub fn pack(
    workers: &mut Workers,
    layout: &PackedLayout,
    stored: &Stored,
    bytes: &mut [u8],
) -> Result<()> {
    let outputs = layout.spec.outputs;
    let sizes = layout.section_sizes();
    let (codes, rest) = bytes.split_at_mut(sizes.codes);
    let (groups, rest) = rest.split_at_mut(sizes.groups);
    let (output_scales, common_section) = rest.split_at_mut(sizes.output_scales);
    let codes = Disjoint::new(codes);
    let groups = Disjoint::new(groups);
    let output_scales = Disjoint::new(output_scales);
    let common_and_lead = OnceLock::new();
    let failure = OnceLock::new();
    workers.for_each(layout.strips, 0, |strip, _| {
        if failure.get().is_some() {
            return;
        }
        let weight = match stored.read(strip * LANES..outputs.min((strip + 1) * LANES)) {
            Ok(weight) => weight,
            Err(error) => {
                failure.get_or_init(|| error);
                return;
            }
        };
        let code_bytes = layout.strip_bytes();
        let group_bytes = layout.strip_groups_bytes();
        let scale_bytes = sizes.output_scales / layout.strips;
        // SAFETY: each task takes its own strip of each section.
        let (codes, groups, output_scales) = unsafe {
            (
                codes.slice(strip * code_bytes, code_bytes),
                groups.slice(strip * group_bytes, group_bytes),
                output_scales.slice(strip * scale_bytes, scale_bytes),
            )
        };
        if let Codec::Superblock(kind) = layout.codec {
            superblock::pack_strip(kind, &weight, codes);
        } else {
            pack_codes(layout, &weight, codes);
            pack_scales(layout, &weight, groups, cast_slice_mut(output_scales));
        }
        if strip == 0 {
            common_and_lead.get_or_init(|| (weight.common, weight.lead));
        }
    });
    if let Some(error) = failure.into_inner() {
        return Err(error);
    }
    if layout.spec.groups() > 0
        && let Some((common, lead)) = common_and_lead.get()
    {
        pack_common(layout, common, *lead, common_section);
    }
    Ok(())
}

fn pack_codes(layout: &PackedLayout, weight: &Weight, strip: &mut [u8]) {
    let bits = layout.codec.bits();
    let code_bytes = bits.div_ceil(8);
    let mut operands = Vec::new();
    let mut words = Vec::new();
    if bits < 8 {
        let units = layout
            .chunks
            .padded_inputs()
            .div_ceil(bit_fields::UNIT_INPUTS);
        operands.resize(units * bit_fields::UNIT_OPERANDS, 0u32);
        words.resize(units * bits, 0u32);
    }
    let mut padded = vec![0; layout.chunks.padded_inputs() * code_bytes];
    for lane in 0..weight.spec.outputs {
        let mut row = weight.row_codes(lane);
        if row.len() != padded.len() {
            layout.chunks.pad(row, code_bytes, &mut padded);
            row = &padded;
        }
        if bits < 8 {
            cast_slice_mut(&mut operands)[..row.len()].copy_from_slice(row);
            bit_fields::pack(bits, &operands, &mut words);
            row = cast_slice(&words);
        }
        layout.codec.write_lane(strip, lane, row);
    }
}

fn pack_scales(
    layout: &PackedLayout,
    weight: &Weight,
    groups: &mut [u8],
    output_scales: &mut [f32],
) {
    let num_groups = layout.spec.groups();
    let float = layout.spec.scale;
    output_scales.fill(1.0);
    for lane in 0..weight.spec.outputs {
        for group in 0..num_groups {
            let index = lane * num_groups + group;
            let bytes = &mut groups[group * layout.group_bytes()..];
            if layout.has_group_scales() {
                float.encode_into(&[weight.scales[index]], &mut bytes[lane * float.bytes()..]);
            } else {
                output_scales[lane] = weight.scales[index];
            }
            if layout.spec.form.has_offsets() {
                let offset_bytes = &mut bytes[layout.offsets_start() + lane * float.bytes()..];
                float.encode_into(&[weight.offsets[index]], offset_bytes);
            }
            if layout.spec.form.has_zeros() {
                bytes[layout.zeros_start() + lane] = weight.zeros[index];
            }
        }
    }
}

/// The codebook's levels, the order of the inputs and their scales, as far as the weight has them.
/// The last byte is the first row's [`Weight::lead`].
fn pack_common(layout: &PackedLayout, common: &Common, lead: usize, section: &mut [u8]) {
    let levels: &[u8] = cast_slice(&common.levels);
    let order = cast_slice(common.order.as_deref().unwrap_or_default());
    let input_scale = cast_slice(common.input_scale.as_deref().unwrap_or_default());
    let joined = [levels, order, input_scale].concat();
    section[..joined.len()].copy_from_slice(&joined);
    if layout.spec.runs_on {
        section[section.len() - 1] = lead as u8;
    }
}
