//! A record's scales.
//!
//! The groups' small integers go in *pairs*, of two neighbours in the halves of a lane. Each half
//! is a stream of bits through the lines, with the scales first and any offsets after them. If
//! that ends half-way through a line, the line takes a byte for each half.

use bytemuck::{Pod, Zeroable};
use ops::{Float, Weight};

use super::SuperblockCodec;
use crate::simd::{LANES, LINE, Simd, read, repeat};

const MAX_GROUPS: usize = 16;
const HALF_LINE: usize = LINE / 2;
const HALVES: u32 = 0x0001_0001;

/// How a type stores its groups' integers.
struct Fields {
    bits: usize,
    /// An integer is `first + step * field`.
    first: i8,
    step: i8,
    /// The pairs of scales. The ternary types count as having groups of 32, with no bits.
    pairs: usize,
    /// The bytes that each half of a lane takes.
    bytes: usize,
}

impl Fields {
    const fn of<C: SuperblockCodec>() -> Self {
        let range = C::TYPE.scales();
        let step = if C::TYPE.grid().is_some() { 2 } else { 1 };
        let values = (*range.end() as i32 - *range.start() as i32) / step as i32 + 1;
        // Hidden scales fill one line.
        let bits = if C::HIDES_SCALES {
            4
        } else {
            values.ilog2() as usize
        };
        let pairs = if C::TYPE.group() == 16 { 8 } else { 4 };
        let streams = if C::TYPE.form().has_offsets() { 2 } else { 1 };
        let bytes = streams * pairs * bits / 8;
        let stored_bytes = if C::HIDES_SCALES { 0 } else { bytes };
        let lane_bytes = 4 * C::CODE_LINES + 2 * stored_bytes + 2 * streams;
        assert!(lane_bytes == C::TYPE.bytes(), "the size in a file");
        Self {
            bits,
            first: *range.start(),
            step,
            pairs,
            bytes,
        }
    }
}

/// Where the superblock's scales lie. Its offsets, if it has any, come just before.
const fn super_scales_start<C: SuperblockCodec>() -> usize {
    C::CODES_START - HALF_LINE
}

/// Writes one lane's scales, from superblock `index` of a weight. Returns their first word.
pub fn pack<C: SuperblockCodec>(
    weight: &Weight,
    index: usize,
    lane: usize,
    record: &mut [u8],
) -> u32 {
    let fields = const { Fields::of::<C>() };
    let groups = index * C::TYPE.groups()..(index + 1) * C::TYPE.groups();
    let offsets = weight.offsets.get(groups.clone()).unwrap_or_default();
    let mut streams = [0u64; 2];
    for (position, &integer) in weight.scales[groups].iter().chain(offsets).enumerate() {
        let field = (integer as i32 - i32::from(fields.first)) / i32::from(fields.step);
        streams[position % 2] |= (field as u64) << (position / 2 * fields.bits);
    }
    let streams = streams.map(u64::to_le_bytes);
    if !C::HIDES_SCALES {
        for start in (0..fields.bytes).step_by(2) {
            let width = (fields.bytes - start).min(2);
            let line = &mut record[start / 2 * LINE..];
            for (half, stream) in streams.iter().enumerate() {
                line[(2 * lane + half) * width..][..width]
                    .copy_from_slice(&stream[start..][..width]);
            }
        }
    }
    let start = super_scales_start::<C>() + 2 * lane;
    Float::F16.encode_into(&[weight.super_scales[index]], &mut record[start..]);
    if let Some(&offset) = weight.super_offsets.get(index) {
        Float::F16.encode_into(&[offset], &mut record[start - HALF_LINE..]);
    }
    u32::from_le_bytes([streams[0][0], streams[0][1], streams[1][0], streams[1][1]])
}

/// A record's scales as the kernels use them. A lane's weights are
/// `scale * groups[g] * operand + offset * offsets[g]`, where `offsets` undoes the operands' zero
/// point if the type has no offsets of its own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Scales<V> {
    pub scale: V,
    pub offset: V,
    /// With VNNI, floats that include `scale`. Without, an integer in both halves of a lane.
    pub groups: [V; MAX_GROUPS],
    /// Pairs.
    pub offsets: [V; MAX_GROUPS / 2],
}

// SAFETY: all fields are `V`, so there is no padding.
unsafe impl<V: Pod> Zeroable for Scales<V> {}
// SAFETY: as above.
unsafe impl<V: Pod> Pod for Scales<V> {}

impl<V: Pod> Scales<V> {
    /// Fills in as many groups as the type has. `shared` is the codec's.
    ///
    /// # Safety
    ///
    /// `record` must be readable for a record of this type, and `out` writable.
    #[inline(always)]
    pub unsafe fn unpack<S: Simd<V = V>, C: SuperblockCodec>(
        s: S,
        record: *const u8,
        shared: V,
        out: *mut Self,
    ) {
        let fields = const { Fields::of::<C>() };
        let has_offsets = const { C::TYPE.form().has_offsets() };
        // SAFETY: the caller's promise.
        unsafe {
            let mut lines = [shared; 4];
            if !C::HIDES_SCALES {
                for line in 0..fields.bytes / 2 {
                    lines[line] = read(record.add(line * LINE));
                }
                if fields.bytes % 2 == 1 {
                    let bytes =
                        s.widen_halves(read::<[u16; LANES]>(record.add(fields.bytes / 2 * LINE)));
                    lines[fields.bytes / 2] = s.or(
                        s.bit_field(bytes, 0, 0xff),
                        s.bit_field(bytes, -8, 0xff << 16),
                    );
                }
            }
            let super_scales = record.add(super_scales_start::<C>());
            let scale = s.widen_f16(read(super_scales));
            (*out).scale = scale;
            (*out).offset = if has_offsets {
                s.widen_f16(read(super_scales.sub(HALF_LINE)))
            } else {
                s.mul(scale, s.splat(-f32::from(C::ZERO)))
            };
            repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                if index < fields.pairs {
                    let pair = unpack_pair(s, &fields, &lines, index);
                    (*out).offsets[index] = if has_offsets {
                        unpack_pair(s, &fields, &lines, fields.pairs + index)
                    } else {
                        pair
                    };
                    (*out).groups[2 * index] = group_scale(s, s.shift_left(pair, 16), scale);
                    (*out).groups[2 * index + 1] = group_scale(s, s.bit_field(pair, 0, 0xffff_0000), scale);
                }
            });
        }
    }
}

#[inline(always)]
fn unpack_pair<S: Simd>(s: S, fields: &Fields, lines: &[S::V; 4], index: usize) -> S::V {
    let line = index * fields.bits / 16;
    let shift = index * fields.bits % 16;
    let mask = (1 << fields.bits) - 1;
    let low_mask = mask & 0xffff >> shift;
    let mut pair = s.bit_field(lines[line], shift as i32, low_mask * HALVES);
    if low_mask != mask {
        let rest = s.bit_field(
            lines[line + 1],
            shift as i32 - 16,
            (mask ^ low_mask) * HALVES,
        );
        pair = s.or(pair, rest);
    }
    if fields.step == 2 {
        pair = s.add_halves(pair, pair);
    }
    s.add_halves(
        pair,
        s.splat_bits(u32::from(i16::from(fields.first) as u16) * HALVES),
    )
}

/// From an integer in the high half of each lane.
#[inline(always)]
fn group_scale<S: Simd>(s: S, high: S::V, scale: S::V) -> S::V {
    if S::ADDS_IN_16_BITS {
        s.or(high, s.shift_right(high, 16))
    } else {
        s.mul(s.integers_to_floats(s.shift_right_signed(high, 16)), scale)
    }
}
