//! The INT8 GEMM for many rows, for the shapes that nearly all weights with one level of scales
//! have: chunks of 16, 32 or 64 codes that fit a byte around one zero point.
//!
//! A *panel* is a few chunks of a task's strips, small enough for the L1 cache. The first
//! tile of rows unpacks it there as it multiplies, which removes all differences between forms,
//! so the other tiles have no branches. They add the same terms in the same order as those in
//! `micro_kernel.rs`.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::cast;

use super::blocking::GemmTask;
use super::input::{self, ChunkScale};
use super::tile::{RowTiles, STRIPS, for_each_accumulator, split_evenly, with_codec, with_shape};
use super::unpack::{load_floats, unpack};
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch, read, repeat};
use crate::weights::bit_fields::UNIT_OPERANDS;
use crate::weights::{Codec, PackedWeight};
use crate::workers::Line;

/// Unpacked lines in a panel, over all its strips.
const PANEL_LINES: usize = 320;
const MAX_CHUNKS: usize = PANEL_LINES / 4;
/// Fewer rows cannot prefetch a whole panel in their time.
const MIN_ROWS: usize = 9;
/// The unpacked codes, and then each chunk's vectors of scales, shifts and offsets.
pub const SCRATCH_LINES: usize = PANEL_LINES + 3 * MAX_CHUNKS;
/// Without VNNI, four products of codes around this zero point can be added in 16 bits.
const SMALL_ZERO_POINT: u8 = 16;

pub fn suits(weight: &PackedWeight, rows: usize) -> bool {
    let layout = &weight.layout;
    let fits_int8 = match layout.codec {
        Codec::Int8 => {
            weight.zero == Some(128) || weight.zero.is_some() && layout.spec.form.has_offsets()
        }
        _ => weight.max_distance <= 127,
    };
    let has_usual_chunks = match layout.chunks.len {
        16 | 32 => layout.has_group_scales(),
        len => len == 64,
    };
    rows >= MIN_ROWS && fits_int8 && has_usual_chunks && !layout.spec.runs_on
}

/// `C` strips in chunks of `CHUNK_LINES` lines, whose unpacked codes have `ZERO_POINT` for their
/// zero point.
#[derive(Clone, Copy)]
struct Panel<const C: usize, const CHUNK_LINES: usize, const ZERO_POINT: u8> {
    packed: [*const u8; C],
    table: [u8; LINE],
    scratch: *mut Line,
    chunks: usize,
    is_first: bool,
    /// If the weight has offsets, how far its codes' zero point lies above `ZERO_POINT`.
    offsets: Option<i32>,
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
    let weight = task.weight;
    macro_rules! with_width {
        ($($rest:tt),+) => {
            if const { S::WIDE_ROWS >= S::INTEGER_ROWS } && task.strips.len() == STRIPS {
                sum_strips::<S, STRIPS, $($rest),+>(s, task, totals, scratch)
            } else {
                sum_strips::<S, 1, $($rest),+>(s, task, totals, scratch)
            }
        };
    }
    macro_rules! with_zero_point {
        ($chunk_lines:literal) => {
            if const { S::ADDS_IN_16_BITS } && weight.max_distance <= SMALL_ZERO_POINT {
                with_width!(true, $chunk_lines, SMALL_ZERO_POINT)
            } else if const { S::ADDS_IN_16_BITS } && weight.max_distance <= 64 {
                with_width!(true, $chunk_lines, 64)
            } else {
                with_width!(true, $chunk_lines, 128)
            }
        };
    }
    match weight.layout.chunks.len {
        16 => with_zero_point!(4),
        32 => with_zero_point!(8),
        _ if weight.layout.has_group_scales() => with_zero_point!(16),
        _ => with_width!(false, 16, 128),
    }
}

/// The most rows in a tile. Sums in 16 bits take registers of their own.
const fn max_height<S: Simd>(zero_point: u8) -> usize {
    if zero_point == SMALL_ZERO_POINT {
        S::SHORT_RUN_ROWS
    } else {
        S::INTEGER_ROWS
    }
}

