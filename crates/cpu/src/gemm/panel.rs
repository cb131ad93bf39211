//! The INT8 GEMM for many rows, for the shape that nearly all weights have: chunks of 64 codes that
//! fit a byte around one zero point.
//!
//! A *panel* is a few chunks of a task's strips, small enough for the L1 cache. The first
//! tile of rows unpacks it there as it multiplies, which removes all differences between forms,
//! so the other tiles have no branches. They add the same terms in the same order as those in
//! `tile.rs`.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::cast;

use super::blocking::GemmTask;
use super::input::{self, ChunkScale};
use super::tile::{
    RowTiles, STRIPS, for_each_accumulator, load_floats, read, split_evenly, unpack, with_shape,
};
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch};
use crate::weights::{Codec, PackedWeight};
use crate::workers::Line;

const CHUNK: usize = 64;
const CHUNK_LINES: usize = CHUNK / 4;
/// Chunks in a panel, over all its strips.
const PANEL_CHUNKS: usize = 20;
/// Fewer rows cannot prefetch a whole panel in their time.
const MIN_ROWS: usize = 9;
/// The unpacked codes, and then a vector of scales and one of shifts for each chunk.
pub const SCRATCH_LINES: usize = PANEL_CHUNKS * (CHUNK_LINES + 2);

pub fn suits(weight: &PackedWeight, rows: usize) -> bool {
    let layout = &weight.layout;
    let spec = &layout.spec;
    let fits_int8 = weight.fits_8_bits || layout.codec == Codec::Int8 && weight.zero == Some(128);
    rows >= MIN_ROWS
        && fits_int8
        && layout.chunks.len == CHUNK
        && !spec.runs_on
        && !spec.form.has_offsets()
}

/// `C` strips, whose unpacked codes have `ZERO_POINT` for their zero point.
#[derive(Clone, Copy)]
struct Panel<const C: usize, const ZERO_POINT: u8> {
    packed: [*const u8; C],
    table: [u8; LINE],
    scratch: *mut Line,
    chunks: usize,
    is_first: bool,
    /// The first row's codes and scales for the first chunk, and the distance between rows.
    inputs: *const u8,
    input_scales: *const u8,
    stride: usize,
    totals: *mut Line,
    /// The next panel, and how far each of its strips is prefetched every four lines.
    next: [*const u8; C],
    prefetch_step: usize,
}

/// Fills `totals` with [`STRIPS`] vectors a row.
pub fn sum<S: Simd>(s: S, task: &GemmTask, totals: &mut [Line], scratch: &mut [Line]) {
    match (task.strips.len(), task.weight.layout.has_group_scales()) {
        (STRIPS, true) if const { S::CODE_BIAS != 0 } && task.weight.fits_7_bits => {
            sum_strips::<S, STRIPS, true, 64>(s, task, totals, scratch)
        }
        (STRIPS, true) => sum_strips::<S, STRIPS, true, 128>(s, task, totals, scratch),
        (STRIPS, false) => sum_strips::<S, STRIPS, false, 128>(s, task, totals, scratch),
        (_, true) if const { S::CODE_BIAS != 0 } && task.weight.fits_7_bits => {
            sum_strips::<S, 1, true, 64>(s, task, totals, scratch)
        }
        (_, true) => sum_strips::<S, 1, true, 128>(s, task, totals, scratch),
        (_, false) => sum_strips::<S, 1, false, 128>(s, task, totals, scratch),
    }
}

fn sum_strips<S: Simd, const C: usize, const SCALED: bool, const ZERO_POINT: u8>(
    s: S,
    task: &GemmTask,
    totals: &mut [Line],
    scratch: &mut [Line],
) {
    assert!(
        totals.len() >= task.rows * STRIPS
            && scratch.len() >= SCRATCH_LINES
            && (C == 1 || S::WIDE_ROWS >= S::INTEGER_ROWS)
    );
    let layout = &task.weight.layout;
    let tiles = task.rows.div_ceil(S::INTEGER_ROWS);
    let height = task.rows / tiles;
    let num_taller = task.rows % tiles;
    let first_height = task.rows.div_ceil(tiles);
    for chunks in split_evenly(0..layout.chunks.count, PANEL_CHUNKS / C) {
        let panel = s.enter(
            #[inline(always)]
            || Panel::<C, ZERO_POINT>::new(s, task, chunks, totals, scratch),
        );
        macro_rules! multiply {
            ($packed:expr, $height:expr, $tiles:expr, $first_row:expr) => {
                with_shape!(S, $height, false, |R, _NARROW| {
                    if const { R <= S::INTEGER_ROWS && (C == 1 || R <= S::WIDE_ROWS) } {
                        s.enter(
                            #[inline(always)]
                            // SAFETY: the panel is this task's, whose rows these tiles share out,
                            // and the first tile runs first.
                            || unsafe {
                                panel.multiply::<S, R>(s, $packed, SCALED, $tiles, $first_row)
                            },
                        )
                    } else {
                        unreachable!()
                    }
                })
            };
        }
        match layout.codec {
            Codec::Int4 => multiply!(Some(Codec::Int4), first_height, 0..1, 0),
            _ => multiply!(Some(Codec::Int8), first_height, 0..1, 0),
        }
        let taller = RowTiles {
            indices: 1..num_taller,
            height: height + 1,
            first_row: first_height,
        };
        let shorter = RowTiles {
            indices: num_taller.max(1)..tiles,
            height,
            first_row: first_height * num_taller.max(1),
        };
        for tiles in [taller, shorter] {
            if !tiles.indices.is_empty() {
                multiply!(None, tiles.height, tiles.indices, tiles.first_row);
            }
        }
    }
}

