//! Attention's two products over one partition, in register tiles of `R` queries by `C` strips.
//!
//! Some strips stay in the L1 cache while all tiles pass over them. Each tile prefetches its share
//! of what the next product reads: the values during the keys, and the next keys during the values.
//! So memory is read at an even rate, however many queries there are.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;
use ops::{BLOCK_TOKENS, MAX_HEAD_DIM};

use super::page::KvCodec;
use super::partition::{Partition, SCORE_LINES, ScoreRow};
use super::softmax::SoftmaxState;
use crate::gemm::tile::with_shape;
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch, read};
use crate::weights::Codec;
use crate::workers::Line;

/// A constant stride takes no register, and an odd one spreads the rows over the cache's sets.
pub const QUERY_LINES: usize = MAX_HEAD_DIM / LANES + 1;

/// One query, in the operand's type.
pub type QueryRow = [Line; QUERY_LINES];

/// Some queries over one partition.
pub struct Products<'a> {
    pub codec: KvCodec,
    pub partition: &'a Partition,
    /// Vectors of `f32` in a head, and so from one output to the next.
    pub lines: usize,
    pub rows: &'a [SoftmaxState],
}

/// Consecutive tiles of one height.
struct Tiles {
    indices: Range<usize>,
    height: usize,
    first_row: usize,
    /// The bytes that a tile prefetches for each line that it multiplies.
    share: usize,
}

/// Where a product reads, and what it prefetches on the way.
struct Streams<const C: usize> {
    codes: [*const u8; C],
    inputs: *const u8,
    input_stride: usize,
    ahead: [*const u8; C],
    ahead_step: usize,
}

