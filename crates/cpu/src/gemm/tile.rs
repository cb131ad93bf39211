//! The GEMM's micro-kernel: a tile of `R` rows by `C` strips of accumulators, held in registers.

use std::ops::Range;

use bytemuck::cast;
use ops::Float;

use super::input::ChunkScale;
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch, read, repeat};
use crate::weights::Codec;
use crate::weights::bit_fields::{self, UNIT_OPERANDS};
use crate::workers::Line;

/// The most strips in a tile.
pub const STRIPS: usize = 4;
/// The most rows in a tile.
pub const ROWS: usize = 6;
/// How far ahead of its loads a strip is prefetched.
const L1_PREFETCH_BYTES: usize = 1024;
/// For one row of 8-bit codes on AVX2, where it makes decoding 3% faster on Zen 3.
const SHORT_L1_PREFETCH_BYTES: usize = 640;

/// Cuts a range into the fewest pieces of at most `max_len`, as even as can be.
pub fn split_evenly(
    range: Range<usize>,
    max_len: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = range.len().div_ceil(max_len);
    let min_len = range.len() / count.max(1);
    let num_longer = range.len() % count.max(1);
    (0..count).map(move |piece| {
        let start = range.start + piece * min_len + piece.min(num_longer);
        let len = if piece < num_longer {
            min_len + 1
        } else {
            min_len
        };
        start..start + len
    })
}

/// Some consecutive tiles of one height.
pub struct RowTiles {
    pub indices: Range<usize>,
    pub height: usize,
    pub first_row: usize,
}

impl RowTiles {
    /// The taller tiles, and then those that have one row less.
    #[inline]
    pub fn even(rows: usize, num_tiles: usize) -> [Self; 2] {
        let height = rows / num_tiles;
        let num_taller = rows % num_tiles;
        let taller = Self {
            indices: 0..num_taller,
            height: height + 1,
            first_row: 0,
        };
        let shorter = Self {
            indices: num_taller..num_tiles,
            height,
            first_row: num_taller * (height + 1),
        };
        [taller, shorter]
    }
}

