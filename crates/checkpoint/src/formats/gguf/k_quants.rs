//! The K types: integer codes, with scales in two levels.

use std::array::from_fn;

use ops::{Superblock, Weight};

use super::BlockType;
use super::fields::{fields, join, read_f16};

pub const Q2_K: BlockType = BlockType::two_levels("gguf Q2_K", Superblock::Q2K, |block, out| {
    let scales_and_minimums = fields::<32, 4, 16>(block).map(f32::from);
    out.scales.extend(&scales_and_minimums[..16]);
    out.offsets.extend(&scales_and_minimums[16..]);
    out.codes.extend(fields::<256, 2, 32>(&block[16..]));
    out.super_scales.push(read_f16(&block[80..]));
    out.super_offsets.push(-read_f16(&block[82..]));
});

pub const Q3_K: BlockType = BlockType::two_levels("gguf Q3_K", Superblock::Q3K, |block, out| {
    let low = fields::<256, 2, 32>(&block[32..]);
    out.codes.extend(join(fields::<256, 1, 32>(block), low, 2));
    let scales = join(
        fields::<16, 2, 4>(&block[104..]),
        fields::<16, 4, 8>(&block[96..]),
        4,
    );
    out.scales
        .extend(scales.map(|scale| f32::from(scale) - 32.0));
    out.super_scales.push(read_f16(&block[108..]));
});

pub const Q4_K: BlockType = BlockType::two_levels("gguf Q4_K", Superblock::Q4K, |block, out| {
    scales_and_minimums(block, out);
    out.codes.extend(fields::<256, 4, 32>(&block[16..]));
});

pub const Q5_K: BlockType = BlockType::two_levels("gguf Q5_K", Superblock::Q5K, |block, out| {
    scales_and_minimums(block, out);
    let low = fields::<256, 4, 32>(&block[48..]);
    out.codes
        .extend(join(fields::<256, 1, 32>(&block[16..]), low, 4));
});

pub const Q6_K: BlockType = BlockType::two_levels("gguf Q6_K", Superblock::Q6K, |block, out| {
    let low = fields::<256, 4, 64>(block);
    out.codes
        .extend(join(fields::<256, 2, 32>(&block[128..]), low, 4));
    let scales = block[192..208].iter().map(|&scale| f32::from(scale as i8));
    out.scales.extend(scales);
    out.super_scales.push(read_f16(&block[208..]));
});

/// Six bits each. For the last four groups, the low four bits are a nibble, and the high two are
/// the top bits of the first four groups' bytes.
fn scales_and_minimums(block: &[u8], out: &mut Weight) {
    const SCALE: usize = 0;
    const MINIMUM: usize = 1;
    let six_bits = |field: usize| -> [f32; 8] {
        from_fn(|group| {
            let byte = block[4 + 4 * field + group % 4];
            if group < 4 {
                f32::from(byte & 63)
            } else {
                let low = block[8 + group] >> (4 * field) & 15;
                f32::from(byte >> 6 << 4 | low)
            }
        })
    };
    out.scales.extend(six_bits(SCALE));
    out.offsets.extend(six_bits(MINIMUM));
    out.super_scales.push(read_f16(block));
    out.super_offsets.push(-read_f16(&block[2..]));
}
