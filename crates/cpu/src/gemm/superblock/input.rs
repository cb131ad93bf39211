//! Activations for weights in superblocks: int8, with one scale for a superblock, as in llama.cpp.

use bytemuck::{Pod, Zeroable, cast};
use ops::Superblock;

use crate::simd::{ROUNDER, Simd};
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
    pub fn quantize<S: Simd>(&mut self, s: S, values: &[f32; Superblock::INPUTS]) {
        // Magnitudes order as their bits do, and integer reductions vectorize.
        let mut absmax = 1e-30f32.to_bits();
        for value in values {
            absmax = absmax.max(value.abs().to_bits());
        }
        self.scale = f32::from_bits(absmax) * (1.0 / 127.0);
        let inverse_scale = self.scale.recip();
        let mut codes = [0u8; Superblock::INPUTS];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse_scale + ROUNDER).to_bits() as u8;
        }
        self.codes = in_input_order(&codes);
        let mut sums = [0i16; 24];
        let vectors: [S::V; 4] = cast(codes);
        for index in 0..4 {
            let quads =
                s.dot_small_bytes(s.splat_bits(0), s.splat_bits(0x0101_0101), vectors[index]);
            let quads: [[i32; 4]; 4] = cast(quads);
            for group in 0..4 {
                let [a, b, c, d] = quads[group];
                sums[4 * index + group] = a.wrapping_add(b).wrapping_add(c.wrapping_add(d)) as i16;
            }
        }
        for group in 0..8 {
            sums[16 + group] = sums[2 * group].wrapping_add(sums[2 * group + 1]);
        }
        self.sums = cast(sums);
    }
}