/// Evaluates `$body` with the tile's shape as constants. Shapes that `$simd` has no registers for
/// are not compiled.
macro_rules! with_shape {
    ($simd:ty, $rows:expr, $wide:expr, |$r:ident, $c:ident| $body:expr) => {
        with_shape!(@rows $simd, $rows, $wide, $r, $c, $body, 1 2 3 4 5 6)
    };
    (@rows $simd:ty, $rows:expr, $wide:expr, $r:ident, $c:ident, $body:expr, $($n:literal)+) => {
        match ($rows, $wide) {
            $(
                ($n, true) => if const { $n <= <$simd>::WIDE_ROWS } {
                    const $r: usize = $n;
                    const $c: usize = $crate::gemm::tile::STRIPS;
                    $body
                } else { unreachable!() },
                ($n, false) => if const { $n <= <$simd>::FLOAT_ROWS } {
                    const $r: usize = $n;
                    const $c: usize = 1;
                    $body
                } else { unreachable!() },
            )+
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_shape;

/// Runs `$body` for every row and strip of a tile.
macro_rules! for_each_accumulator {
    ($rows:ident, $strips:ident, |$r:ident, $c:ident| $body:expr) => {
        for $r in 0..$rows {
            for $c in 0..$strips {
                $body;
            }
        }
    };
}
pub(crate) use for_each_accumulator;

/// Evaluates `$body` with `$codec` as a constant. It must be in the first list, or else in the
/// second at a level without bf16 products, or a bf16 codec at a level with them. That level
/// leaves integers to [`Simd::Integers`].
macro_rules! with_codec {
    ($simd:ty, $codec:expr, [$($any:ident),*], [$($plain:ident),*], |$name:ident| $body:expr) => {
        match $codec {
            $(Codec::$any => with_codec!(@if true, $any, $name, $body),)*
            $(Codec::$plain => with_codec!(@if !<$simd>::BF16, $plain, $name, $body),)*
            Codec::Bf16 => with_codec!(@if <$simd>::BF16, Bf16, $name, $body),
            Codec::Fp8AsBf16 => with_codec!(@if <$simd>::BF16, Fp8AsBf16, $name, $body),
            #[allow(unreachable_patterns)]
            _ => unreachable!(),
        }
    };
    (@if $is_compiled:expr, $codec:ident, $name:ident, $body:expr) => {
        if const { $is_compiled } {
            const $name: Codec = Codec::$codec;
            $body
        } else {
            unreachable!()
        }
    };
}
pub(crate) use with_codec;

/// One of the vectors that a line unpacks into, or a unit of bit fields.
///
/// # Safety
///
/// `line` must be readable for a whole line or unit.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(
    s: S,
    codec: Codec,
    line: *const u8,
    index: usize,
    table: S::V,
) -> S::V {
    // SAFETY: every read lies within it.
    unsafe {
        match codec {
            Codec::F32 | Codec::Bf16 | Codec::Int8 | Codec::Int16 => read(line),
            Codec::Int4AsInt16 => {
                s.look_up_words(table, s.shift_right(read(line), 4 * index as u32))
            }
            Codec::F16AsF32 => s.widen_f16(read(line.add(index * 32))),
            Codec::Fp8AsF32 => s.widen_fp8(read(line.add(index * 16))),
            Codec::Bf16AsF32 if index == 0 => s.shift_left(read(line), 16),
            Codec::Bf16AsF32 => s.and(read(line), s.splat_bits(0xffff_0000)),
            Codec::Fp8AsBf16 => s.fp8_to_bf16(read(line), index == 1),
            Codec::Binary => s.shift_left(bit_fields::unpack(s, 1, line, index), 1),
            Codec::Int2 | Codec::Int3 | Codec::Int4 | Codec::Int5 | Codec::Int6 => {
                bit_fields::unpack(s, codec.bits(), line, index)
            }
            Codec::Superblock(_) => unreachable!(),
            Codec::Int4AsInt8 => {
                let shifted = s.shift_right(read(line), 4 * index as u32);
                s.look_up(table, s.and(shifted, s.splat_bits(0x0f0f_0f0f)))
            }
        }
    }
}

/// Unpacks a run of lines once, for many rows to use.
#[inline(always)]
pub fn unpack_lines<S: Simd>(
    s: S,
    codec: Codec,
    lines: &[u8],
    table: [u8; LINE],
    out: &mut [Line],
) {
    let table: S::V = cast(table);
    if codec.has_bit_fields() {
        let units = lines.chunks_exact(codec.bits() * LINE);
        for (unit, out) in units.zip(out.as_chunks_mut::<UNIT_OPERANDS>().0) {
            repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                // SAFETY: `unit` is a whole unit.
                out[index] = cast(unsafe { unpack(s, codec, unit.as_ptr(), index, table) });
            });
        }
        return;
    }
    let lines = lines.as_chunks::<LINE>().0;
    for (line, out) in lines
        .iter()
        .zip(out.chunks_exact_mut(codec.operands_per_line()))
    {
        for index in 0..codec.operands_per_line() {
            // SAFETY: `line` is a whole line.
            out[index] = cast(unsafe { unpack(s, codec, line.as_ptr(), index, table) });
        }
    }
}

/// For weights whose groups run on between rows, where each lane's group changes within a chunk of
/// 64 unpacked levels. Keeps the levels before (side 0) or after (side 1) that, and zeroes the
/// rest.
#[inline(always)]
pub fn keep_side(lines: &mut [Line], leads: [usize; LANES], side: usize) {
    let positions: [u8; LINE] = std::array::from_fn(|byte| (leads[byte / 4] + byte % 4) as u8);
    let lines = bytemuck::cast_slice_mut::<_, [u8; LINE]>(lines);
    for (index, line) in lines.iter_mut().enumerate() {
        for (level, position) in line.iter_mut().zip(positions) {
            let is_kept = (position + index as u8 % 16 * 4) / 64 == side as u8;
            *level = if is_kept { *level } else { 128 };
        }
    }
}

/// Where a product reads, and what it prefetches on the way. All of it advances as lines are
/// multiplied.
pub struct Streams<const C: usize> {
    pub codes: [*const u8; C],
    pub inputs: *const u8,
    pub input_stride: usize,
    pub prefetcher: Prefetch,
}

#[derive(Clone, Copy)]
pub enum Prefetch {
    Weights {
        /// Whether each strip is prefetched into L1, [`L1_PREFETCH_BYTES`] ahead.
        into_l1: bool,
        /// Part of the next block, which goes to L2 and advances by `step` bytes a line.
        next_block: *const u8,
        /// With `into_l1`, the distance from `next_block` to a second such stream.
        second_stream: usize,
        step: usize,
    },
}