/// Evaluates `$body` in a function of its own, with the codec and the tiles' shape as constants.
/// Codecs that the instruction set never gets are not compiled.
macro_rules! with_kernel {
    ($s:ident, $codec:expr, $height:expr, |$name:ident, $r:ident, $c:ident| $body:expr) => {
        with_kernel!(@codecs $s, $codec, $height, $name, $r, $c, $body,
            Bf16 if S::BF16,
            Fp8AsBf16 if S::BF16,
            Bf16AsF32 if !S::BF16,
            Fp8AsF32 if !S::BF16,
            Int16 if !S::BF16,
            Int8AsInt16 if true)
    };
    (@codecs $s:ident, $codec:expr, $height:expr, $name:ident, $r:ident, $c:ident, $body:expr,
        $($variant:ident if $is_compiled:expr),+) => {
        match $codec {
            $(KvCodec::$variant => if const { $is_compiled } {
                const $name: KvCodec = KvCodec::$variant;
                with_shape!(S, $height, $height <= S::WIDE_ROWS, |$r, $c| {
                    $s.enter(#[inline(always)] || $body)
                })
            } else {
                unreachable!()
            },)+
        }
    };
}

impl Products<'_> {
    /// Fills each row's scores, for the blocks that it sees.
    #[inline(always)]
    pub fn multiply_keys<S: Simd>(&self, s: S, queries: &[QueryRow], scores: &mut [ScoreRow]) {
        for tiles in self.tiles(S::FLOAT_ROWS) {
            with_kernel!(s, self.codec, tiles.height, |CODEC, R, C| {
                self.key_tiles::<S, R, C>(s, CODEC, &tiles, queries, scores)
            });
        }
    }

    /// Merges the product of the weights and the values into each row's output.
    #[inline(always)]
    pub fn multiply_values<S: Simd>(&self, s: S, weights: &[ScoreRow], outputs: &mut [Line]) {
        for tiles in self.tiles(S::FLOAT_ROWS) {
            with_kernel!(s, self.codec, tiles.height, |CODEC, R, C| {
                let whole = self.lines / C * C;
                self.value_tiles::<S, R, C>(s, CODEC, &tiles, 0..whole, weights, outputs);
                if C > 1 {
                    let rest = whole..self.lines;
                    self.value_tiles::<S, R, 1>(s, CODEC, &tiles, rest, weights, outputs);
                }
            });
        }
    }

    /// The fewest tiles that hold the rows, as even as can be.
    #[inline(always)]
    fn tiles(&self, max_height: usize) -> impl Iterator<Item = Tiles> {
        let count = self.rows.len().div_ceil(max_height);
        let height = self.rows.len() / count;
        let num_taller = self.rows.len() % count;
        let share = LINE.div_ceil(count);
        let taller = Tiles {
            indices: 0..num_taller,
            height: height + 1,
            first_row: 0,
            share,
        };
        let others = Tiles {
            indices: num_taller..count,
            height,
            first_row: num_taller * (height + 1),
            share,
        };
        [taller, others]
            .into_iter()
            .filter(|tiles| !tiles.indices.is_empty())
    }

    #[inline(always)]
    fn key_tiles<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: KvCodec,
        tiles: &Tiles,
        queries: &[QueryRow],
        scores: &mut [ScoreRow],
    ) {
        let partition = self.partition;
        let blocks = partition.blocks_seen_by(self.rows);
        let strip_lines = self.lines * LANES * codec.bytes() / 4;
        for first in (2 * blocks.start..2 * blocks.end).step_by(C) {
            // Past the end, the last strip is multiplied again.
            let strips: [_; C] = from_fn(|c| (first + c).min(2 * blocks.end - 1));
            let find = |pages: &[*const u8], strip: usize| {
                pages[strip / 2].wrapping_add(strip % 2 * strip_lines * LINE)
            };
            let codes = from_fn(|c| find(&partition.keys, strips[c]));
            let width = C.min(2);
            let values: [_; C] = from_fn(|c| find(&partition.values, strips[c - c % width]));
            for (nth, index) in tiles.indices.clone().enumerate() {
                let row = tiles.first_row + nth * R;
                let seen = partition.blocks_seen_by(&self.rows[row..][..R]);
                if first + C <= 2 * seen.start || first >= 2 * seen.end {
                    continue;
                }
                let streams = Streams::<C> {
                    codes,
                    inputs: queries[row..][..R].as_ptr().cast(),
                    input_stride: QUERY_LINES * LINE,
                    ahead: from_fn(|c| {
                        values[c]
                            .wrapping_add((index * strip_lines * width + c % width) * tiles.share)
                    }),
                    ahead_step: width * tiles.share,
                };
                let mut sums = [[s.splat(0.0); C]; R];
                // SAFETY: each strip of keys has `strip_lines` lines, and each query as many inputs.
                unsafe { accumulate(s, codec, streams, strip_lines, &mut sums) };
                let scores = &mut scores[row..][..R];
                for c in 0..C {
                    let strip = strips[c] % partition.scales.len();
                    for r in 0..R {
                        scores[r][strip] = cast(if codec.is_integer() {
                            let scales = cast(partition.scales[strip].keys);
                            s.mul(s.integers_to_floats(sums[r][c]), scales)
                        } else {
                            sums[r][c]
                        });
                    }
                }
            }
        }
    }

    /// For some strips of dimensions, `C` at a time.
    #[inline(always)]
    fn value_tiles<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: KvCodec,
        tiles: &Tiles,
        strips: Range<usize>,
        weights: &[ScoreRow],
        outputs: &mut [Line],
    ) {
        let partition = self.partition;
        let strip_lines = BLOCK_TOKENS * codec.bytes() / 4;
        let weight_bytes = BLOCK_TOKENS * 4 / codec.operand().inputs_per_line();
        for first in strips.step_by(C) {
            let find =
                |page: *const u8, c: usize| page.wrapping_add((first + c) * strip_lines * LINE);
            for (nth, index) in tiles.indices.clone().enumerate() {
                let row = tiles.first_row + nth * R;
                let rows = &self.rows[row..][..R];
                let weights = weights[row..][..R].as_ptr().cast::<u8>();
                let mut sums = [[s.splat(0.0); C]; R];
                for block in partition.blocks_seen_by(rows) {
                    let next = find(partition.next[block], 0);
                    let streams = Streams::<C> {
                        codes: from_fn(|c| find(partition.values[block], c)),
                        inputs: weights.wrapping_add(block * weight_bytes),
                        input_stride: SCORE_LINES * LINE,
                        ahead: from_fn(|c| {
                            next.wrapping_add((index * strip_lines * C + c) * tiles.share)
                        }),
                        ahead_step: C * tiles.share,
                    };
                    // SAFETY: each strip of values has `strip_lines` lines, and each row has a
                    // weight for each position of the block.
                    unsafe { accumulate(s, codec, streams, strip_lines, &mut sums) };
                }
                let outputs = &mut outputs[row * self.lines + first..][..(R - 1) * self.lines + C];
                for r in 0..R {
                    let SoftmaxState {
                        rescale,
                        weight_scale,
                        ..
                    } = rows[r];
                    let outputs = &mut outputs[r * self.lines..][..C];
                    for c in 0..C {
                        let sum = if codec.is_integer() {
                            s.mul(s.integers_to_floats(sums[r][c]), s.splat(weight_scale))
                        } else {
                            sums[r][c]
                        };
                        rescale.accumulate_into(s, &mut outputs[c], sum);
                    }
                }
            }
        }
    }
}

