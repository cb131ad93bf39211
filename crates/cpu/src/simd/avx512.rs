//! AVX-512, with or without VNNI and BF16.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice};

use super::{LargeTable, Simd, intrinsics};
use crate::Level;

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool, const BF16: bool>(());

impl<const VNNI: bool, const BF16: bool> Avx512<VNNI, BF16> {
    pub fn new() -> Self {
        let level = match (VNNI, BF16) {
            (_, true) => Level::Avx512Bf16,
            (true, false) => Level::Avx512,
            (false, false) => Level::Avx512Bw,
        };
        assert!(level.is_available());
        Self(())
    }
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn plain<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,avx512vbmi")]
fn with_bf16<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut v: __m512) -> __m512 {
    // SAFETY: no instruction at all.
    unsafe { asm!("/* {0} */", inout(zmm_reg) v, options(nomem, nostack, preserves_flags)) };
    v
}

/// The low bytes and the high bytes of the bf16 value of each positive FP8 code.
const FP8_AS_BF16: [[u8; 128]; 2] = {
    let mut tables = [[0; 128]; 2];
    let mut code = 0;
    while code < 128 {
        let bits = if code < 8 {
            (code as f32 / 512.0).to_bits() >> 16
        } else {
            (code as u32 + (120 << 3)) << 4
        };
        tables[0][code] = bits as u8;
        tables[1][code] = (bits >> 8) as u8;
        code += 1;
    }
    tables
};

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    type V = __m512;
    type Integers = Avx512<VNNI, false>;

    const BF16: bool = BF16;
    const FLOAT_ROWS: usize = 6;
    const INTEGER_ROWS: usize = 3;
    const WIDE_ROWS: usize = 6;
    const CODE_BIAS: i32 = if VNNI { 0 } else { 128 };

    fn for_integers(self) -> Self::Integers {
        Avx512(())
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `new` has checked for these features.
        unsafe {
            match (VNNI, BF16) {
                (_, true) => with_bf16(kernel),
                (true, false) => with_vnni(kernel),
                (false, false) => plain(kernel),
            }
        }
    }

    intrinsics! {
        fn in_register(v: __m512) -> __m512 { opaque(v) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn reduce_sum(v: __m512) -> f32 { _mm512_reduce_add_ps(v) }
        fn reduce_max(v: __m512) -> f32 { _mm512_reduce_max_ps(v) }

        fn add_integers(a: __m512, b: __m512) -> __m512 { cast(_mm512_add_epi32(cast(a), cast(b))) }
        fn and(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn or(a: __m512, b: __m512) -> __m512 { cast(_mm512_or_si512(cast(a), cast(b))) }
        fn xor(a: __m512, b: __m512) -> __m512 { cast(_mm512_xor_si512(cast(a), cast(b))) }
        fn shift_left(a: __m512, bits: u32) -> __m512 {
            cast(_mm512_sllv_epi32(cast(a), cast([bits; 16])))
        }
        fn shift_right(a: __m512, bits: u32) -> __m512 {
            cast(_mm512_srlv_epi32(cast(a), cast([bits; 16])))
        }
        fn shift_right_signed(a: __m512, bits: u32) -> __m512 {
            cast(_mm512_srav_epi32(cast(a), cast([bits; 16])))
        }
        fn integers_to_floats(a: __m512) -> __m512 { _mm512_cvtepi32_ps(cast(a)) }
        fn add_halves(a: __m512, b: __m512) -> __m512 { cast(_mm512_add_epi16(cast(a), cast(b))) }
        fn mul_halves_low(a: __m512, b: __m512) -> __m512 {
            cast(_mm512_mullo_epi16(cast(a), cast(b)))
        }
        fn mul_halves_high(a: __m512, b: __m512) -> __m512 {
            cast(_mm512_mulhi_epu16(cast(a), cast(b)))
        }
        fn look_up(table: __m512, indices: __m512) -> __m512 {
            cast(_mm512_shuffle_epi8(cast(table), cast(indices)))
        }
        fn look_up_words(table: __m512, indices: __m512) -> __m512 {
            cast(_mm512_permutexvar_epi16(cast(indices), cast(table)))
        }
        fn look_up_large(table: &LargeTable, indices: __m512) -> __m512 {
            // A permute reaches 64 entries, and the higher bits choose between the results. That
            // is faster than a gather.
            let indices = cast(indices);
            let parts: &[[__m512i; 8]] = cast_slice(&table.entries);
            let is_odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
            let is_high = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
            let part_mask = _mm512_set1_epi16(table.index_mask() as i16 >> 8);
            let part = _mm512_and_si512(_mm512_srli_epi16::<8>(indices), part_mask);
            let mut found = _mm512_setzero_si512();
            for index in 0..=table.index_mask() / 256 {
                let [a, b, c, d, e, f, g, h] = parts[index];
                let low = _mm512_mask_blend_epi16(
                    is_odd,
                    _mm512_permutex2var_epi16(a, indices, b),
                    _mm512_permutex2var_epi16(c, indices, d),
                );
                let high = _mm512_mask_blend_epi16(
                    is_odd,
                    _mm512_permutex2var_epi16(e, indices, f),
                    _mm512_permutex2var_epi16(g, indices, h),
                );
                let here = _mm512_mask_blend_epi16(is_high, low, high);
                found = if index == 0 {
                    here
                } else {
                    let is_here = _mm512_cmpeq_epi16_mask(part, _mm512_set1_epi16(index as i16));
                    _mm512_mask_blend_epi16(is_here, found, here)
                };
            }
            cast(found)
        }

        fn widen_bytes(bytes: [u8; 16]) -> __m512 { cast(_mm512_cvtepu8_epi32(cast(bytes))) }
        fn bytes_to_words(bytes: [i8; 32]) -> __m512 { cast(_mm512_cvtepi8_epi16(cast(bytes))) }
        fn widen_halves(halves: [u16; 16]) -> __m512 { cast(_mm512_cvtepu16_epi32(cast(halves))) }
        fn widen_f16(halves: [u16; 16]) -> __m512 { _mm512_cvtph_ps(cast(halves)) }
        fn widen_fp8(bytes: [u8; 16]) -> __m512 {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(bytes)));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)))
        }

        fn dot_bytes(sums: __m512, codes: __m512, inputs: __m512) -> __m512 {
            if VNNI {
                return cast(_mm512_dpbusd_epi32(cast(sums), cast(codes), cast(inputs)));
            }
            let pairs = Self(()).dot_byte_pairs(codes, inputs);
            Self(()).add_pairs(sums, pairs)
        }
        fn dot_small_bytes(sums: __m512, codes: __m512, inputs: __m512) -> __m512 {
            if VNNI {
                return cast(_mm512_dpbusd_epi32(cast(sums), cast(codes), cast(inputs)));
            }
            let pairs = Self(()).dot_small_byte_pairs(codes, inputs);
            Self(()).add_pairs(sums, pairs)
        }
        fn dot_byte_pairs(codes: __m512, inputs: __m512) -> __m512 {
            // As with AVX2, each weight's sign moves onto its input.
            let weights = _mm512_xor_si512(cast(codes), _mm512_set1_epi8(-128));
            let is_negative = _mm512_movepi8_mask(weights);
            let inputs = cast(inputs);
            let signed = _mm512_mask_sub_epi8(inputs, is_negative, _mm512_setzero_si512(), inputs);
            cast(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed))
        }
        fn dot_small_byte_pairs(codes: __m512, inputs: __m512) -> __m512 {
            cast(_mm512_maddubs_epi16(cast(codes), cast(inputs)))
        }
        fn dot_words(sums: __m512, a: __m512, b: __m512) -> __m512 {
            let sums = cast(sums);
            let a = cast(a);
            let b = cast(b);
            cast(if VNNI {
                _mm512_dpwssd_epi32(sums, a, b)
            } else {
                _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
            })
        }
        fn dot_halves(a: __m512, b: __m512) -> __m512 { cast(_mm512_madd_epi16(cast(a), cast(b))) }

        fn dot_bf16(sums: __m512, a: __m512, b: __m512) -> __m512 {
            assert!(BF16);
            _mm512_dpbf16_ps(sums, cast(a), cast(b))
        }
        fn narrow_bf16(floats: __m512) -> [u16; 16] {
            assert!(BF16);
            cast(_mm512_cvtneps_pbh(floats))
        }
        fn fp8_to_bf16(bytes: __m512, high: bool) -> __m512 {
            assert!(BF16);
            let bytes: __m512i = cast(bytes);
            let tables: [__m512i; 4] = cast(FP8_AS_BF16);
            let lows = _mm512_permutex2var_epi8(tables[0], bytes, tables[1]);
            let highs = _mm512_permutex2var_epi8(tables[2], bytes, tables[3]);
            let highs = _mm512_or_si512(highs, _mm512_and_si512(bytes, _mm512_set1_epi8(-128)));
            cast(if high {
                _mm512_unpackhi_epi8(lows, highs)
            } else {
                _mm512_unpacklo_epi8(lows, highs)
            })
        }
    }
}