impl<const C: usize, const ZERO_POINT: u8> Panel<C, ZERO_POINT> {
    const SCALES: usize = PANEL_CHUNKS * CHUNK_LINES;
    /// What is added to each byte of 4-bit codes, to move their zero point to `ZERO_POINT`.
    const SHIFTS: usize = Self::SCALES + PANEL_CHUNKS;

    #[inline(always)]
    fn new<S: Simd>(
        s: S,
        task: &GemmTask,
        chunks: Range<usize>,
        totals: &mut [Line],
        scratch: &mut [Line],
    ) -> Self {
        let weight = task.weight;
        let layout = &weight.layout;
        let tiles = task.rows.div_ceil(S::INTEGER_ROWS);
        let bytes = layout.lines_per_chunk() * LINE;
        let group_bytes = layout.group_bytes();
        let first_group = chunks.start / layout.chunks_per_group;
        let chunk_in_group = chunks.start % layout.chunks_per_group;
        let mut packed = [std::ptr::null(); C];
        let mut next = [std::ptr::null(); C];
        for c in 0..C {
            packed[c] = task.codes(task.strips[c], &chunks).as_ptr();
            next[c] = task.codes_after(c, &chunks);
            if !layout.has_group_scales() && layout.codec == Codec::Int8 {
                continue;
            }
            if chunks.start == 0 {
                for line in task.next.groups(task.next_strips[c]).chunks(LINE) {
                    prefetch(line.as_ptr(), CacheLevel::L2);
                }
            }
            let mut group = &weight.groups(task.strips[c])[first_group * group_bytes..];
            let mut chunk_in_group = chunk_in_group;
            for index in (c..chunks.len() * C).step_by(C) {
                if layout.has_group_scales() {
                    let bytes = &group[..layout.offsets_start()];
                    // SAFETY: the slice has sixteen scales.
                    let [scales] =
                        unsafe { load_floats(s, layout.spec.scale, [bytes.as_ptr()], 0) };
                    scratch[Self::SCALES + index] = cast(scales);
                }
                if layout.codec == Codec::Int4 {
                    let shift = |zero: u8| {
                        (i32::from(ZERO_POINT) - i32::from(zero)).wrapping_mul(0x0101_0101)
                    };
                    scratch[Self::SHIFTS + index] = cast(match weight.zero {
                        Some(zero) => [shift(zero); LANES],
                        None => group[layout.zeros_start()..]
                            .first_chunk::<LANES>()
                            .map_or([0; LANES], |zeros| zeros.map(shift)),
                    });
                }
                chunk_in_group += 1;
                if chunk_in_group == layout.chunks_per_group {
                    group = &group[group_bytes..];
                    chunk_in_group = 0;
                }
            }
        }
        let next_bytes = if chunks.end < layout.chunks.count {
            bytes
        } else {
            task.next.layout.lines_per_chunk() * LINE
        };
        let scales_start = input::codes_bytes(layout) + chunks.start * size_of::<ChunkScale>();
        Self {
            packed,
            next,
            table: weight.table,
            scratch: scratch.as_mut_ptr(),
            chunks: chunks.len(),
            is_first: chunks.start == 0,
            inputs: task.inputs.as_ptr().wrapping_add(chunks.start * CHUNK),
            input_scales: task.inputs.as_ptr().wrapping_add(scales_start),
            stride: task.inputs.len() / task.rows,
            totals: totals.as_mut_ptr(),
            // The next panel may be a chunk longer.
            prefetch_step: ((chunks.len() + 1) * next_bytes)
                .div_ceil(chunks.len() * tiles * CHUNK_LINES / 4)
                .min(LINE),
        }
    }

