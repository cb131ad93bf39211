//! The IQ types below four bits, which store signs and the indices of a grid's points.
//!
//! A *lookup* takes two indices a lane, of points that are eight inputs apart. With the signs, it
//! gives *nibble words*, which have the 4-bit codes of two operands. A record's codes have these lines:
//!
//! - The indices' low bytes, for two lookups a line.
//! - For each higher bit of the indices, lines with that bit for sixteen lookups.
//! - The signs. A unit's line has nibble word `n`'s in bit `n` of each nibble. Shared signs take
//!   one line, or for IQ1_S the top bits of its scales' fields.
//!
//! Where one sign in eight follows from the others, the *spare* bits that this frees make up one
//! more line: the higher bit of the indices if there is one, or else the scales.

use std::array::from_fn;
use std::sync::OnceLock;

use bytemuck::cast;
use ops::{SIGN_BIT, Signs, Superblock};

use super::{SuperblockCodec, UNITS, Words, codebook, in_input_order};
use crate::simd::{LINE, LargeTable, Simd, read, repeat};

const HALVES: u32 = 0x0001_0001;
const SIGN_BITS: u32 = 0x8888_8888;
/// The last sign of each of a unit's four runs of eight inputs.
const SPARE_BITS: u32 = 0xa000_a000;
/// How far to the right each unit's spare bits go in their line.
const SPARE_SHIFTS: [i32; UNITS] = [0, 1, 4, 5, 8, 9, 12, 13];

pub struct Grid<const TYPE: usize>;

impl<const TYPE: usize> Grid<TYPE> {
    const GRID: ops::Grid = Self::TYPE.grid().unwrap().0;
    const SIGNS: Signs = Self::TYPE.grid().unwrap().1;
    const HAS_SPARE_BITS: bool = matches!(Self::SIGNS, Signs::Even);
    const LOOKUPS: usize = Superblock::INPUTS / Self::GRID.inputs / 2;
    const UNIT_LOOKUPS: usize = Self::LOOKUPS / UNITS;
    const HIGH_BITS: usize = Self::GRID.points.len().ilog2() as usize - 8;
    const HIGH_START: usize = Self::LOOKUPS / 2;
    const SIGNS_START: usize = if Self::HAS_SPARE_BITS {
        Self::HIGH_START
    } else {
        Self::HIGH_START + Self::HIGH_BITS * Self::LOOKUPS / 16
    };

    /// The points, with each code where its operand takes it from.
    const TABLE: &LargeTable = &{
        let grid = Self::GRID;
        let mut entries = [0; LargeTable::MAX_LEN];
        let mut index = 0;
        while index < grid.points.len() * grid.inputs {
            let input = index % grid.inputs;
            let shift = input % 2 * 8 + input / 2 % 2 * 4 + input / 4 * 2;
            entries[index / grid.inputs] |= (grid.code(index / grid.inputs, input) as u16) << shift;
            index += 1;
        }
        LargeTable::new(entries, grid.points.len())
    };

    /// The index of each point, by its codes.
    fn indices() -> &'static [u16] {
        static INDICES: [OnceLock<Vec<u16>>; Superblock::ALL.len()] =
            [const { OnceLock::new() }; Superblock::ALL.len()];
        INDICES[TYPE].get_or_init(|| {
            let mut indices = vec![0; 1 << 16];
            for (index, &point) in Self::GRID.points.iter().enumerate() {
                indices[usize::from(point)] = index as u16;
            }
            indices
        })
    }

    /// Packs the indices, and returns the first line of their higher bits.
    fn pack_indices(codes: &[u8; Superblock::INPUTS], words: &mut Words) -> u32 {
        let indices = Self::indices();
        let index_at = |start: usize| {
            let codes = codes[start..][..Self::GRID.inputs].iter().rev();
            let point = codes.fold(0, |point, code| {
                point << Self::GRID.code_bits() | usize::from(code & !SIGN_BIT)
            });
            u32::from(indices[point % indices.len()])
        };
        let per_sixteen = Self::LOOKUPS / 16;
        for lookup in 0..Self::LOOKUPS {
            let start = lookup / per_sixteen * 16 + lookup % per_sixteen * 4;
            let pair = index_at(start) | index_at(start + 8) << 16;
            words[lookup / 2] |= (pair & (0xff * HALVES)) << (lookup % 2 * 8);
            for bit in 0..Self::HIGH_BITS {
                let line = Self::HIGH_START + bit * per_sixteen + lookup / 16;
                words[line] |= (pair >> (8 + bit) & HALVES) << (lookup % 16);
            }
        }
        words[Self::HIGH_START]
    }

    /// A unit's signs, with nibble word `n`'s in bit `n` of each nibble.
    ///
    /// # Safety
    ///
    /// As for `unpack`.
    #[inline(always)]
    unsafe fn signs<S: Simd>(s: S, codes: *const u8, unit: usize) -> S::V {
        let line = if let Signs::Shared(_) = Self::SIGNS {
            0
        } else {
            unit
        };
        // SAFETY: the line is within the codes.
        let stored = unsafe { read(codes.add((Self::SIGNS_START + line) * LINE)) };
        match Self::SIGNS {
            Signs::Free => stored,
            Signs::Even => {
                let mut parity = stored;
                for shift in [8, 4, 1] {
                    parity = s.xor(parity, s.shift_left(parity, shift));
                }
                s.xor(stored, s.bit_field(parity, 0, SPARE_BITS))
            }
            Signs::Shared(8) => {
                let two_signs = s.bit_field(stored, 2 * unit as i32, 3 * HALVES);
                let table = cast([[0u8, 3, 12, 15]; 16]);
                s.mul_halves_low(s.look_up(table, two_signs), s.splat_bits(0x1111 * HALVES))
            }
            Signs::Shared(_) => {
                let bit = (unit % 2 * 16 + unit / 2 * 4 + 3) as u32;
                s.shift_right_signed(s.shift_left(stored, 31 - bit), 31)
            }
        }
    }
}

