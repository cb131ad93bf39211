//! The reference level: plain Rust, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use ops::Float;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Reference;

type Lanes = [f32; LANES];

/// Defines methods by what they do to lane `$i`.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($argument:ident: $kind:ty),*) $lane:block)+) => {$(
        #[inline]
        fn $name(self, $($argument: $kind),*) -> Lanes {
            cast(from_fn::<_, LANES, _>(|$i| $lane))
        }
    )+};
}

impl Simd for Reference {
    type V = Lanes;

    const FLOAT_ROWS: usize = 2;
    const INTEGER_ROWS: usize = 2;
    const WIDE_ROWS: usize = 0;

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

    lanewise! { i;
        fn add(a: Lanes, b: Lanes) { a[i] + b[i] }
        fn sub(a: Lanes, b: Lanes) { a[i] - b[i] }
        fn mul(a: Lanes, b: Lanes) { a[i] * b[i] }
        fn div(a: Lanes, b: Lanes) { a[i] / b[i] }
        fn fma(a: Lanes, b: Lanes, c: Lanes) { a[i] * b[i] + c[i] }
        fn max(a: Lanes, b: Lanes) { if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Lanes, b: Lanes) { if a[i] < b[i] { a[i] } else { b[i] } }

        fn add_integers(a: Lanes, b: Lanes) { a[i].to_bits().wrapping_add(b[i].to_bits()) }
        fn and(a: Lanes, b: Lanes) { a[i].to_bits() & b[i].to_bits() }
        fn shift_left(a: Lanes, bits: u32) { a[i].to_bits() << bits }
        fn shift_right(a: Lanes, bits: u32) { a[i].to_bits() >> bits }
        fn integers_to_floats(a: Lanes) { a[i].to_bits() as i32 as f32 }
        fn look_up(table: Lanes, indices: Lanes) {
            let table: &[u8] = bytemuck::bytes_of(&table);
            indices[i].to_le_bytes().map(|index| table[usize::from(index & 15)])
        }
        fn look_up_words(table: Lanes, indices: Lanes) {
            let table: &[u16] = bytemuck::cast_slice(&table);
            cast::<_, [u16; 2]>(indices[i]).map(|index| table[usize::from(index & 15)])
        }

        fn widen_bytes(bytes: [u8; 16]) { u32::from(bytes[i]) }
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
