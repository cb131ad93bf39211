//! How keys and values are stored: `--kv-cache-dtype`.

use crate::BLOCK_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvCacheDtype {
    /// Sixteen bits a number: bfloat16, or scaled integers where a back end multiplies those faster.
    Auto,
    Bf16,
    Fp8,
    /// With an `f32` scale for each key and each value of a head.
    Int8,
}

impl KvCacheDtype {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8_per_token_head",
        }
    }

    /// What one number takes.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Auto | Self::Bf16 => 2,
            Self::Fp8 | Self::Int8 => 1,
        }
    }

    /// What the scales of a page's keys and values take.
    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::Int8 => 2 * BLOCK_TOKENS * size_of::<f32>(),
            _ => 0,
        }
    }
}