impl<const TYPE: usize> SuperblockCodec for Grid<TYPE> {
    const TYPE: Superblock = Superblock::ALL[TYPE];
    const ZERO: u8 = {
        let levels = Self::TYPE.integer_levels();
        let last = if Self::GRID.inputs == 4 { 7 } else { 2 };
        levels[last].unsigned_abs()
    };
    const MAX: u8 = 2 * Self::ZERO;
    const CODE_LINES: usize = match Self::SIGNS {
        Signs::Shared(_) => Self::SIGNS_START + 1,
        _ => Self::SIGNS_START + UNITS,
    };
    const HIDES_SCALES: bool =
        Self::HAS_SPARE_BITS && Self::HIGH_BITS == 0 || matches!(Self::SIGNS, Signs::Shared(32));

    fn pack(codes: &[u8; Superblock::INPUTS], scales: u32, words: &mut Words) {
        words.fill(0);
        let high_bits = Self::pack_indices(codes, words);
        let operands = in_input_order(codes);
        let unit_signs: [u32; UNITS] = from_fn(|unit| {
            (0..8).fold(0, |signs, index| {
                let bits = operands[unit * 8 + index] >> SIGN_BIT.ilog2() & 0x0101_0101;
                signs | bits << (index % 2 * 4 + index / 2)
            })
        });
        let words = &mut words[Self::SIGNS_START..];
        for (unit, signs) in unit_signs.into_iter().enumerate() {
            match Self::SIGNS {
                Signs::Free => words[unit] = signs,
                Signs::Even => {
                    let spare = if Self::HIDES_SCALES {
                        scales
                    } else {
                        high_bits
                    };
                    words[unit] = signs & !SPARE_BITS | spare << SPARE_SHIFTS[unit] & SPARE_BITS;
                }
                Signs::Shared(8) => words[0] |= (signs >> 1 & (3 * HALVES)) << (2 * unit),
                Signs::Shared(_) => {
                    words[0] |= scales | (signs & 1) << (unit % 2 * 16 + unit / 2 * 4 + 3)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn shared<S: Simd>(s: S, codes: *const u8) -> S::V {
        let signs = codes.wrapping_add(Self::SIGNS_START * LINE);
        if !Self::HAS_SPARE_BITS {
            // SAFETY: the line is within the codes.
            return s.bit_field(unsafe { read(signs) }, 0, !SIGN_BITS);
        }
        let mut spare = s.splat_bits(0);
        for unit in 0..UNITS {
            // SAFETY: the line is within the codes.
            let line = unsafe { read(signs.add(unit * LINE)) };
            let shift = SPARE_SHIFTS[unit];
            spare = s.or(spare, s.bit_field(line, shift, SPARE_BITS >> shift));
        }
        spare
    }

    #[inline(always)]
    unsafe fn unpack<S: Simd>(
        s: S,
        codes: *const u8,
        shared: S::V,
        unit: usize,
        mut take: impl FnMut(usize, S::V),
    ) {
        let levels = cast(const { codebook::operands(Self::TYPE, Self::ZERO) });
        let first = unit * Self::UNIT_LOOKUPS;
        // SAFETY: every line is within the codes.
        unsafe {
            let signs = Self::signs(s, codes, unit);
            let mut high_bits = [shared; 3];
            for bit in 0..Self::HIGH_BITS {
                if !Self::HAS_SPARE_BITS {
                    let line = Self::HIGH_START + bit * Self::LOOKUPS / 16 + first / 16;
                    high_bits[bit] = read(codes.add(line * LINE));
                }
                high_bits[bit] = s.shift_right(high_bits[bit], (first % 16) as u32);
            }
            let mut points = shared;
            repeat!(word in [0, 1, 2, 3] {
                let words_per_lookup = Self::GRID.inputs / 4;
                let lookup = word / words_per_lookup;
                if word.is_multiple_of(words_per_lookup) {
                    let low_bytes = read(codes.add((first / 2 + lookup / 2) * LINE));
                    let mut indices = s.bit_field(low_bytes, lookup as i32 % 2 * 8, 0xff * HALVES);
                    for bit in 0..Self::HIGH_BITS {
                        let shift = lookup as i32 - 8 - bit as i32;
                        indices = s.or(indices, s.bit_field(high_bits[bit], shift, HALVES << (8 + bit)));
                    }
                    points = s.look_up_large(Self::TABLE, indices);
                }
                let magnitudes = match words_per_lookup {
                    1 => points,
                    _ => s.bit_field(points, word as i32 % 2 * 2, 0x3333_3333),
                };
                let nibbles = s.or(magnitudes, s.bit_field(signs, word as i32 - 3, SIGN_BITS));
                take(2 * word, s.look_up(levels, s.bit_field(nibbles, 0, 0x0f0f_0f0f)));
                take(2 * word + 1, s.look_up(levels, s.bit_field(nibbles, 4, 0x0f0f_0f0f)));
            });
        }
    }
}
