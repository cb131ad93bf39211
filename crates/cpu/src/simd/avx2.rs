//! AVX2, with or without AVX-VNNI. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LargeTable, Simd, intrinsics};
use crate::Level;

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

type Pair = [__m256; 2];

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn new() -> Self {
        assert!(if VNNI { Level::AvxVnni } else { Level::Avx2 }.is_available());
        Self(())
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn plain<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut v: __m256) -> __m256 {
    // SAFETY: no instruction at all.
    unsafe { asm!("/* {0} */", inout(ymm_reg) v, options(nomem, nostack, preserves_flags)) };
    v
}

/// For indices below 256. A shuffle gives zero for a negative index, so each index gets the
/// differences up to its own sixteen entries.
///
/// # Safety
///
/// The CPU must have AVX2.
#[inline(always)]
unsafe fn look_up_by_shuffles(table: &LargeTable, indices: Pair) -> Pair {
    // SAFETY: the caller's promise.
    unsafe {
        let indices = _mm256_packus_epi16(cast(indices[0]), cast(indices[1]));
        let mut rest = _mm256_and_si256(indices, _mm256_set1_epi8(127));
        let mut found = [[_mm256_setzero_si256(); 2]; 2];
        for step in 0..8 {
            for half in 0..2 {
                for byte in 0..2 {
                    let differences = cast([table.differences[half * 8 + step][byte]; 2]);
                    let sum =
                        _mm256_xor_si256(found[half][byte], _mm256_shuffle_epi8(differences, rest));
                    found[half][byte] = cast(opaque(cast(sum)));
                }
            }
            rest = _mm256_sub_epi8(rest, _mm256_set1_epi8(16));
        }
        let low = _mm256_blendv_epi8(found[0][0], found[1][0], indices);
        let high = _mm256_blendv_epi8(found[0][1], found[1][1], indices);
        cast([
            _mm256_unpacklo_epi8(low, high),
            _mm256_unpackhi_epi8(low, high),
        ])
    }
}