impl<const C: usize> Streams<C> {
    /// What goes with one line of a tile of `R` rows.
    #[inline(always)]
    fn prefetch<const R: usize>(&mut self, l1_distance: usize) {
        match &mut self.prefetcher {
            Prefetch::Weights {
                into_l1,
                next_block,
                second_stream,
                step,
            } => {
                if *into_l1 {
                    for c in 0..C {
                        prefetch(self.codes[c].wrapping_add(l1_distance), CacheLevel::L1);
                    }
                }
                if *into_l1 && R > 1 {
                    prefetch(next_block.wrapping_add(*second_stream), CacheLevel::L2);
                }
                prefetch(*next_block, CacheLevel::L2);
                *next_block = next_block.wrapping_add(*step);
            }
        }
    }
}

/// Adds the products of `lines` lines to `sums`.
///
/// # Safety
///
/// Each of `streams.codes` must be readable for `lines` lines, and each of `R` rows of
/// inputs for as many inputs.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const R: usize, const C: usize>(
    s: S,
    codec: Codec,
    table: S::V,
    streams: &mut Streams<C>,
    lines: usize,
    sums: &mut [[S::V; C]; R],
) {
    if codec.has_bit_fields() {
        // SAFETY: the caller's promise.
        return unsafe { accumulate_units(s, codec, streams, lines / codec.bits(), sums) };
    }
    let has_few_registers = S::WIDE_ROWS < ROWS;
    let l1_distance = if R == 1 && codec == Codec::Int8 && has_few_registers {
        SHORT_L1_PREFETCH_BYTES
    } else {
        L1_PREFETCH_BYTES
    };
    for _ in 0..lines {
        streams.prefetch::<R>(l1_distance);
        for index in 0..codec.operands_per_line() {
            let mut operands = [table; C];
            for c in 0..C {
                // SAFETY: the caller's promise.
                operands[c] = unsafe { unpack(s, codec, streams.codes[c], index, table) };
            }
            for r in 0..R {
                // SAFETY: the caller's promise.
                let input = s.splat(unsafe { read(streams.inputs.add(r * streams.input_stride)) });
                for c in 0..C {
                    sums[r][c] = match codec.operand() {
                        Codec::F32 => s.fma(operands[c], input, sums[r][c]),
                        Codec::Bf16 => s.dot_bf16(sums[r][c], operands[c], input),
                        Codec::Int16 => s.dot_words(sums[r][c], operands[c], input),
                        _ => s.dot_bytes(sums[r][c], operands[c], input),
                    };
                }
            }
            streams.inputs = streams.inputs.wrapping_add(4);
        }
        for c in 0..C {
            streams.codes[c] = streams.codes[c].wrapping_add(LINE);
        }
    }
}

/// The same for bit fields, whose codes are small enough to need no [`Simd::CODE_BIAS`].
///
/// # Safety
///
/// As for [`accumulate`], with the lines of `units` units.
#[inline(always)]
unsafe fn accumulate_units<S: Simd, const R: usize, const C: usize>(
    s: S,
    codec: Codec,
    streams: &mut Streams<C>,
    units: usize,
    sums: &mut [[S::V; C]; R],
) {
    // As many products as fit 16 bits.
    let run = UNIT_OPERANDS.min(128 >> codec.bits());
    for _ in 0..units {
        for line in 0..codec.bits() {
            streams.prefetch::<R>(L1_PREFETCH_BYTES + line * LINE);
        }
        for c in 0..C {
            let mut pairs = [s.splat_bits(0); R];
            repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                // SAFETY: the caller's promise.
                let operand = unsafe { unpack(s, codec, streams.codes[c], index, pairs[0]) };
                for r in 0..R {
                    // SAFETY: the caller's promise.
                    let input = unsafe { read(streams.inputs.add(r * streams.input_stride + 4 * index)) };
                    if !S::ADDS_IN_16_BITS {
                        sums[r][c] = s.dot_bytes(sums[r][c], operand, s.splat(input));
                        continue;
                    }
                    let products = s.dot_small_byte_pairs(operand, s.splat(input));
                    pairs[r] = s.in_register(s.add_halves(pairs[r], products));
                    if (index + 1).is_multiple_of(run) {
                        sums[r][c] = s.add_pairs(sums[r][c], pairs[r]);
                        pairs[r] = s.splat_bits(0);
                    }
                }
            });
            streams.codes[c] = streams.codes[c].wrapping_add(codec.bits() * LINE);
        }
        streams.inputs = streams.inputs.wrapping_add(4 * UNIT_OPERANDS);
    }
}

