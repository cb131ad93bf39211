//! Cache blocking: cuts a task's rows into tiles, and its inputs into blocks that stay in the
//! cache.

use std::ops::Range;

use bytemuck::Zeroable;

use super::input::{self, ChunkScale};
use super::micro_kernel::MicroKernel;
use super::tile::{ROWS, RowTiles, STRIPS, split_evenly, with_codec, with_shape};
use super::unpack::{keep_side, unpack_lines};
use crate::simd::{LANES, LINE, Simd};
use crate::weights::{Codec, PackedLayout, PackedWeight};
use crate::workers::Line;

/// Unpacked lines of a strip that all of a task's rows multiply before the next are touched.
pub const BLOCK_LINES: usize = 256;
/// The same for wide integer tiles, which have so few rows that they need their block in the
/// L1 cache.
const RESIDENT_LINES: usize = 96;
/// Rows in a tile that unpacks its lines in registers.
const NARROW_ROWS: usize = 4;

/// A block of rows by one column tile.
pub struct GemmTask<'a> {
    pub weight: &'a PackedWeight,
    /// One strip, or [`STRIPS`].
    pub strips: &'a [usize],
    /// The task's rows, prepared.
    pub inputs: &'a [u8],
    pub rows: usize,
    /// What the thread is likely to multiply next, for prefetching.
    pub next: &'a PackedWeight,
    pub next_strips: [usize; STRIPS],
}

struct Blocking {
    num_tiles: usize,
    /// Whether lines are unpacked once into the cache, and not in each tile's registers.
    unpacks_first: bool,
    block_chunks: usize,
}

impl Blocking {
    fn new<S: Simd>(layout: &PackedLayout, rows: usize, is_wide: bool) -> Self {
        let is_integer = layout.codec.is_integer();
        let is_narrow = layout.codec != layout.codec.operand();
        let max_fused_rows = if is_integer { 2 * NARROW_ROWS } else { ROWS };
        let unpacks_first = layout.spec.runs_on || is_narrow && rows > max_fused_rows;
        // With few rows memory is the bound, so the fewest passes over the codes are best.
        let max_height = if is_narrow {
            S::WIDE_ROWS.min(NARROW_ROWS)
        } else {
            S::WIDE_ROWS
        };
        let has_few_rows = !unpacks_first && max_height > 1 && rows <= 2 * max_height;
        let usual_height = if is_integer && is_narrow && !unpacks_first {
            S::INTEGER_ROWS.min(NARROW_ROWS)
        } else if is_integer {
            S::INTEGER_ROWS
        } else {
            S::FLOAT_ROWS
        };
        let height = if has_few_rows {
            max_height
        } else {
            usual_height
        };
        let num_tiles = rows.div_ceil(height);
        let block_lines = if is_integer && is_wide {
            RESIDENT_LINES
        } else {
            BLOCK_LINES
        };
        let block_chunks = if num_tiles > 1 || unpacks_first {
            block_lines / layout.operands_per_chunk()
        } else {
            layout.chunks.count
        };
        Self {
            num_tiles,
            unpacks_first,
            block_chunks,
        }
    }
}