/// One of the vectors that a line unpacks into.
///
/// # Safety
///
/// `line` must be readable for a whole line.
#[inline(always)]
unsafe fn unpack<S: Simd>(s: S, codec: KvCodec, line: *const u8, index: usize) -> S::V {
    // SAFETY: every read lies within the line.
    unsafe {
        match codec {
            KvCodec::Bf16 | KvCodec::Int16 => read(line),
            KvCodec::Bf16AsF32 if index == 0 => s.shift_left(read(line), 16),
            KvCodec::Bf16AsF32 => s.and(read(line), s.splat_bits(0xffff_0000)),
            KvCodec::Fp8AsBf16 => s.fp8_to_bf16(read(line), index == 1),
            KvCodec::Fp8AsF32 => s.widen_fp8(read(line.add(index * 16))),
            KvCodec::Int8AsInt16 => s.bytes_to_words(read(line.add(index * 32))),
        }
    }
}

/// Adds the products of `lines` lines to `sums`.
///
/// # Safety
///
/// Each of `streams.codes` must be readable for `lines` lines, and each of `R` rows of inputs for
/// as many inputs.
#[inline(always)]
unsafe fn accumulate<S: Simd, const R: usize, const C: usize>(
    s: S,
    codec: KvCodec,
    streams: Streams<C>,
    lines: usize,
    sums: &mut [[S::V; C]; R],
) {
    let operands_per_line = 4 / codec.bytes() / codec.operand().inputs_per_line();
    for line in 0..lines {
        for c in 0..C {
            prefetch(
                streams.ahead[c].wrapping_add(line * streams.ahead_step),
                CacheLevel::L2,
            );
        }
        for index in 0..operands_per_line {
            let mut operands = [s.splat(0.0); C];
            for c in 0..C {
                // SAFETY: the caller's promise.
                operands[c] = unsafe { unpack(s, codec, streams.codes[c].add(line * LINE), index) };
            }
            for r in 0..R {
                let offset = r * streams.input_stride + (line * operands_per_line + index) * 4;
                // SAFETY: the caller's promise.
                let input = s.splat(unsafe { read(streams.inputs.add(offset)) });
                for c in 0..C {
                    sums[r][c] = match codec.operand() {
                        Codec::F32 => s.fma(operands[c], input, sums[r][c]),
                        Codec::Bf16 => s.dot_bf16(sums[r][c], operands[c], input),
                        _ => s.dot_words(sums[r][c], operands[c], input),
                    };
                }
            }
        }
    }
}
