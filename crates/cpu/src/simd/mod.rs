//! Portable SIMD: a vector of sixteen 32-bit lanes, on every instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod large_table;
mod reference;

use bytemuck::{Pod, cast};
pub use large_table::LargeTable;
pub use reference::Reference;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

pub const LANES: usize = 16;
/// Bytes in a vector, and in a cache line.
pub const LINE: usize = 64;
/// Adding this to a small float leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// A value of this type proves that the CPU has the instructions, which is what makes the methods
/// safe. They compile to those instructions only when inlined into [`Simd::enter`], so all code
/// between the two is `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync {
    /// Floats or integers, as each method says.
    type V: Pod;
    /// The lowest level with the same integer instructions, whose kernels serve this one too.
    type Integers: Simd;

    /// Whether `dot_bf16` and its helpers exist.
    const BF16: bool = false;
    /// The rows in a tile, for floats and for integers. Up to `WIDE_ROWS` rows take one tile in any
    /// case.
    const FLOAT_ROWS: usize;
    const INTEGER_ROWS: usize;
    /// The same where products are added in short runs, which need registers of their own.
    const SHORT_RUN_ROWS: usize = Self::INTEGER_ROWS;
    /// The most rows for which four strips fit. More rows take one strip at a time.
    const WIDE_ROWS: usize;
    /// What `dot_bytes` subtracts from each code. It is 128 without VNNI.
    const CODE_BIAS: i32 = 0;
    /// Whether small codes multiply faster if their products are first added in 16 bits.
    const ADDS_IN_16_BITS: bool = Self::CODE_BIAS != 0;

    fn for_integers(self) -> Self::Integers;

    /// Runs `kernel` in a function that is compiled for this instruction set.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Keeps the compiler from moving the step of a sum that gives `v`. Left alone, it computes
    /// many terms ahead, and spills them.
    #[inline(always)]
    fn in_register(self, v: Self::V) -> Self::V {
        v
    }

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `b` where either is NaN, as for `min`.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    fn min(self, a: Self::V, b: Self::V) -> Self::V;

    fn add_integers(self, a: Self::V, b: Self::V) -> Self::V;
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    fn shift_left(self, a: Self::V, bits: u32) -> Self::V;
    fn shift_right(self, a: Self::V, bits: u32) -> Self::V;
    fn shift_right_signed(self, a: Self::V, bits: u32) -> Self::V;
    fn integers_to_floats(self, a: Self::V) -> Self::V;
    /// These three work on each 16-bit half. The products are unsigned.
    fn add_halves(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul_halves_low(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul_halves_high(self, a: Self::V, b: Self::V) -> Self::V;
    /// Replaces each byte, which is below 16, by that entry of a table repeated four times.
    fn look_up(self, table: Self::V, indices: Self::V) -> Self::V;
    /// Replaces each 16-bit half by the entry that its low four bits name, in a table repeated
    /// twice.
    fn look_up_words(self, table: Self::V, indices: Self::V) -> Self::V;

    /// The same in a large table. Only the bits that its length needs count.
    fn look_up_large(self, table: &LargeTable, indices: Self::V) -> Self::V;

    fn widen_bytes(self, bytes: [u8; 16]) -> Self::V;
    /// Signed bytes as signed 16-bit halves.
    fn bytes_to_words(self, bytes: [i8; 32]) -> Self::V;
    fn widen_halves(self, halves: [u16; 16]) -> Self::V;
    fn widen_f16(self, halves: [u16; 16]) -> Self::V;
    /// FP8 values, divided by 256.
    fn widen_fp8(self, bytes: [u8; 16]) -> Self::V;

    /// Adds each lane's four products of `code - CODE_BIAS` and a signed byte within ±127.
    fn dot_bytes(self, sums: Self::V, codes: Self::V, inputs: Self::V) -> Self::V;
    /// The same with no bias, for codes of at most 128. It is faster only at a level that has a
    /// bias.
    #[inline(always)]
    fn dot_small_bytes(self, sums: Self::V, codes: Self::V, inputs: Self::V) -> Self::V {
        self.dot_bytes(sums, codes, inputs)
    }

    /// Each 16-bit half's sum of two such products, which is the first step of `dot_bytes` without
    /// VNNI.
    fn dot_byte_pairs(self, _codes: Self::V, _inputs: Self::V) -> Self::V {
        unreachable!("only a level with a bias adds in 16 bits")
    }

    /// The same for `dot_small_bytes`.
    fn dot_small_byte_pairs(self, _codes: Self::V, _inputs: Self::V) -> Self::V {
        unreachable!("only a level with a bias adds in 16 bits")
    }

    /// Each lane's sum of two products of signed 16-bit integers.
    fn dot_halves(self, a: Self::V, b: Self::V) -> Self::V;

    /// Adds those to `sums`.
    #[inline(always)]
    fn dot_words(self, sums: Self::V, a: Self::V, b: Self::V) -> Self::V {
        self.add_integers(sums, self.dot_halves(a, b))
    }

    /// Adds each lane's two signed halves to `sums`.
    #[inline(always)]
    fn add_pairs(self, sums: Self::V, pairs: Self::V) -> Self::V {
        self.dot_words(sums, pairs, self.splat_bits(0x0001_0001))
    }

    /// Adds each lane's two products of bf16 values.
    fn dot_bf16(self, _sums: Self::V, _a: Self::V, _b: Self::V) -> Self::V {
        unreachable!("no layout uses bf16 products at this level")
    }

    fn narrow_bf16(self, _floats: Self::V) -> [u16; 16] {
        unreachable!("no layout uses bf16 products at this level")
    }

    /// The low or the high eight FP8 values of every sixteen, as bf16.
    fn fp8_to_bf16(self, _bytes: Self::V, _high: bool) -> Self::V {
        unreachable!("no layout uses bf16 products at this level")
    }

    fn reduce_sum(self, v: Self::V) -> f32;
    fn reduce_max(self, v: Self::V) -> f32;

    #[inline(always)]
    fn load(self, lanes: &[f32; LANES]) -> Self::V {
        cast(*lanes)
    }

    #[inline(always)]
    fn lanes(self, v: Self::V) -> [f32; LANES] {
        cast(v)
    }

    /// Loads up to sixteen values, with zeros after them.
    #[inline(always)]
    fn load_padded(self, values: &[f32]) -> Self::V {
        if let Some(whole) = values.first_chunk() {
            return self.load(whole);
        }
        let mut lanes = [0.0; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// Stores as many lanes as there is room for.
    #[inline(always)]
    fn store_partial(self, v: Self::V, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(whole) => *whole = self.lanes(v),
            None => values.copy_from_slice(&self.lanes(v)[..values.len()]),
        }
    }

    #[inline(always)]
    fn splat_bits(self, bits: u32) -> Self::V {
        self.splat(f32::from_bits(bits))
    }

    /// The bits that `mask` has, after a shift to the right, or to the left if it is negative.
    #[inline(always)]
    fn bit_field(self, a: Self::V, shift: i32, mask: u32) -> Self::V {
        let shifted = if shift < 0 {
            self.shift_left(a, shift.unsigned_abs())
        } else {
            self.shift_right(a, shift.unsigned_abs())
        };
        self.and(shifted, self.splat_bits(mask))
    }

    /// `2^x` for `x` up to 127, and exactly 0 from -127 down. Degree 6 is as exact as an f32; 4 is
    /// enough for bf16.
    #[inline(always)]
    fn exp2<const DEGREE: usize>(self, x: Self::V) -> Self::V {
        // ln(2)^n / n!
        const SERIES: [f32; 7] = [
            1.0,
            std::f32::consts::LN_2,
            0.240_226_5,
            0.055_504_11,
            0.009_618_129,
            0.001_333_355_8,
            0.000_154_035_3,
        ];
        let x = self.max(self.splat(-127.0), x);
        let biased = self.add(x, self.splat(ROUNDER + 127.0));
        let fraction = self.sub(x, self.sub(biased, self.splat(ROUNDER + 127.0)));
        let mut power = self.splat(SERIES[DEGREE]);
        for n in (0..DEGREE).rev() {
            power = self.fma(power, fraction, self.splat(SERIES[n]));
        }
        self.mul(power, self.shift_left(biased, 23))
    }

    /// `factor * sigmoid(x)`.
    #[inline(always)]
    fn mul_sigmoid(self, factor: Self::V, x: Self::V) -> Self::V {
        let exponent = self.mul(x, self.splat(-std::f32::consts::LOG2_E));
        let exponential = self.exp2::<6>(self.min(self.splat(100.0), exponent));
        self.div(factor, self.add(self.splat(1.0), exponential))
    }

    /// `cap * tanh(scale * x / cap)`, where `tanh(x)` is `2 * sigmoid(2 * x) - 1`.
    #[inline(always)]
    fn soft_cap(self, x: Self::V, scale: f32, cap: f32) -> Self::V {
        let doubled = self.mul(x, self.splat(2.0 * scale / cap));
        self.sub(
            self.mul_sigmoid(self.splat(2.0 * cap), doubled),
            self.splat(cap),
        )
    }
}

#[derive(Clone, Copy)]
pub enum CacheLevel {
    L1,
    L2,
}

/// Any address will do: nothing is read.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(address: *const u8, level: CacheLevel) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match level {
            CacheLevel::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            CacheLevel::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
}

/// # Safety
///
/// `address` must be readable for a `T`.
#[inline(always)]
pub unsafe fn read<T>(address: *const u8) -> T {
    // SAFETY: the caller's promise.
    unsafe { address.cast::<T>().read_unaligned() }
}

/// A loop that is unrolled however long its body is, so that the index is a constant.
macro_rules! repeat {
    ($index:ident in [$($value:literal),+] $body:block) => {$({
        let $index: usize = $value;
        $body
    })+};
}
pub(crate) use repeat;

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where the CPU has these instructions, and none of them
            // touches memory.
            unsafe { $body }
        }
    )+};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
