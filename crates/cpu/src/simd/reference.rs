//! The reference level: plain Rust, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use ops::Float;

use super::{LANES, LargeTable, Simd};

#[derive(Clone, Copy)]
pub struct Reference;

type Lanes = [f32; LANES];

/// Defines methods by what they do to lane `$i`.
macro_rules! lanewise {
    (#[$inline:meta] $i:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) $lane:block)+) => {$(
        #[$inline]
        fn $name(self, $($argument: $kind),*) -> Lanes {
            cast(from_fn::<_, LANES, _>(|$i| $lane))
        }
    )+};
}

fn each_half(a: f32, b: f32, operation: impl Fn(u32, u32) -> u32) -> [u16; 2] {
    let a: [u16; 2] = cast(a);
    let b: [u16; 2] = cast(b);
    from_fn(|half| operation(a[half].into(), b[half].into()) as u16)
}

impl Simd for Reference {
    type V = Lanes;
    type Integers = Self;

    const FLOAT_ROWS: usize = 2;
    const INTEGER_ROWS: usize = 2;
    const WIDE_ROWS: usize = 0;

    fn for_integers(self) -> Self {
        self
    }

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    fn reduce_sum(self, v: Lanes) -> f32 {
        v.iter().sum()
    }

    fn reduce_max(self, v: Lanes) -> f32 {
        v.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    lanewise! { #[inline] i;
        fn add(a: Lanes, b: Lanes) { a[i] + b[i] }
        fn sub(a: Lanes, b: Lanes) { a[i] - b[i] }
        fn mul(a: Lanes, b: Lanes) { a[i] * b[i] }
        fn div(a: Lanes, b: Lanes) { a[i] / b[i] }
        fn fma(a: Lanes, b: Lanes, c: Lanes) { a[i] * b[i] + c[i] }
        fn max(a: Lanes, b: Lanes) { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Lanes, b: Lanes) { if a[i] < b[i] { a[i] } else { b[i] } }
    }

    // Unpacking has so many of these that inlining them would double the time to compile.
    lanewise! { #[inline(never)] i;
        fn bit_field(a: Lanes, shift: i32, mask: u32) {
            (u64::from(a[i].to_bits()) << 32 >> (32 + shift)) as u32 & mask
        }
        fn add_integers(a: Lanes, b: Lanes) { a[i].to_bits().wrapping_add(b[i].to_bits()) }
        fn and(a: Lanes, b: Lanes) { a[i].to_bits() & b[i].to_bits() }
        fn or(a: Lanes, b: Lanes) { a[i].to_bits() | b[i].to_bits() }
        fn xor(a: Lanes, b: Lanes) { a[i].to_bits() ^ b[i].to_bits() }
        fn shift_left(a: Lanes, bits: u32) { a[i].to_bits() << bits }
        fn shift_right(a: Lanes, bits: u32) { a[i].to_bits() >> bits }
        fn shift_right_signed(a: Lanes, bits: u32) { a[i].to_bits() as i32 >> bits }
        fn integers_to_floats(a: Lanes) { a[i].to_bits() as i32 as f32 }
        fn add_halves(a: Lanes, b: Lanes) { each_half(a[i], b[i], |a, b| a + b) }
        fn mul_halves_low(a: Lanes, b: Lanes) { each_half(a[i], b[i], |a, b| a * b) }
        fn mul_halves_high(a: Lanes, b: Lanes) { each_half(a[i], b[i], |a, b| (a * b) >> 16) }
        fn look_up(table: Lanes, indices: Lanes) {
            let table: &[u8] = bytemuck::bytes_of(&table);
            indices[i].to_le_bytes().map(|index| table[usize::from(index & 15)])
        }
        fn look_up_words(table: Lanes, indices: Lanes) {
            let table: &[u16] = bytemuck::cast_slice(&table);
            cast::<_, [u16; 2]>(indices[i]).map(|index| table[usize::from(index & 15)])
        }
        fn look_up_large(table: &LargeTable, indices: Lanes) {
            let indices: [u16; 2] = cast(indices[i]);
            indices.map(|index| table.entries[usize::from(index) & table.index_mask()])
        }

        fn widen_bytes(bytes: [u8; 16]) { u32::from(bytes[i]) }
        fn bytes_to_words(bytes: [i8; 32]) { [i16::from(bytes[2 * i]), i16::from(bytes[2 * i + 1])] }
        fn widen_halves(halves: [u16; 16]) { u32::from(halves[i]) }
        fn widen_f16(halves: [u16; 16]) { Float::F16.decode(halves[i].into()) }
        fn widen_fp8(bytes: [u8; 16]) { Float::E4m3.decode(bytes[i].into()) / 256.0 }

        fn dot_bytes(sums: Lanes, codes: Lanes, inputs: Lanes) {
            let codes: [u8; 4] = cast(codes[i]);
            let inputs: [i8; 4] = cast(inputs[i]);
            (0..4).fold(cast(sums[i]), |sum: i32, k| {
                sum.wrapping_add(i32::from(codes[k]) * i32::from(inputs[k]))
            })
        }
        fn dot_halves(a: Lanes, b: Lanes) {
            let a: [i16; 2] = cast(a[i]);
            let b: [i16; 2] = cast(b[i]);
            i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1])
        }
    }
}
