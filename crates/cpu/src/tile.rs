//! The innermost loops: `R` rows by `C` strips of sums, held in registers.

use std::ops::Range;

use bytemuck::cast;
use ops::Float;

use crate::input::ChunkScale;
use crate::layout::Codec;
use crate::simd::{LANES, LINE, Simd, prefetch};
use crate::workers::Line;

/// The most strips in a tile.
pub const STRIPS: usize = 4;
/// The most rows in a tile.
pub const ROWS: usize = 6;
/// How far ahead of its loads a strip is prefetched.
const NEAR: usize = 1024;

/// Cuts rows into the fewest pieces of at most `most`, as even as can be.
pub fn even_pieces(
    rows: Range<usize>,
    most: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = rows.len().div_ceil(most);
    let short = rows.len() / count.max(1);
    let longer = rows.len() % count.max(1);
    (0..count).map(move |piece| {
        let start = rows.start + piece * short + piece.min(longer);
        start..start + short + usize::from(piece < longer)
    })
}

/// Evaluates `$body` with the tile's shape as constants. Shapes that `$simd` has no registers for
/// are not compiled.
macro_rules! with_shape {
    ($simd:ty, $rows:expr, $wide:expr, |$r:ident, $c:ident| $body:expr) => {
        with_shape!(@each $simd, $rows, $wide, $r, $c, $body, 1 2 3 4 5 6)
    };
    (@each $simd:ty, $rows:expr, $wide:expr, $r:ident, $c:ident, $body:expr, $($n:literal)+) => {
        match ($rows, $wide) {
            $(
                ($n, true) => if const { $n <= <$simd>::WIDE_ROWS } {
                    const $r: usize = $n;
                    const $c: usize = $crate::tile::STRIPS;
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
macro_rules! each {
    ($rows:ident, $strips:ident, |$r:ident, $c:ident| $body:expr) => {
        for $r in 0..$rows {
            for $c in 0..$strips {
                $body;
            }
        }
    };
}
pub(crate) use each;

/// Evaluates `$body` with `$codec` as a constant, if it is one of those listed for `$simd`.
macro_rules! with_codec {
    ($simd:ty, $codec:expr, [$($any:ident)*], [$($plain:ident)*], |$name:ident| $body:expr) => {
        match $codec {
            $(Codec::$any => { const $name: Codec = Codec::$any; $body })*
            $(Codec::$plain => if const { !<$simd>::BF16 } { const $name: Codec = Codec::$plain; $body } else { unreachable!() },)*
            Codec::Bf16 => if const { <$simd>::BF16 } { const $name: Codec = Codec::Bf16; $body } else { unreachable!() },
            Codec::Fp8AsBf16 => if const { <$simd>::BF16 } { const $name: Codec = Codec::Fp8AsBf16; $body } else { unreachable!() },
            #[allow(unreachable_patterns)]
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_codec;

/// # Safety
/// `at` must be readable for a `T`.
#[inline(always)]
pub unsafe fn read<T>(at: *const u8) -> T {
    // SAFETY: the caller's promise.
    unsafe { at.cast::<T>().read_unaligned() }
}

/// One of the vectors that a line unpacks into.
///
/// # Safety
/// `line` must be readable for a whole line.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(
    s: S,
    codec: Codec,
    line: *const u8,
    index: usize,
    table: S::V,
) -> S::V {
    // SAFETY: every read lies within the line.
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
            Codec::Int4 => s.look_up(
                table,
                s.and(
                    s.shift_right(read(line), 4 * index as u32),
                    s.splat_bits(0x0f0f_0f0f),
                ),
            ),
        }
    }
}

/// Unpacks a run of lines once, for many rows to use.
#[inline(always)]
pub fn expand<S: Simd>(s: S, codec: Codec, lines: &[u8], table: [u8; LINE], out: &mut [Line]) {
    let table: S::V = cast(table);
    for (line, out) in lines
        .as_chunks::<LINE>()
        .0
        .iter()
        .zip(out.chunks_exact_mut(codec.operands_per_line()))
    {
        for index in 0..codec.operands_per_line() {
            // SAFETY: `line` is a whole line.
            out[index] = cast(unsafe { unpack(s, codec, line.as_ptr(), index, table) });
        }
    }
}

/// In unpacked chunks of 64 codebook levels, keeps those before (side 0) or after (side 1) the
/// place where each lane's group changes, and makes the others zero.
#[inline(always)]
pub fn keep_side(lines: &mut [Line], leads: [usize; LANES], side: usize) {
    let places: [u8; LINE] = std::array::from_fn(|byte| (leads[byte / 4] + byte % 4) as u8);
    for (index, line) in bytemuck::cast_slice_mut::<_, [u8; LINE]>(lines)
        .iter_mut()
        .enumerate()
    {
        for (level, place) in line.iter_mut().zip(places) {
            *level = if (place + index as u8 % 16 * 4) / 64 == side as u8 {
                *level
            } else {
                128
            };
        }
    }
}

/// Where a product reads, and what it prefetches on the way. All of it advances as lines are
/// multiplied.
pub struct Streams<const C: usize> {
    pub codes: [*const u8; C],
    pub inputs: *const u8,
    pub input_stride: usize,
    pub ahead: Ahead,
}

#[derive(Clone, Copy)]
pub enum Ahead {
    /// A stream that advances by `step` bytes a line. If `near`, also a second one, and each strip
    /// a little way on.
    Weights {
        near: bool,
        far: *const u8,
        second: usize,
        step: usize,
    },
    /// The line this many bytes on, with wrapping, from every line multiplied.
    Page(usize),
}

/// Adds the products of `lines` lines to `sums`.
///
/// # Safety Each of `streams.codes` must be readable for `lines` lines, and each of `R` rows of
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
    for _ in 0..lines {
        match &mut streams.ahead {
            Ahead::Weights {
                near,
                far,
                second,
                step,
            } => {
                for c in 0..if *near { C } else { 0 } {
                    prefetch(streams.codes[c].wrapping_add(NEAR), true);
                }
                if *near && R > 1 {
                    prefetch(far.wrapping_add(*second), false);
                }
                prefetch(*far, false);
                *far = far.wrapping_add(*step);
            }
            Ahead::Page(distance) => {
                for c in 0..C {
                    prefetch(streams.codes[c].wrapping_add(*distance), false);
                }
            }
        }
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

/// The product of a run of chunks with tiles of rows that follow one another. Every pointer is at
/// the first of both.
pub struct Tiles {
    pub codes: [*const u8; STRIPS],
    pub groups: [*const u8; STRIPS],
    pub inputs: *const u8,
    pub input_scales: *const u8,
    pub input_stride: usize,
    /// [`STRIPS`] vectors a row, which the product is added to.
    pub totals: *mut Line,
    /// Their places among the `count` tiles that multiply this block.
    pub indices: Range<usize>,
    pub count: usize,
    /// Each strip's next block, which the first tiles prefetch between them: `1 << far_shares`
    /// tiles a strip, each a share of `far_bytes`.
    pub far: [*const u8; STRIPS],
    pub far_shares: u32,
    pub far_bytes: usize,
    pub far_step: usize,
    pub chunks: usize,
    pub lines_per_chunk: usize,
    pub chunks_per_group: usize,
    /// Chunks of the first group that came before.
    pub into_group: usize,
    pub group_bytes: usize,
    /// The type of the groups' scales, if they have any.
    pub scale: Option<Float>,
    pub offsets_at: Option<usize>,
    pub zeros_at: usize,
    /// The zero of all groups. Otherwise each has its own.
    pub zero: Option<u8>,
    pub table: [u8; LINE],
}

/// # Safety
/// `at` must be readable for sixteen values.
#[inline(always)]
pub unsafe fn load_floats<S: Simd, const C: usize>(
    s: S,
    float: Float,
    at: [*const u8; C],
    offset: usize,
) -> [S::V; C] {
    let mut vectors = [s.splat(0.0); C];
    for c in 0..C {
        // SAFETY: the caller's promise.
        vectors[c] = unsafe {
            let at = at[c].add(offset);
            match float {
                Float::F32 => read(at),
                Float::F16 => s.widen_f16(read(at)),
                Float::Bf16 => s.shift_left(s.widen_halves(read(at)), 16),
                Float::E4m3 => s.mul(s.widen_fp8(read(at)), s.splat(256.0)),
            }
        };
    }
    vectors
}

impl Tiles {
    /// `is_resident` says that the codes fit the first-level cache and are used often enough to
    /// stay there.
    ///
    /// # Safety The pointers must cover `R` rows a tile, `C` strips and `self.chunks` chunks in
    /// `codec`, and `totals` must be exclusive.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        is_resident: bool,
    ) {
        for (tile, index) in self.indices.clone().enumerate() {
            let (far, step) = match self.far[..C].get(index >> self.far_shares) {
                Some(far) => (
                    far.wrapping_add((index & ((1 << self.far_shares) - 1)) * self.far_bytes),
                    self.far_step,
                ),
                None => (self.inputs, 0),
            };
            // With fewer tiles than strips, a tile takes on a second strip.
            let second = self.far[..C]
                .get(index + self.count)
                .map_or(0, |second| second.addr().wrapping_sub(far.addr()));
            // SAFETY: the caller's promise.
            unsafe {
                self.multiply_one::<S, R, C>(
                    s,
                    codec,
                    tile * R,
                    Ahead::Weights {
                        near: !is_resident,
                        far,
                        second,
                        step,
                    },
                )
            };
        }
    }

    /// # Safety
    /// As for `multiply`, with `row` the first of a tile.
    #[inline(always)]
    unsafe fn multiply_one<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        row: usize,
        ahead: Ahead,
    ) {
        let table: S::V = cast(self.table);
        let integer = codec.is_integer();
        let codes = std::array::from_fn(|c| self.codes[c]);
        let inputs = self.inputs.wrapping_add(row * self.input_stride);
        let mut streams = Streams::<C> {
            codes,
            inputs,
            input_stride: self.input_stride,
            ahead,
        };
        let mut groups: [_; C] = std::array::from_fn(|c| self.groups[c]);
        let mut input_scales = self.input_scales.wrapping_add(row * self.input_stride);
        let mut into_group = self.into_group;
        let totals = self.totals.wrapping_add(row * STRIPS).cast::<S::V>();
        let mut sums = [[s.splat(0.0); C]; R];
        // SAFETY: every access is to those rows, strips and chunks.
        unsafe {
            // Where there are registers for the totals too, rescaling touches no memory.
            let mut held = sums;
            let in_registers = integer && R <= S::INTEGER_ROWS && S::WIDE_ROWS == ROWS;
            if in_registers {
                each!(R, C, |r, c| held[r][c] = *totals.add(r * STRIPS + c));
            }
            macro_rules! total {
                ($r:expr, $c:expr) => {
                    *(if in_registers {
                        &raw mut held[$r][$c]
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
            if !integer && self.scale.is_none() {
                each!(R, C, |r, c| sums[r][c] = total!(r, c));
                accumulate(
                    s,
                    codec,
                    table,
                    &mut streams,
                    self.chunks * self.lines_per_chunk,
                    &mut sums,
                );
                each!(R, C, |r, c| total!(r, c) = sums[r][c]);
                return;
            }
            for _ in 0..self.chunks {
                for r in R..2 * R {
                    prefetch(streams.inputs.wrapping_add(r * self.input_stride), true);
                }
                // Sums start from -zero * Σ inputs, so that the loop multiplies bare codes.
                if codec.operand() != Codec::Int8 {
                    sums = [[s.splat(0.0); C]; R];
                } else if let Some(zero) = self.zero {
                    let zero = s.splat_bits((i32::from(zero) - S::CODE_BIAS) as u32);
                    each!(R, C, |r, c| sums[r][c] =
                        s.dot_halves(zero, s.splat(cast(input!(r).negated_sum))));
                } else {
                    for c in 0..C {
                        let zeros = s.widen_bytes(read(groups[c].add(self.zeros_at)));
                        let zeros = s.add_integers(zeros, s.splat_bits(-S::CODE_BIAS as u32));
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
                        let input = if integer {
                            s.splat(input!(r).scale)
                        } else {
                            table
                        };
                        for c in 0..C {
                            let sum = sums[r][c];
                            let scale = scales[c];
                            total!(r, c) = if integer {
                                s.fma(s.integers_to_floats(sum), s.mul(scale, input), total!(r, c))
                            } else {
                                s.fma(sum, scale, total!(r, c))
                            };
                        }
                    }
                    if let Some(at) = self.offsets_at.filter(|_| integer) {
                        let offsets = load_floats(s, float, groups, at);
                        each!(R, C, |r, c| total!(r, c) =
                            s.fma(offsets[c], s.splat(input!(r).sum), total!(r, c)));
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
                into_group += 1;
                if into_group == self.chunks_per_group {
                    into_group = 0;
                    for c in 0..C {
                        groups[c] = groups[c].wrapping_add(self.group_bytes);
                        prefetch(groups[c].wrapping_add(LANES * 16), true);
                    }
                }
            }
            if in_registers {
                each!(R, C, |r, c| *totals.add(r * STRIPS + c) = held[r][c]);
            }
        }
    }
}
