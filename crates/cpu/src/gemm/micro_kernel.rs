//! The general micro-kernel, for any weight with one level of scales: it sums chunks and scales them.

use std::ops::Range;

use bytemuck::cast;
use ops::Float;

use super::accumulate::{Prefetch, Streams, accumulate};
use super::input::ChunkScale;
use super::tile::{ROWS, STRIPS, for_each_accumulator};
use super::unpack::load_floats;
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch, read};
use crate::weights::Codec;
use crate::workers::Line;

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
            let prefetcher = Prefetch {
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
