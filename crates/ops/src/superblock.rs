//! Scales in two levels, as GGUF's K, IQ and ternary types have them.

use std::ops::RangeInclusive;

use crate::grid::{self, Grid};
use crate::{Form, ZeroPoint};

/// The bit of a grid type's code that lies outside the grid. It negates the level, or in IQ1 the
/// level's distance from a whole number.
pub const SIGN_BIT: u8 = 8;

/// The codebook of IQ4_NL and IQ4_XS.
pub const IQ4_LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// A run of [`Superblock::INPUTS`] inputs that share a float scale and offset, which each group
/// multiplies by small integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Superblock {
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Xs,
    Iq3Xxs,
    Iq3S,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq1S,
    Iq1M,
    Tq1,
    Tq2,
}

/// What a grid type's [`SIGN_BIT`]s can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signs {
    Free,
    /// An even number of each eight are set.
    Even,
    /// This many inputs have the same.
    Shared(usize),
}

impl Superblock {
    pub const INPUTS: usize = 256;
    pub const ALL: [Self; 15] = [
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Xs,
        Self::Iq3Xxs,
        Self::Iq3S,
        Self::Iq2Xxs,
        Self::Iq2Xs,
        Self::Iq2S,
        Self::Iq1S,
        Self::Iq1M,
        Self::Tq1,
        Self::Tq2,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
            Self::Iq4Xs => "IQ4_XS",
            Self::Iq3Xxs => "IQ3_XXS",
            Self::Iq3S => "IQ3_S",
            Self::Iq2Xxs => "IQ2_XXS",
            Self::Iq2Xs => "IQ2_XS",
            Self::Iq2S => "IQ2_S",
            Self::Iq1S => "IQ1_S",
            Self::Iq1M => "IQ1_M",
            Self::Tq1 => "TQ1_0",
            Self::Tq2 => "TQ2_0",
        }
    }

    /// Its size in a file.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q2K => 84,
            Self::Q3K | Self::Iq3S => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Iq4Xs => 136,
            Self::Iq3Xxs => 98,
            Self::Iq2Xxs | Self::Tq2 => 66,
            Self::Iq2Xs => 74,
            Self::Iq2S => 82,
            Self::Iq1S => 50,
            Self::Iq1M => 56,
            Self::Tq1 => 54,
        }
    }

    pub const fn form(self) -> Form {
        match self {
            Self::Q2K => Form::with_offsets(2),
            Self::Q3K => Form::symmetric(3),
            Self::Q4K => Form::with_offsets(4),
            Self::Q5K => Form::with_offsets(5),
            Self::Q6K => Form::symmetric(6),
            Self::Tq1 | Self::Tq2 => Form::Affine {
                bits: 2,
                zero: ZeroPoint::Fixed(1),
                offset: false,
            },
            _ => Form::Codebook,
        }
    }

    /// The group size.
    pub const fn group(self) -> usize {
        match self {
            Self::Q2K | Self::Q3K | Self::Q6K | Self::Iq2Xs | Self::Iq2S | Self::Iq1M => 16,
            Self::Tq1 | Self::Tq2 => Self::INPUTS,
            _ => 32,
        }
    }

    pub const fn groups(self) -> usize {
        Self::INPUTS / self.group()
    }

    /// The range of a group's scale, and of its offset. A grid type's scales are odd.
    pub const fn scales(self) -> RangeInclusive<i8> {
        match self {
            Self::Q2K => 0..=15,
            Self::Q4K | Self::Q5K => 0..=63,
            Self::Q3K | Self::Iq4Xs => -32..=31,
            Self::Q6K => -128..=127,
            Self::Iq3Xxs | Self::Iq3S | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 1..=31,
            Self::Iq1S | Self::Iq1M => 1..=15,
            Self::Tq1 | Self::Tq2 => 1..=1,
        }
    }

    /// The only runs of codes that it can hold, apart from their [`SIGN_BIT`]s.
    pub const fn grid(self) -> Option<(Grid, Signs)> {
        Some(match self {
            Self::Iq3Xxs => (grid::IQ3_XXS, Signs::Even),
            Self::Iq3S => (grid::IQ3_S, Signs::Free),
            Self::Iq2Xxs => (grid::IQ2_XXS, Signs::Even),
            Self::Iq2Xs => (grid::IQ2_XS, Signs::Even),
            Self::Iq2S => (grid::IQ2_S, Signs::Free),
            Self::Iq1S => (grid::IQ1, Signs::Shared(32)),
            Self::Iq1M => (grid::IQ1, Signs::Shared(8)),
            _ => return None,
        })
    }

    /// A codebook's levels, in steps of [`Self::step`].
    pub const fn integer_levels(self) -> [i8; 16] {
        match self {
            Self::Iq4Xs => IQ4_LEVELS,
            Self::Iq3Xxs => [
                2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31,
            ],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => {
                [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0]
            }
            Self::Iq1S | Self::Iq1M => [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0],
            _ => [0; 16],
        }
    }

    pub const fn step(self) -> f32 {
        match self {
            Self::Iq3Xxs => 0.5,
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S | Self::Iq1S | Self::Iq1M => 0.125,
            _ => 1.0,
        }
    }

    /// Its [`crate::Common::levels`].
    pub fn levels(self) -> [f32; 16] {
        self.integer_levels()
            .map(|level| f32::from(level) * self.step())
    }
}