/// The micro-kernel's arguments: a block of chunks, and consecutive tiles of rows. Every pointer is
/// at the first chunk and the first row.
pub struct MicroKernel {
    pub codes: [*const u8; STRIPS],
    pub groups: [*const u8; STRIPS],
    pub inputs: *const u8,
    pub input_scales: *const u8,
    pub input_stride: usize,
    /// [`STRIPS`] vectors a row, which the product is added to.
    pub totals: *mut Line,
    /// Their indices among the `num_tiles` tiles that multiply this block.
    pub indices: Range<usize>,
    pub num_tiles: usize,
    /// Each strip's next block, which the first tiles prefetch between them: `1 << prefetch_shift`
    /// tiles a strip, each a share of `prefetch_bytes`.
    pub next_block: [*const u8; STRIPS],
    pub prefetch_shift: u32,
    pub prefetch_bytes: usize,
    pub prefetch_step: usize,
    pub num_chunks: usize,
    pub lines_per_chunk: usize,
    pub chunks_per_group: usize,
    /// Chunks of the first group that came before.
    pub chunk_in_group: usize,
    pub group_bytes: usize,
    /// The type of the groups' scales, if they have any.
    pub scale: Option<Float>,
    pub offsets_start: Option<usize>,
    pub zeros_start: usize,
    /// The zero point of all groups. Otherwise each has its own.
    pub zero: Option<u8>,
    pub table: [u8; LINE],
}

/// # Safety
///
/// `address` must be readable for sixteen values.
#[inline(always)]
pub unsafe fn load_floats<S: Simd, const C: usize>(
    s: S,
    float: Float,
    address: [*const u8; C],
    offset: usize,
) -> [S::V; C] {
    let mut vectors = [s.splat(0.0); C];
    for c in 0..C {
        // SAFETY: the caller's promise.
        vectors[c] = unsafe {
            let address = address[c].add(offset);
            match float {
                Float::F32 => read(address),
                Float::F16 => s.widen_f16(read(address)),
                Float::Bf16 => s.shift_left(s.widen_halves(read(address)), 16),
                Float::E8m0 => s.shift_left(s.widen_bytes(read(address)), 23),
                Float::E4m3 => s.mul(s.widen_fp8(read(address)), s.splat(256.0)),
            }
        };
    }
    vectors
}

