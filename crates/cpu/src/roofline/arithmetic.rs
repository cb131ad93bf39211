//! Loops of nothing but the fastest instructions for each kind of product. They are in assembly,
//! since a compiler would hoist the products out of the loop, or add loads to it.

use std::hint::black_box;

use crate::Level;

const STEPS: usize = 40_000;

#[derive(Clone, Copy)]
pub enum Product {
    F32,
    Bf16,
    Int16,
    Int8,
    Int4,
}

/// Returns the number of products that it has added.
pub fn multiply(level: Level, product: Product) -> usize {
    assert!(level.is_available());
    #[cfg(target_arch = "x86_64")]
    if level != Level::Reference {
        // SAFETY: the CPU has this level.
        return unsafe { x86::multiply(level, product) };
    }
    // The reference level can at best do one multiply-add on each 32-bit lane.
    let products_per_lane = match product {
        Product::F32 | Product::Bf16 => 1,
        Product::Int16 => 2,
        Product::Int8 | Product::Int4 => 4,
    };
    let mut sums = black_box([0.0f32; 48]);
    let factor = black_box(0.5);
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = *sum * factor + 1.0;
        }
    }
    STEPS * black_box(sums).len() * products_per_lane
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Level, Product, STEPS};

    /// Enough to hide the latency of two pipes. Registers 12 to 15 hold operands.
    const ACCUMULATORS: usize = 12;

    /// Runs the instructions in each step, for each accumulator `\n`. Gives the bytes of the
    /// accumulators, times the steps.
    macro_rules! repeat {
        ($register:literal: $([$instruction:literal $($operand:literal),+])+) => {{
            std::arch::asm!(
                "vzeroall",
                "2:",
                r".irp n,0,1,2,3,4,5,6,7,8,9,10,11",
                $(repeat!(@line $register $instruction $($operand)+),)+
                ".endr",
                "dec {steps}",
                "jnz 2b",
                "vzeroupper",
                steps = inout(reg) STEPS => _,
                out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
                out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
                out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
                out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
                options(nomem, nostack),
            );
            STEPS * ACCUMULATORS * if $register == "zmm" { 64 } else { 32 }
        }};
        (@line $register:literal $instruction:literal $first:literal $($rest:literal)+) => {
            concat!($instruction, " ", $register, $first $(, ", ", $register, $rest)+)
        };
    }

    macro_rules! without_vnni {
        ($register:literal, $product:expr) => {
            match $product {
                Product::F32 | Product::Bf16 => repeat!($register: ["vfmadd231ps" r"\n", 14, 15]) / 4,
                Product::Int16 => {
                    repeat!($register: ["vpmaddwd" 12, 14, 15] ["vpaddd" r"\n", r"\n", 12]) / 2
                }
                Product::Int8 => repeat!($register:
                    ["vpmaddubsw" 12, 14, 15] ["vpmaddwd" 12, 12, 15] ["vpaddd" r"\n", r"\n", 12]
                ),
                // Eight pairs of products fit 16 bits, and are then widened together.
                Product::Int4 => 8 * repeat!($register:
                    ["vpmaddubsw" 13, 14, 15]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddubsw" 12, 14, 15] ["vpaddw" 13, 13, 12]
                    ["vpmaddwd" 13, 13, 15] ["vpaddd" r"\n", r"\n", 13]
                ),
            }
        };
    }

    /// # Safety
    ///
    /// The CPU must have `level`, which must not be the reference.
    pub unsafe fn multiply(level: Level, product: Product) -> usize {
        use {Level::*, Product::*};
        // SAFETY: each arm has only its level's instructions, and declares the registers that it
        // writes.
        unsafe {
            match (level, product) {
                (Avx512Bf16, Bf16) => repeat!("zmm": ["vdpbf16ps" r"\n", 14, 15]) / 2,
                (Avx512Bf16 | Avx512, Int16) => repeat!("zmm": ["vpdpwssd" r"\n", 14, 15]) / 2,
                (Avx512Bf16 | Avx512, Int8 | Int4) => repeat!("zmm": ["vpdpbusd" r"\n", 14, 15]),
                (Avx512Bf16 | Avx512 | Avx512Bw, _) => without_vnni!("zmm", product),
                (AvxVnni, Int8 | Int4) => repeat!("ymm": ["{{vex}} vpdpbusd" r"\n", 14, 15]),
                _ => without_vnni!("ymm", product),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_runs_every_loop_and_counts_narrow_products_as_more() {
        use Product::*;
        for level in Level::available() {
            let counts = [F32, Bf16, Int16, Int8, Int4].map(|product| multiply(level, product));
            assert!(counts.is_sorted(), "{level:?}: {counts:?}");
            assert_eq!(counts[3], 4 * counts[0]);
        }
    }
}
