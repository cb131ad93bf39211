//! The IQ types with scales in two levels. Below four bits, a block holds signs and the indices of
//! points in a grid.

use std::array::from_fn;

use ops::{Float, SIGN_BIT, Superblock, Weight};

use super::BlockType;
use super::fields::{fields, join, read_f16, read_u16, read_u32};

/// Runs of eight inputs in a block.
const OCTETS: usize = Superblock::INPUTS / 8;

pub const IQ4_XS: BlockType =
    BlockType::two_levels("gguf IQ4_XS", Superblock::Iq4Xs, |block, out| {
        out.super_scales.push(read_f16(block));
        let scales = join(
            fields::<8, 2, 1>(&block[2..]),
            fields::<8, 4, 1>(&block[4..]),
            4,
        );
        out.scales
            .extend(scales.map(|scale| f32::from(scale) - 32.0));
        out.codes.extend(fields::<256, 4, 16>(&block[8..]));
    });

pub const IQ3_XXS: BlockType =
    BlockType::two_levels("gguf IQ3_XXS", Superblock::Iq3Xxs, |block, out| {
        out.super_scales.push(read_f16(block));
        let signs = scales_and_even_signs(from_fn(|group| read_u32(&block[66 + 4 * group..])), out);
        push_points(
            Superblock::Iq3Xxs,
            |point| block[2 + point].into(),
            &signs,
            out,
        );
    });

pub const IQ3_S: BlockType = BlockType::two_levels("gguf IQ3_S", Superblock::Iq3S, |block, out| {
    out.super_scales.push(read_f16(block));
    out.scales
        .extend(fields::<8, 4, 1>(&block[106..]).map(odd_scale));
    let high = fields::<64, 1, 1>(&block[66..]);
    let index = |point: usize| u16::from_le_bytes([block[2 + point], high[point]]);
    push_points(Superblock::Iq3S, index, &block[74..], out);
});

pub const IQ2_XXS: BlockType =
    BlockType::two_levels("gguf IQ2_XXS", Superblock::Iq2Xxs, |block, out| {
        out.super_scales.push(read_f16(block));
        let signs = scales_and_even_signs(from_fn(|group| read_u32(&block[6 + 8 * group..])), out);
        let index = |point: usize| block[2 + point / 4 * 8 + point % 4].into();
        push_points(Superblock::Iq2Xxs, index, &signs, out);
    });

pub const IQ2_XS: BlockType =
    BlockType::two_levels("gguf IQ2_XS", Superblock::Iq2Xs, |block, out| {
        out.super_scales.push(read_f16(block));
        out.scales
            .extend(fields::<16, 4, 1>(&block[66..]).map(odd_scale));
        let words: [u16; OCTETS] = from_fn(|point| read_u16(&block[2 + 2 * point..]));
        let signs = words.map(|word| with_even_parity((word >> 9) as u8));
        push_points(Superblock::Iq2Xs, |point| words[point] & 511, &signs, out);
    });

pub const IQ2_S: BlockType = BlockType::two_levels("gguf IQ2_S", Superblock::Iq2S, |block, out| {
    out.super_scales.push(read_f16(block));
    out.scales
        .extend(fields::<16, 4, 1>(&block[74..]).map(odd_scale));
    let high = fields::<OCTETS, 2, 1>(&block[66..]);
    let index = |point: usize| u16::from_le_bytes([block[2 + point], high[point]]);
    push_points(Superblock::Iq2S, index, &block[34..], out);
});

/// A group's word has the high three bits of its four indices, three of scale, and a sign.
pub const IQ1_S: BlockType = BlockType::two_levels("gguf IQ1_S", Superblock::Iq1S, |block, out| {
    out.super_scales.push(read_f16(block));
    let words: [u16; 8] = from_fn(|group| read_u16(&block[34 + 2 * group..]));
    out.scales
        .extend(words.map(|word| odd_scale((word >> 12 & 7) as u8)));
    let high = |point: usize| words[point / 4] >> (point % 4 * 3) & 7;
    let index = |point: usize| high(point) << 8 | u16::from(block[2 + point]);
    let signs: [u8; OCTETS] = from_fn(|point| (words[point / 4] >> 15) as u8 * 0xff);
    push_points(Superblock::Iq1S, index, &signs, out);
});

/// Each of four words has four groups' scales, and a nibble of the block's.
pub const IQ1_M: BlockType = BlockType::two_levels("gguf IQ1_M", Superblock::Iq1M, |block, out| {
    let words: [u16; 4] = from_fn(|word| read_u16(&block[48 + 2 * word..]));
    let bits = words
        .iter()
        .rev()
        .fold(0, |bits, word| bits << 4 | word >> 12);
    out.super_scales.push(Float::F16.decode(bits.into()));
    let scale = |group: usize| odd_scale((words[group / 4] >> (group % 4 * 3) & 7) as u8);
    out.scales.extend((0..16).map(scale));
    let nibbles = fields::<OCTETS, 4, 1>(&block[32..]);
    let index = |point: usize| u16::from_le_bytes([block[point], nibbles[point] & 7]);
    let signs = nibbles.map(|nibble| (nibble >> 3) * 0xff);
    push_points(Superblock::Iq1M, index, &signs, out);
});

fn odd_scale(field: u8) -> f32 {
    f32::from(2 * field + 1)
}

/// Adds the eighth sign to seven.
fn with_even_parity(signs: u8) -> u8 {
    signs | (signs.count_ones() as u8 & 1) << 7
}

/// A group's word has seven signs for each of its octets, and then its scale.
fn scales_and_even_signs(words: [u32; 8], out: &mut Weight) -> [u8; OCTETS] {
    out.scales
        .extend(words.map(|word| odd_scale((word >> 28) as u8)));
    from_fn(|octet| with_even_parity((words[octet / 4] >> (octet % 4 * 7) & 127) as u8))
}

/// Adds a block's codes. `signs` has a bit for each.
#[inline(always)]
fn push_points(
    superblock: Superblock,
    index: impl Fn(usize) -> u16,
    signs: &[u8],
    out: &mut Weight,
) {
    let (grid, _) = superblock.grid().expect("a grid type");
    let mut codes = fields::<256, 1, 1>(signs);
    for (point, codes) in codes.chunks_exact_mut(grid.inputs).enumerate() {
        let index = index(point).into();
        for (input, code) in codes.iter_mut().enumerate() {
            *code = (*code * SIGN_BIT) | grid.code(index, input);
        }
    }
    out.codes.extend(codes);
}
