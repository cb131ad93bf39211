//! Runtime dispatch on the instruction set.

use ops::{Result, bail};

const LEVEL_VARIABLE: &str = "TOKENMILL_CPU_LEVEL";

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    Reference,
    Avx2,
    AvxVnni,
    Avx512Bw,
    Avx512,
    Avx512Bf16,
}

impl Level {
    const ALL: [Self; 6] = [
        Self::Avx512Bf16,
        Self::Avx512,
        Self::Avx512Bw,
        Self::AvxVnni,
        Self::Avx2,
        Self::Reference,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512Bw => "avx512-bw",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512-bf16",
        }
    }

    /// The levels that this CPU runs, best first.
    pub fn available() -> Vec<Self> {
        Self::ALL
            .into_iter()
            .filter(|level| level.is_available())
            .collect()
    }

    /// The best level, or the one that the environment asks for.
    pub fn chosen() -> Result<Self> {
        let available = Self::available();
        let Some(requested) = std::env::var_os(LEVEL_VARIABLE).filter(|name| !name.is_empty())
        else {
            return Ok(available[0]);
        };
        let Some(&level) = available.iter().find(|level| requested == level.name()) else {
            let names: Vec<_> = available.iter().map(|level| level.name()).collect();
            bail!(
                "bad-flag",
                "{LEVEL_VARIABLE} is {requested:?}, but this CPU runs only: {}",
                names.join(", ")
            )
        };
        Ok(level)
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_available(self) -> bool {
        macro_rules! has {
            ($($feature:tt),+) => { $(std::is_x86_feature_detected!($feature))&&+ };
        }
        match self {
            Self::Reference => true,
            Self::Avx2 => has!("avx2", "fma", "f16c"),
            Self::AvxVnni => Self::Avx2.is_available() && has!("avxvnni"),
            Self::Avx512Bw => has!("avx512f", "avx512bw", "avx512dq", "avx512vl"),
            Self::Avx512 => Self::Avx512Bw.is_available() && has!("avx512vnni"),
            Self::Avx512Bf16 => Self::Avx512.is_available() && has!("avx512bf16", "avx512vbmi"),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub(crate) fn is_available(self) -> bool {
        self == Self::Reference
    }
}

/// Evaluates `$body` with `$simd` bound to the instruction set of `$level`. The body must call
/// [`Simd::enter`](crate::simd::Simd::enter) itself.
macro_rules! match_level {
    ($level:expr, |$simd:ident| $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512Bf16 => {
                let $simd = $crate::simd::Avx512::<true, true>::new();
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512 => {
                let $simd = $crate::simd::Avx512::<true, false>::new();
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512Bw => {
                let $simd = $crate::simd::Avx512::<false, false>::new();
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::AvxVnni => {
                let $simd = $crate::simd::Avx2::<true>::new();
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx2 => {
                let $simd = $crate::simd::Avx2::<false>::new();
                $body
            }
            _ => {
                let $simd = $crate::simd::Reference;
                $body
            }
        }
    };
}
pub(crate) use match_level;

/// Compiles `$body` for every instruction set, and runs that of `$level`. All that it calls must
/// be `#[inline(always)]`, closures included, or that part gets only the baseline instructions.
macro_rules! with_simd {
    ($level:expr, |$simd:ident| $body:expr) => {
        $crate::level::match_level!($level, |$simd| $crate::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body
        ))
    };
}
pub(crate) use with_simd;
