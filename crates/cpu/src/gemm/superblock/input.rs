//! Activations for weights in superblocks: int8, with one scale for a superblock, as in llama.cpp.

use bytemuck::{Pod, Zeroable, cast};
use ops::Superblock;

use crate::simd::ROUNDER;
use crate::weights::superblock::{OPERANDS, in_input_order};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct QuantizedInputs {
    pub codes: [u32; OPERANDS],
    /// The codes' sums, in pairs: eight for groups of 16, and then four for groups of 32.
    pub sums: [[i16; 2]; 12],
    pub scale: f32,
    padding: [u32; 3],
}

impl QuantizedInputs {
    #[inline(always)]
    pub fn quantize(&mut self, values: &[f32; Superblock::INPUTS]) {
        // Magnitudes order as their bits do, and integer reductions vectorize.
        let mut absmax = 1e-30f32.to_bits();
        for value in values {
            absmax = absmax.max(value.abs().to_bits());
        }
        self.scale = f32::from_bits(absmax) * (1.0 / 127.0);
        let inverse_scale = self.scale.recip();
        let mut codes = [0; Superblock::INPUTS];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse_scale + ROUNDER).to_bits() as u8;
        }
        self.codes = in_input_order(&codes);
        let mut sums = [0; 24];
        for (sum, codes) in sums.iter_mut().zip(codes.as_chunks::<16>().0) {
            // Unsigned bytes have an instruction for their sum.
            let mut biased = 0u32;
            for code in codes {
                biased = biased.wrapping_add(u32::from(code ^ 128));
            }
            *sum = (biased as i16).wrapping_sub(16 * 128);
        }
        for group in 0..8 {
            sums[16 + group] = sums[2 * group].wrapping_add(sums[2 * group + 1]);
        }
        self.sums = cast(sums);
    }
}