impl GemmTask<'_> {
    /// Where the codes that follow `chunks` begin, for the `c`th strip.
    #[inline(always)]
    pub fn codes_after(&self, c: usize, chunks: &Range<usize>) -> *const u8 {
        if chunks.end < self.weight.layout.chunks.count {
            self.codes(self.strips[c], chunks).as_ptr_range().end
        } else {
            self.next.codes(self.next_strips[c]).as_ptr()
        }
    }

    /// Fills `totals` with [`STRIPS`] vectors a row. `unpacked` has [`BLOCK_LINES`] vectors of
    /// scratch for each strip.
    pub fn sum<S: Simd>(&self, s: S, totals: &mut [Line], unpacked: &mut [Line]) {
        let layout = &self.weight.layout;
        let blocking = Blocking::new::<S>(layout, self.rows, self.strips.len() == STRIPS);
        totals.fill(Line::zeroed());
        // Where groups run on between rows, each chunk meets two of a row's groups, and each side
        // gets a pass.
        let last_side = if layout.spec.runs_on { 1 } else { 0 };
        for side in 0..=last_side {
            for chunks in split_evenly(0..layout.chunks.count, blocking.block_chunks) {
                let mut kernel = self.micro_kernel(&blocking, &chunks, side);
                if blocking.unpacks_first {
                    let blocks = unpacked.chunks_mut(BLOCK_LINES).take(self.strips.len());
                    for (c, out) in blocks.enumerate() {
                        self.unpack_block(s, self.strips[c], &chunks, side, out);
                        kernel.codes[c] = out.as_ptr().cast();
                    }
                }
                self.multiply(s, &blocking, kernel, chunks.start, totals);
            }
        }
    }

    #[inline(always)]
    pub fn codes(&self, strip: usize, chunks: &Range<usize>) -> &[u8] {
        let bytes = self.weight.layout.chunk_bytes;
        &self.weight.codes(strip)[chunks.start * bytes..chunks.end * bytes]
    }

    /// The arguments for one block of chunks. [`Self::multiply`] fills in the rows.
    #[inline(always)]
    fn micro_kernel(&self, blocking: &Blocking, chunks: &Range<usize>, side: usize) -> MicroKernel {
        let weight = self.weight;
        let layout = &self.weight.layout;
        let inputs = self.inputs.as_ptr();
        let mut block = [&[][..]; STRIPS];
        let mut groups = [inputs; STRIPS];
        let mut next_block = [inputs; STRIPS];
        let first_group = chunks.start / layout.chunks_per_group + side;
        for (c, &strip) in self.strips.iter().enumerate() {
            block[c] = self.codes(strip, chunks);
            groups[c] = weight.groups(strip)[first_group * layout.group_bytes()..].as_ptr();
            if blocking.num_tiles > 1 {
                next_block[c] = self.codes_after(c, chunks);
            }
        }
        let prefetch_shift = (blocking.num_tiles / self.strips.len()).clamp(1, 4).ilog2();
        let line_bytes = if blocking.unpacks_first {
            layout.chunk_bytes / layout.operands_per_chunk()
        } else {
            LINE
        };
        MicroKernel {
            codes: block.map(<[u8]>::as_ptr),
            groups,
            inputs,
            input_scales: inputs,
            input_stride: self.inputs.len() / self.rows,
            totals: std::ptr::null_mut(),
            indices: 0..0,
            num_tiles: blocking.num_tiles,
            next_block,
            prefetch_shift,
            prefetch_bytes: block[0].len() >> prefetch_shift,
            prefetch_step: if blocking.num_tiles > 1 {
                line_bytes >> prefetch_shift
            } else {
                0
            },
            num_chunks: chunks.len(),
            lines_per_chunk: if blocking.unpacks_first {
                layout.operands_per_chunk()
            } else {
                layout.lines_per_chunk()
            },
            chunks_per_group: layout.chunks_per_group,
            chunk_in_group: chunks.start % layout.chunks_per_group,
            group_bytes: layout.group_bytes(),
            scale: layout.has_group_scales().then_some(layout.spec.scale),
            offsets_start: layout
                .spec
                .form
                .has_offsets()
                .then_some(layout.offsets_start()),
            zeros_start: layout.zeros_start(),
            zero: weight.zero,
            table: weight.table,
        }
    }

    #[inline]
    fn unpack_block<S: Simd>(
        &self,
        s: S,
        strip: usize,
        chunks: &Range<usize>,
        side: usize,
        out: &mut [Line],
    ) {
        let weight = self.weight;
        let codes = self.codes(strip, chunks);
        let out = &mut out[..chunks.len() * weight.layout.operands_per_chunk()];
        with_codec!(
            S,
            weight.layout.codec,
            [F16AsF32],
            [
                Bf16AsF32,
                Fp8AsF32,
                Binary,
                Int2,
                Int3,
                Int4,
                Int5,
                Int6,
                Int4AsInt8,
                Int4AsInt16
            ],
            |CODEC| {
                s.enter(
                    #[inline(always)]
                    || unpack_lines(s, CODEC, codes, weight.table, out),
                )
            }
        );
        if weight.layout.spec.runs_on {
            let leads = std::array::from_fn(|lane| weight.lead(strip * LANES + lane));
            s.enter(
                #[inline(always)]
                || keep_side(out, leads, side),
            );
        }
    }

    #[inline]
    fn multiply<S: Simd>(
        &self,
        s: S,
        blocking: &Blocking,
        mut kernel: MicroKernel,
        first_chunk: usize,
        totals: &mut [Line],
    ) {
        let layout = &self.weight.layout;
        let codec = if blocking.unpacks_first {
            layout.codec.operand()
        } else {
            layout.codec
        };
        for tiles in RowTiles::even(self.rows, blocking.num_tiles) {
            let RowTiles {
                indices,
                height,
                first_row,
            } = tiles;
            if indices.is_empty() {
                continue;
            }
            let row = self.inputs[first_row * kernel.input_stride..].as_ptr();
            kernel.inputs = row.wrapping_add(first_chunk * layout.operands_per_chunk() * 4);
            kernel.input_scales = row
                .wrapping_add(input::codes_bytes(layout) + first_chunk * size_of::<ChunkScale>());
            kernel.totals =
                totals[first_row * STRIPS..][..indices.len() * height * STRIPS].as_mut_ptr();
            kernel.indices = indices;
            with_codec!(
                S,
                codec,
                [F32, F16AsF32],
                [
                    Bf16AsF32,
                    Fp8AsF32,
                    Int8,
                    Binary,
                    Int2,
                    Int3,
                    Int4,
                    Int5,
                    Int6,
                    Int4AsInt8,
                    Int16,
                    Int4AsInt16
                ],
                |CODEC| {
                    with_shape!(S, height, self.strips.len() == STRIPS, |R, C| {
                        if const { R > NARROW_ROWS && CODEC.is_integer() && CODEC.bits() < 8 } {
                            unreachable!()
                        }
                        // SAFETY: every pointer comes from a slice that covers these rows, strips
                        // and chunks.
                        s.enter(
                            #[inline(always)]
                            || unsafe {
                                let is_resident = matches!(CODEC, Codec::Int8 | Codec::Int16)
                                    && R <= S::INTEGER_ROWS
                                    && blocking.num_tiles >= STRIPS;
                                // Each branch is compiled with its constant.
                                if is_resident {
                                    kernel.multiply::<S, R, C>(s, CODEC, true)
                                } else {
                                    kernel.multiply::<S, R, C>(s, CODEC, false)
                                }
                            },
                        )
                    })
                }
            );
        }
    }
}