    /// Tiles of `R` rows from `first_row` on. Given the `packed` codec, a tile unpacks the panel as
    /// it goes.
    ///
    /// # Safety
    ///
    /// The panel's task must be alive and have these rows, and without `packed` an earlier
    /// tile must have had it.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const R: usize>(
        self,
        s: S,
        packed: Option<Codec>,
        is_scaled: bool,
        tiles: Range<usize>,
        first_row: usize,
    ) {
        let Self {
            stride, scratch, ..
        } = self;
        let table: S::V = cast(self.table);
        let scratch = scratch.cast::<S::V>();
        // Where there are registers for the totals too, rescaling touches no memory.
        let in_registers = C == STRIPS && packed.is_none();
        let mut prefetch_offset =
            tiles.start * self.chunks * (CHUNK_LINES / 4) * self.prefetch_step;
        // SAFETY: every access is to those rows, and to the panel's chunks and scratch.
        unsafe {
            for row in (first_row..first_row + tiles.len() * R).step_by(R) {
                let mut inputs = self.inputs.add(row * stride);
                let mut input_scales = self.input_scales.add(row * stride);
                let totals = self.totals.add(row * STRIPS).cast::<S::V>();
                let mut register_totals = [[s.splat(0.0); C]; R];
                if in_registers && !self.is_first {
                    for_each_accumulator!(R, C, |r, c| {
                        register_totals[r][c] = *totals.add(r * STRIPS + c)
                    });
                }
                if !in_registers && self.is_first {
                    for_each_accumulator!(R, C, |r, c| *totals.add(r * STRIPS + c) = s.splat(0.0));
                }
                let mut lines = scratch;
                for chunk in 0..self.chunks {
                    let mut sums = [[s.splat(0.0); C]; R];
                    for r in 0..R {
                        prefetch(inputs.wrapping_add((R + r) * stride), CacheLevel::L1);
                        prefetch(input_scales.wrapping_add((R + r) * stride), CacheLevel::L1);
                        let input = read::<ChunkScale>(input_scales.add(r * stride));
                        if i32::from(ZERO_POINT) != S::CODE_BIAS {
                            let correction =
                                input.zero_point_correction >> (128 / ZERO_POINT).ilog2();
                            sums[r] = [s.splat(cast(correction)); C];
                        }
                    }
                    for quarter in 0..CHUNK_LINES / 4 {
                        for c in 0..C {
                            prefetch(self.next[c].wrapping_add(prefetch_offset), CacheLevel::L2);
                        }
                        prefetch_offset += self.prefetch_step;
                        for line in 0..4 {
                            // Otherwise the compiler loads many lines ahead, and runs out of
                            // registers.
                            compiler_fence(Ordering::SeqCst);
                            let mut operands = [table; C];
                            for c in 0..C {
                                let unpacked = lines.add(line * C + c);
                                if let Some(codec) = packed {
                                    let index = (chunk * CHUNK_LINES / 4 + quarter) * 4 + line;
                                    let per_line = codec.operands_per_line();
                                    let source = self.packed[c].add(index / per_line * LINE);
                                    operands[c] = unpack(s, codec, source, line % per_line, table);
                                    if codec == Codec::Int4 {
                                        let shift = *scratch.add(Self::SHIFTS + chunk * C + c);
                                        operands[c] = s.add_integers(operands[c], shift);
                                    }
                                    *unpacked = operands[c];
                                } else {
                                    operands[c] = *unpacked;
                                }
                            }
                            for r in 0..R {
                                let input = s.splat(read(inputs.add(r * stride + line * 4)));
                                for c in 0..C {
                                    sums[r][c] = match ZERO_POINT {
                                        64 => s.dot_small_bytes(sums[r][c], operands[c], input),
                                        _ => s.dot_bytes(sums[r][c], operands[c], input),
                                    };
                                }
                            }
                        }
                        lines = lines.add(4 * C);
                        inputs = inputs.add(16);
                    }
                    for_each_accumulator!(R, C, |r, c| {
                        let input = s.splat(read::<ChunkScale>(input_scales.add(r * stride)).scale);
                        let scale = if is_scaled {
                            s.mul(*scratch.add(Self::SCALES + chunk * C + c), input)
                        } else {
                            input
                        };
                        let total = if in_registers {
                            &raw mut register_totals[r][c]
                        } else {
                            totals.add(r * STRIPS + c)
                        };
                        *total = s.fma(s.integers_to_floats(sums[r][c]), scale, *total);
                    });
                    input_scales = input_scales.add(size_of::<ChunkScale>());
                }
                if in_registers {
                    for_each_accumulator!(R, C, |r, c| {
                        *totals.add(r * STRIPS + c) = register_totals[r][c]
                    });
                }
            }
        }
    }
}