impl MicroKernel {
    /// `is_resident` says that the codes fit the L1 cache and are used often enough to
    /// stay there.
    ///
    /// # Safety
    ///
    /// The pointers must cover `R` rows a tile, `C` strips and `self.num_chunks` chunks in
    /// `codec`, and `totals` must be exclusive.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        is_resident: bool,
    ) {
        for (tile, index) in self.indices.clone().enumerate() {
            let share = index & ((1 << self.prefetch_shift) - 1);
            let (next_block, step) = match self.next_block[..C].get(index >> self.prefetch_shift) {
                Some(strip) => (
                    strip.wrapping_add(share * self.prefetch_bytes),
                    self.prefetch_step,
                ),
                None => (self.inputs, 0),
            };
            // With fewer tiles than strips, a tile prefetches a second strip.
            let second_stream = match self.next_block[..C].get(index + self.num_tiles) {
                Some(strip) => strip.addr().wrapping_sub(next_block.addr()),
                None => 0,
            };
            let prefetcher = Prefetch::Weights {
                into_l1: !is_resident,
                next_block,
                second_stream,
                step,
            };
            // SAFETY: the caller's promise.
            unsafe { self.multiply_one::<S, R, C>(s, codec, tile * R, prefetcher) };
        }
    }

    /// # Safety
    ///
    /// As for `multiply`, with `row` the first of a tile.
    #[inline(always)]
    unsafe fn multiply_one<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        row: usize,
        prefetcher: Prefetch,
    ) {
        let table: S::V = cast(self.table);
        let is_integer = codec.is_integer();
        let bias = if codec.has_bit_fields() {
            0
        } else {
            S::CODE_BIAS
        };
        let codes = std::array::from_fn(|c| self.codes[c]);
        let inputs = self.inputs.wrapping_add(row * self.input_stride);
        let mut streams = Streams::<C> {
            codes,
            inputs,
            input_stride: self.input_stride,
            prefetcher,
        };
        let mut groups: [_; C] = std::array::from_fn(|c| self.groups[c]);
        let mut input_scales = self.input_scales.wrapping_add(row * self.input_stride);
        let mut chunk_in_group = self.chunk_in_group;
        let totals = self.totals.wrapping_add(row * STRIPS).cast::<S::V>();
        let mut sums = [[s.splat(0.0); C]; R];
        // SAFETY: every access is to those rows, strips and chunks.
        unsafe {
            // Where there are registers for the totals too, rescaling touches no memory.
            let mut register_totals = sums;
            let in_registers = is_integer && R <= S::INTEGER_ROWS && S::WIDE_ROWS == ROWS;
            if in_registers {
                for_each_accumulator!(R, C, |r, c| {
                    register_totals[r][c] = *totals.add(r * STRIPS + c)
                });
            }
            macro_rules! total {
                ($r:expr, $c:expr) => {
                    *(if in_registers {
                        &raw mut register_totals[$r][$c]
                    } else {
                        totals.add($r * STRIPS + $c)
                    })
                };
            }
            macro_rules! input {
                ($r:expr) => {
                    read::<ChunkScale>(input_scales.add($r * self.input_stride))
                };
            }
            if !is_integer && self.scale.is_none() {
                for_each_accumulator!(R, C, |r, c| sums[r][c] = total!(r, c));
                accumulate(
                    s,
                    codec,
                    table,
                    &mut streams,
                    self.num_chunks * self.lines_per_chunk,
                    &mut sums,
                );
                for_each_accumulator!(R, C, |r, c| total!(r, c) = sums[r][c]);
                return;
            }
            for _ in 0..self.num_chunks {
                for r in R..2 * R {
                    prefetch(
                        streams.inputs.wrapping_add(r * self.input_stride),
                        CacheLevel::L1,
                    );
                }
                // Sums start from -zero * Σ inputs, so that the loop multiplies bare codes.
                if codec.operand() != Codec::Int8 {
                    sums = [[s.splat(0.0); C]; R];
                } else if let Some(zero) = self.zero {
                    let zero = s.splat_bits((i32::from(zero) - bias) as u32);
                    for_each_accumulator!(R, C, |r, c| {
                        sums[r][c] = s.dot_halves(zero, s.splat(cast(input!(r).negated_sum)))
                    });
                } else {
                    for c in 0..C {
                        let zeros = s.widen_bytes(read(groups[c].add(self.zeros_start)));
                        let zeros = s.add_integers(zeros, s.splat_bits(-bias as u32));
                        for r in 0..R {
                            sums[r][c] = s.dot_halves(zeros, s.splat(cast(input!(r).negated_sum)));
                        }
                    }
                }
                accumulate(
                    s,
                    codec,
                    table,
                    &mut streams,
                    self.lines_per_chunk,
                    &mut sums,
                );
                if let Some(float) = self.scale {
                    let scales = load_floats(s, float, groups, 0);
                    for r in 0..R {
                        let input = if is_integer {
                            s.splat(input!(r).scale)
                        } else {
                            table
                        };
                        for c in 0..C {
                            let sum = sums[r][c];
                            let scale = scales[c];
                            total!(r, c) = if is_integer {
                                s.fma(s.integers_to_floats(sum), s.mul(scale, input), total!(r, c))
                            } else {
                                s.fma(sum, scale, total!(r, c))
                            };
                        }
                    }
                    if is_integer && let Some(offsets_start) = self.offsets_start {
                        let offsets = load_floats(s, float, groups, offsets_start);
                        for_each_accumulator!(R, C, |r, c| {
                            total!(r, c) = s.fma(offsets[c], s.splat(input!(r).sum), total!(r, c))
                        });
                    }
                } else {
                    for r in 0..R {
                        let input = s.splat(input!(r).scale);
                        for c in 0..C {
                            total!(r, c) =
                                s.fma(s.integers_to_floats(sums[r][c]), input, total!(r, c));
                        }
                    }
                }
                input_scales = input_scales.wrapping_add(size_of::<ChunkScale>());
                chunk_in_group += 1;
                if chunk_in_group == self.chunks_per_group {
                    chunk_in_group = 0;
                    for c in 0..C {
                        groups[c] = groups[c].wrapping_add(self.group_bytes);
                        prefetch(groups[c].wrapping_add(LANES * 16), CacheLevel::L1);
                    }
                }
            }
            if in_registers {
                for_each_accumulator!(R, C, |r, c| {
                    *totals.add(r * STRIPS + c) = register_totals[r][c]
                });
            }
        }
    }
}