fn sum_strips<
    S: Simd,
    const C: usize,
    const SCALED: bool,
    const CHUNK_LINES: usize,
    const ZERO_POINT: u8,
>(
    s: S,
    task: &GemmTask,
    totals: &mut [Line],
    scratch: &mut [Line],
) {
    assert!(
        totals.len() >= task.rows * STRIPS
            && scratch.len() >= SCRATCH_LINES
            && task.strips.len() == C
    );
    let layout = &task.weight.layout;
    let tiles = task.rows.div_ceil(max_height::<S>(ZERO_POINT));
    let height = task.rows / tiles;
    let num_taller = task.rows % tiles;
    let first_height = task.rows.div_ceil(tiles);
    for chunks in split_evenly(0..layout.chunks.count, PANEL_LINES / CHUNK_LINES / C) {
        let panel = s.enter(
            #[inline(always)]
            || Panel::<C, CHUNK_LINES, ZERO_POINT>::new(s, task, chunks.clone(), totals, scratch),
        );
        macro_rules! multiply {
            ($packed:expr, $height:expr, $tiles:expr, $first_row:expr) => {
                with_shape!(S, $height, false, |R, _NARROW| {
                    if const {
                        let most = max_height::<S>(ZERO_POINT);
                        R <= most && 2 * R >= most && (C == 1 || R <= S::WIDE_ROWS)
                    } {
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
            Codec::Int4 | Codec::Int4AsInt8 => {
                multiply!(Some(Codec::Int4AsInt8), first_height, 0..1, 0)
            }
            Codec::Int8 if const { ZERO_POINT == 128 } => {
                multiply!(Some(Codec::Int8), first_height, 0..1, 0)
            }
            codec => {
                with_codec!(S, codec, [Binary, Int2, Int3, Int5, Int6], [], |CODEC| s
                    .enter(
                        #[inline(always)]
                        // SAFETY: the panel is this task's, and has this codec.
                        || unsafe { panel.unpack_units(s, CODEC) }
                    ));
                multiply!(None, first_height, 0..1, 0)
            }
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

impl<const C: usize, const CHUNK_LINES: usize, const ZERO_POINT: u8>
    Panel<C, CHUNK_LINES, ZERO_POINT>
{
    const SCALES: usize = PANEL_LINES;
    /// What is added to each byte of narrow codes, to move their zero point to `ZERO_POINT`.
    const SHIFTS: usize = Self::SCALES + PANEL_LINES / CHUNK_LINES;
    const OFFSETS: usize = Self::SHIFTS + PANEL_LINES / CHUNK_LINES;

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
        let tiles = task.rows.div_ceil(max_height::<S>(ZERO_POINT));
        let bytes = layout.chunk_bytes;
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
                if layout.spec.form.has_offsets() {
                    let bytes = &group[layout.offsets_start()..layout.zeros_start()];
                    // SAFETY: the slice has sixteen offsets.
                    let [offsets] =
                        unsafe { load_floats(s, layout.spec.scale, [bytes.as_ptr()], 0) };
                    scratch[Self::OFFSETS + index] = cast(offsets);
                }
                if layout.codec != Codec::Int8 {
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
            task.next.layout.chunk_bytes
        };
        let scales_start = input::codes_bytes(layout) + chunks.start * size_of::<ChunkScale>();
        Self {
            packed,
            next,
            table: weight.table,
            scratch: scratch.as_mut_ptr(),
            chunks: chunks.len(),
            is_first: chunks.start == 0,
            offsets: layout
                .spec
                .form
                .has_offsets()
                .then(|| match (layout.codec, weight.zero) {
                    (Codec::Int8, Some(zero)) => i32::from(zero) - 128,
                    _ => 0,
                }),
            inputs: task
                .inputs
                .as_ptr()
                .wrapping_add(chunks.start * 4 * CHUNK_LINES),
            input_scales: task.inputs.as_ptr().wrapping_add(scales_start),
            stride: task.inputs.len() / task.rows,
            totals: totals.as_mut_ptr(),
            // The next panel may be a chunk longer.
            prefetch_step: ((chunks.len() + 1) * next_bytes)
                .div_ceil(chunks.len() * tiles * CHUNK_LINES / 4)
                .min(LINE),
        }
    }

    /// Unpacks bit fields whose lines do not unpack one by one.
    ///
    /// # Safety
    ///
    /// The panel's task must be alive and have this codec.
    #[inline(always)]
    unsafe fn unpack_units<S: Simd>(self, s: S, codec: Codec) {
        let scratch = self.scratch.cast::<S::V>();
        for unit in 0..self.chunks * CHUNK_LINES / UNIT_OPERANDS {
            let first_line = unit * UNIT_OPERANDS;
            for c in 0..C {
                // SAFETY: every access is to the panel's chunks and scratch.
                unsafe {
                    let source = self.packed[c].add(unit * codec.bits() * LINE);
                    let shift = *scratch.add(Self::SHIFTS + first_line / CHUNK_LINES * C + c);
                    repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let codes = unpack(s, codec, source, index, shift);
                        *scratch.add((first_line + index) * C + c) = s.add_integers(codes, shift);
                    });
                }
            }
        }
    }

    /// Tiles of `R` rows from `first_row` on. Given the `packed` codec, a tile unpacks the panel as
    /// it goes.
    ///
    /// # Safety
    ///
    /// The panel's task must be alive and have these rows, and without `packed` the panel must be
    /// unpacked.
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
        let in_registers = C == STRIPS && packed.is_none() && ZERO_POINT != SMALL_ZERO_POINT;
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
                        let mut pairs = [[s.splat_bits(0); C]; R];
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
                                    if codec != Codec::Int8 {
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
                                    match ZERO_POINT {
                                        SMALL_ZERO_POINT => {
                                            let products =
                                                s.dot_small_byte_pairs(operands[c], input);
                                            pairs[r][c] =
                                                s.in_register(s.add_halves(pairs[r][c], products));
                                        }
                                        64 => {
                                            sums[r][c] =
                                                s.dot_small_bytes(sums[r][c], operands[c], input)
                                        }
                                        _ => {
                                            sums[r][c] = s.dot_bytes(sums[r][c], operands[c], input)
                                        }
                                    }
                                }
                            }
                        }
                        if ZERO_POINT == SMALL_ZERO_POINT {
                            for_each_accumulator!(R, C, |r, c| sums[r][c] =
                                s.in_register(s.add_pairs(sums[r][c], pairs[r][c])));
                        }
                        lines = lines.add(4 * C);
                        inputs = inputs.add(16);
                    }
                    macro_rules! input {
                        ($r:expr) => {
                            read::<ChunkScale>(input_scales.add($r * stride))
                        };
                    }
                    macro_rules! add_to_total {
                        ($r:expr, $c:expr, $a:expr, $b:expr) => {{
                            let total = if in_registers {
                                &raw mut register_totals[$r][$c]
                            } else {
                                totals.add($r * STRIPS + $c)
                            };
                            *total = s.fma($a, $b, *total);
                        }};
                    }
                    if is_scaled
                        && ZERO_POINT == 128
                        && let Some(distance) = self.offsets
                        && distance != 0
                    {
                        let distance = s.splat_bits(distance as u32);
                        for_each_accumulator!(R, C, |r, c| {
                            sums[r][c] = s.dot_words(
                                sums[r][c],
                                distance,
                                s.splat(cast(input!(r).negated_sum)),
                            )
                        });
                    }
                    for_each_accumulator!(R, C, |r, c| {
                        let input = s.splat(input!(r).scale);
                        let scale = if is_scaled {
                            s.mul(*scratch.add(Self::SCALES + chunk * C + c), input)
                        } else {
                            input
                        };
                        add_to_total!(r, c, s.integers_to_floats(sums[r][c]), scale)
                    });
                    if is_scaled && self.offsets.is_some() {
                        for_each_accumulator!(R, C, |r, c| {
                            let offset = *scratch.add(Self::OFFSETS + chunk * C + c);
                            add_to_total!(r, c, offset, s.splat(input!(r).sum))
                        });
                    }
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