/// Applies an intrinsic to each half of its operands.
macro_rules! halves {
    ($operation:ident($($operand:expr),+)) => {
        [cast($operation($(cast($operand[0])),+)), cast($operation($(cast($operand[1])),+))]
    };
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type V = Pair;
    type Integers = Self;

    const FLOAT_ROWS: usize = 6;
    const INTEGER_ROWS: usize = if VNNI { 6 } else { 4 };
    const SHORT_RUN_ROWS: usize = if VNNI { 6 } else { 3 };
    const WIDE_ROWS: usize = 1;
    const CODE_BIAS: i32 = if VNNI { 0 } else { 128 };

    fn for_integers(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `new` has checked for these features.
        unsafe {
            if VNNI {
                with_vnni(kernel)
            } else {
                plain(kernel)
            }
        }
    }

    #[inline(always)]
    fn look_up_large(self, table: &LargeTable, indices: Pair) -> Pair {
        let indices = self.bit_field(indices, 0, table.index_mask() as u32 * 0x0001_0001);
        if table.index_mask() == 255 {
            // SAFETY: `self` proves AVX2.
            return unsafe { look_up_by_shuffles(table, indices) };
        }
        // Plain loads match a gather on Zen, and beat it by far on Intel's CPUs with the microcode
        // against Downfall. From memory, an index costs less than from a vector.
        let indices: [u16; 32] = cast(indices);
        let indices = std::hint::black_box(&indices);
        let mut found = [0u16; 32];
        for half in 0..32 {
            // SAFETY: the indices are masked.
            found[half] = unsafe { *table.entries.get_unchecked(usize::from(indices[half])) };
        }
        cast(found)
    }

    intrinsics! {
        fn in_register(v: Pair) -> Pair { halves!(opaque(v)) }
        fn splat(value: f32) -> Pair { [_mm256_set1_ps(value); 2] }
        fn add(a: Pair, b: Pair) -> Pair { halves!(_mm256_add_ps(a, b)) }
        fn sub(a: Pair, b: Pair) -> Pair { halves!(_mm256_sub_ps(a, b)) }
        fn mul(a: Pair, b: Pair) -> Pair { halves!(_mm256_mul_ps(a, b)) }
        fn div(a: Pair, b: Pair) -> Pair { halves!(_mm256_div_ps(a, b)) }
        fn fma(a: Pair, b: Pair, c: Pair) -> Pair { halves!(_mm256_fmadd_ps(a, b, c)) }
        fn max(a: Pair, b: Pair) -> Pair { halves!(_mm256_max_ps(a, b)) }
        fn min(a: Pair, b: Pair) -> Pair { halves!(_mm256_min_ps(a, b)) }
        fn reduce_sum(v: Pair) -> f32 {
            let [low, high]: [__m128; 2] = cast(_mm256_add_ps(v[0], v[1]));
            let [a, b, c, d]: [f32; 4] = cast(_mm_add_ps(low, high));
            (a + c) + (b + d)
        }
        fn reduce_max(v: Pair) -> f32 {
            let [low, high]: [__m128; 2] = cast(_mm256_max_ps(v[0], v[1]));
            let [a, b, c, d]: [f32; 4] = cast(_mm_max_ps(low, high));
            a.max(c).max(b.max(d))
        }

        fn add_integers(a: Pair, b: Pair) -> Pair { halves!(_mm256_add_epi32(a, b)) }
        fn and(a: Pair, b: Pair) -> Pair { halves!(_mm256_and_ps(a, b)) }
        fn or(a: Pair, b: Pair) -> Pair { halves!(_mm256_or_si256(a, b)) }
        fn xor(a: Pair, b: Pair) -> Pair { halves!(_mm256_xor_si256(a, b)) }
        fn shift_left(a: Pair, bits: u32) -> Pair { halves!(_mm256_sllv_epi32(a, [[bits; 8]; 2])) }
        fn shift_right(a: Pair, bits: u32) -> Pair { halves!(_mm256_srlv_epi32(a, [[bits; 8]; 2])) }
        fn shift_right_signed(a: Pair, bits: u32) -> Pair {
            halves!(_mm256_srav_epi32(a, [[bits; 8]; 2]))
        }
        fn integers_to_floats(a: Pair) -> Pair { halves!(_mm256_cvtepi32_ps(a)) }
        fn add_halves(a: Pair, b: Pair) -> Pair { halves!(_mm256_add_epi16(a, b)) }
        fn mul_halves_low(a: Pair, b: Pair) -> Pair { halves!(_mm256_mullo_epi16(a, b)) }
        fn mul_halves_high(a: Pair, b: Pair) -> Pair { halves!(_mm256_mulhi_epu16(a, b)) }
        fn look_up(table: Pair, indices: Pair) -> Pair {
            halves!(_mm256_shuffle_epi8([table[0]; 2], indices))
        }
        fn look_up_words(table: Pair, indices: Pair) -> Pair {
            // A shuffle reaches sixteen bytes, so the entries' low bytes and high bytes get a
            // table each.
            let even_then_odd = [0u8, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
            let apart = _mm256_shuffle_epi8(cast(table[0]), cast([even_then_odd; 2]));
            let lows = _mm256_permute4x64_epi64::<0x88>(apart);
            let highs = _mm256_permute4x64_epi64::<0xdd>(apart);
            let indices: Pair = halves!(_mm256_and_si256(indices, [[15u16; 16]; 2]));
            let indices: Pair = halves!(_mm256_or_si256(indices, [[0x8000u16; 16]; 2]));
            let lows: Pair = halves!(_mm256_shuffle_epi8([lows; 2], indices));
            let highs: Pair = halves!(_mm256_shuffle_epi8([highs; 2], indices));
            let highs: Pair = halves!(_mm256_sllv_epi32(highs, [[8u32; 8]; 2]));
            halves!(_mm256_or_si256(lows, highs))
        }

        fn widen_bytes(bytes: [u8; 16]) -> Pair {
            let [low, high]: [u64; 2] = cast(bytes);
            halves!(_mm256_cvtepu8_epi32([[low, 0], [high, 0]]))
        }
        fn bytes_to_words(bytes: [i8; 32]) -> Pair {
            halves!(_mm256_cvtepi8_epi16(cast::<_, [__m128i; 2]>(bytes)))
        }
        fn widen_halves(values: [u16; 16]) -> Pair {
            halves!(_mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(values)))
        }
        fn widen_f16(values: [u16; 16]) -> Pair {
            halves!(_mm256_cvtph_ps(cast::<_, [__m128i; 2]>(values)))
        }
        fn widen_fp8(bytes: [u8; 16]) -> Pair {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(bytes)));
            let values: [__m128i; 2] = cast(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)));
            halves!(_mm256_cvtph_ps(values))
        }

        fn dot_bytes(sums: Pair, codes: Pair, inputs: Pair) -> Pair {
            if VNNI {
                return halves!(_mm256_dpbusd_avx_epi32(sums, codes, inputs));
            }
            let pairs = Self(()).dot_byte_pairs(codes, inputs);
            Self(()).add_pairs(sums, pairs)
        }
        fn dot_small_bytes(sums: Pair, codes: Pair, inputs: Pair) -> Pair {
            if VNNI {
                return halves!(_mm256_dpbusd_avx_epi32(sums, codes, inputs));
            }
            let pairs = Self(()).dot_small_byte_pairs(codes, inputs);
            Self(()).add_pairs(sums, pairs)
        }
        fn dot_byte_pairs(codes: Pair, inputs: Pair) -> Pair {
            // Pairs of full-range products overflow 16 bits, so move each weight's sign onto
            // its input.
            let weights: Pair = halves!(_mm256_xor_si256(codes, [[0x80u8; 32]; 2]));
            let magnitudes: Pair = halves!(_mm256_abs_epi8(weights));
            let signed: Pair = halves!(_mm256_sign_epi8(inputs, weights));
            halves!(_mm256_maddubs_epi16(magnitudes, signed))
        }
        fn dot_small_byte_pairs(codes: Pair, inputs: Pair) -> Pair {
            halves!(_mm256_maddubs_epi16(codes, inputs))
        }
        fn dot_words(sums: Pair, a: Pair, b: Pair) -> Pair {
            if VNNI {
                return halves!(_mm256_dpwssd_avx_epi32(sums, a, b));
            }
            halves!(_mm256_add_epi32(sums, Self(()).dot_halves(a, b)))
        }
        fn dot_halves(a: Pair, b: Pair) -> Pair { halves!(_mm256_madd_epi16(a, b)) }
    }
}
