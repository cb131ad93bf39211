//! The ternary types.

use ops::Superblock;

use super::BlockType;
use super::fields::{fields, read_f16};

/// A byte is a fraction of 256, whose first digits in base 3 are codes.
pub const TQ1_0: BlockType = BlockType::two_levels("gguf TQ1_0", Superblock::Tq1, |block, out| {
    for (run, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for digit in 0..digits {
            let fractions = run.iter().map(|byte| byte.wrapping_mul(3u8.pow(digit)));
            out.codes
                .extend(fractions.map(|fraction| ((u16::from(fraction) * 3) >> 8) as u8));
        }
    }
    out.scales.push(1.0);
    out.super_scales.push(read_f16(&block[52..]));
});

pub const TQ2_0: BlockType = BlockType::two_levels("gguf TQ2_0", Superblock::Tq2, |block, out| {
    out.codes.extend(fields::<256, 2, 32>(block));
    out.scales.push(1.0);
    out.super_scales.push(read_f16(&block[64..]));
});
