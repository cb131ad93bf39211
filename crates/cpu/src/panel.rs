//! Integer products for many rows, in the shape that nearly all weights have: chunks of 64 codes
//! around 128.
//!
//! A *panel* is a few chunks of a task's strips, small enough for the first-level cache. The first
//! tile of rows unpacks it there as it multiplies, which settles all that differs between forms,
//! and the other tiles are straight code. They add the same terms in the same order as those in
//! `tile.rs`.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::cast;

use crate::blocks::Task;
use crate::input::{self, ChunkScale};
use crate::layout::Codec;
use crate::packed::Packed;
use crate::simd::{LANES, LINE, Simd, prefetch};
use crate::tile::{STRIPS, each, even_pieces, load_floats, read, unpack, with_shape};
use crate::workers::Line;

const CHUNK: usize = 64;
const CHUNK_LINES: usize = CHUNK / 4;
/// Chunks in a panel, over all its strips.
const PANEL_CHUNKS: usize = 20;
/// Fewer rows cannot prefetch a whole panel in their time.
const FEWEST_ROWS: usize = 9;
/// The unpacked codes, and then a vector of scales and one of shifts for each chunk.
pub const SPACE_LINES: usize = PANEL_CHUNKS * (CHUNK_LINES + 2);

pub fn suits(weight: &Packed, rows: usize) -> bool {
    let layout = &weight.layout;
    let spec = &weight.layout.spec;
    let is_centred = weight.spans_a_byte || layout.codec == Codec::Int8 && weight.zero == Some(128);
    rows >= FEWEST_ROWS
        && is_centred
        && layout.chunks.len == CHUNK
        && !spec.runs_on
        && !spec.form.has_offsets()
}

/// `C` strips, whose unpacked codes have `CENTRE` for their zero.
#[derive(Clone, Copy)]
struct Panel<const C: usize, const CENTRE: u8> {
    packed: [*const u8; C],

    table: [u8; LINE],
    space: *mut Line,
    chunks: usize,
    is_first: bool,
    /// The first row's codes and scales for the first chunk, and the distance between rows.
    inputs: *const u8,
    input_scales: *const u8,
    stride: usize,
    totals: *mut Line,
    /// The next panel, and how far each of its strips is prefetched every four lines.
    next: [*const u8; C],
    step: usize,
}

/// Fills `totals` with [`STRIPS`] vectors a row.
pub fn sum<S: Simd>(s: S, task: &Task, totals: &mut [Line], space: &mut [Line]) {
    match (task.strips.len(), task.weight.layout.scales_groups()) {
        (STRIPS, true) if const { S::CODE_BIAS != 0 } && task.weight.spans_seven_bits => {
            sum_strips::<S, STRIPS, true, 64>(s, task, totals, space)
        }
        (STRIPS, true) => sum_strips::<S, STRIPS, true, 128>(s, task, totals, space),
        (STRIPS, false) => sum_strips::<S, STRIPS, false, 128>(s, task, totals, space),
        (_, true) if const { S::CODE_BIAS != 0 } && task.weight.spans_seven_bits => {
            sum_strips::<S, 1, true, 64>(s, task, totals, space)
        }
        (_, true) => sum_strips::<S, 1, true, 128>(s, task, totals, space),
        (_, false) => sum_strips::<S, 1, false, 128>(s, task, totals, space),
    }
}

fn sum_strips<S: Simd, const C: usize, const SCALED: bool, const CENTRE: u8>(
    s: S,
    task: &Task,
    totals: &mut [Line],
    space: &mut [Line],
) {
    assert!(
        totals.len() >= task.rows * STRIPS
            && space.len() >= SPACE_LINES
            && (C == 1 || S::WIDE_ROWS >= S::INTEGER_ROWS)
    );
    let layout = &task.weight.layout;
    let tiles = task.rows.div_ceil(S::INTEGER_ROWS);
    let short = task.rows / tiles;
    let taller = task.rows % tiles;
    let first_height = short + usize::from(taller > 0);
    for chunks in even_pieces(0..layout.chunks.count, PANEL_CHUNKS / C) {
        let panel = s.enter(
            #[inline(always)]
            || Panel::<C, CENTRE>::new(s, task, chunks, totals, space),
        );
        macro_rules! multiply {
            ($packed:expr, $height:expr, $tiles:expr, $first_row:expr) => {
                with_shape!(S, $height, false, |R, _NARROW| if const {
                    R <= S::INTEGER_ROWS && (C == 1 || R <= S::WIDE_ROWS)
                } {
                    // SAFETY: the panel is this task's, whose rows these tiles share out, and the
                    // first tile runs first.
                    s.enter(
                        #[inline(always)]
                        || unsafe {
                            panel.multiply::<S, R>(s, $packed, SCALED, $tiles, $first_row)
                        },
                    )
                } else {
                    unreachable!()
                })
            };
        }
        match layout.codec {
            Codec::Int4 => multiply!(Some(Codec::Int4), first_height, 0..1, 0),
            _ => multiply!(Some(Codec::Int8), first_height, 0..1, 0),
        }
        let runs = [
            (short + 1, 1..taller, first_height),
            (short, taller.max(1)..tiles, first_height * taller.max(1)),
        ];
        for (height, tiles, first_row) in runs.into_iter().filter(|(_, tiles, _)| !tiles.is_empty())
        {
            multiply!(None, height, tiles, first_row);
        }
    }
}

impl<const C: usize, const CENTRE: u8> Panel<C, CENTRE> {
    const SCALES: usize = PANEL_CHUNKS * CHUNK_LINES;
    /// What is added to each byte of 4-bit codes, to move their zero to the centre.
    const SHIFTS: usize = Self::SCALES + PANEL_CHUNKS;

    #[inline(always)]
    fn new<S: Simd>(
        s: S,
        task: &Task,
        chunks: Range<usize>,
        totals: &mut [Line],
        space: &mut [Line],
    ) -> Self {
        let weight = task.weight;
        let layout = &task.weight.layout;
        let tiles = task.rows.div_ceil(S::INTEGER_ROWS);
        let bytes = layout.lines_per_chunk() * LINE;
        let group_bytes = layout.group_bytes();
        let first_group = chunks.start / layout.chunks_per_group;
        let into_group = chunks.start % layout.chunks_per_group;
        let mut packed = [std::ptr::null(); C];
        let mut next = [std::ptr::null(); C];
        for c in 0..C {
            packed[c] = task.codes(task.strips[c], &chunks).as_ptr();
            next[c] = task.codes_after(c, &chunks);
            if !layout.scales_groups() && layout.codec == Codec::Int8 {
                continue;
            }
            if chunks.start == 0 {
                task.next
                    .groups(task.next_strips[c])
                    .chunks(LINE)
                    .for_each(|line| prefetch(line.as_ptr(), false));
            }
            let mut group = &weight.groups(task.strips[c])[first_group * group_bytes..];
            let mut into_group = into_group;
            for at in (c..chunks.len() * C).step_by(C) {
                if layout.scales_groups() {
                    // SAFETY: the slice has sixteen scales.
                    let [scales] = unsafe {
                        load_floats(
                            s,
                            layout.spec.scale,
                            [group[..layout.offsets_at()].as_ptr()],
                            0,
                        )
                    };
                    space[Self::SCALES + at] = cast(scales);
                }
                if layout.codec == Codec::Int4 {
                    let shift =
                        |zero: u8| (i32::from(CENTRE) - i32::from(zero)).wrapping_mul(0x0101_0101);
                    space[Self::SHIFTS + at] = cast(match weight.zero {
                        Some(zero) => [shift(zero); LANES],
                        None => group[layout.zeros_at()..]
                            .first_chunk::<LANES>()
                            .map_or([0; LANES], |zeros| zeros.map(shift)),
                    });
                }
                into_group += 1;
                if into_group == layout.chunks_per_group {
                    group = &group[group_bytes..];
                    into_group = 0;
                }
            }
        }
        let next_bytes = if chunks.end < layout.chunks.count {
            bytes
        } else {
            task.next.layout.lines_per_chunk() * LINE
        };
        Self {
            packed,
            next,
            table: weight.table,
            space: space.as_mut_ptr(),
            chunks: chunks.len(),
            is_first: chunks.start == 0,
            inputs: task.inputs.as_ptr().wrapping_add(chunks.start * CHUNK),
            input_scales: task
                .inputs
                .as_ptr()
                .wrapping_add(input::codes_bytes(layout) + chunks.start * size_of::<ChunkScale>()),
            stride: task.inputs.len() / task.rows,
            totals: totals.as_mut_ptr(),
            // The next panel may be a chunk longer.
            step: ((chunks.len() + 1) * next_bytes)
                .div_ceil(chunks.len() * tiles * CHUNK_LINES / 4)
                .min(LINE),
        }
    }

    /// Tiles of `R` rows from `first_row` on. Given the `packed` codec, a tile unpacks the panel as
    /// it goes.
    ///
    /// # Safety The panel's task must be alive and have these rows, and without `packed` an earlier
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
        let Self { stride, space, .. } = self;
        let table: S::V = cast(self.table);
        let space = space.cast::<S::V>();
        // Where there are registers for the totals too, rescaling touches no memory.
        let in_registers = C == STRIPS && packed.is_none();
        let mut ahead = tiles.start * self.chunks * (CHUNK_LINES / 4) * self.step;
        // SAFETY: every access is to those rows, and to the panel's chunks and space.
        unsafe {
            for row in (first_row..first_row + tiles.len() * R).step_by(R) {
                let mut inputs = self.inputs.add(row * stride);
                let mut input_scales = self.input_scales.add(row * stride);
                let totals = self.totals.add(row * STRIPS).cast::<S::V>();
                let mut held = [[s.splat(0.0); C]; R];
                match (in_registers, self.is_first) {
                    (true, false) => each!(R, C, |r, c| held[r][c] = *totals.add(r * STRIPS + c)),
                    (false, true) => each!(R, C, |r, c| *totals.add(r * STRIPS + c) = s.splat(0.0)),
                    _ => {}
                }
                let mut lines = space;
                for chunk in 0..self.chunks {
                    let mut sums = [[s.splat(0.0); C]; R];
                    for r in 0..R {
                        prefetch(inputs.wrapping_add((R + r) * stride), true);
                        prefetch(input_scales.wrapping_add((R + r) * stride), true);
                        let input = read::<ChunkScale>(input_scales.add(r * stride));
                        if i32::from(CENTRE) != S::CODE_BIAS {
                            sums[r] = [s.splat(cast(input.centring >> (128 / CENTRE).ilog2())); C];
                        }
                    }
                    for quarter in 0..CHUNK_LINES / 4 {
                        for c in 0..C {
                            prefetch(self.next[c].wrapping_add(ahead), false);
                        }
                        ahead += self.step;
                        for line in 0..4 {
                            // Otherwise the compiler loads many lines ahead, and runs out of
                            // registers.
                            compiler_fence(Ordering::SeqCst);
                            let mut operands = [table; C];
                            for c in 0..C {
                                let place = lines.add(line * C + c);
                                if let Some(codec) = packed {
                                    let (index, share) = (
                                        (chunk * CHUNK_LINES / 4 + quarter) * 4 + line,
                                        codec.operands_per_line(),
                                    );
                                    let source = self.packed[c].add(index / share * LINE);
                                    operands[c] = unpack(s, codec, source, line % share, table);
                                    if codec == Codec::Int4 {
                                        operands[c] = s.add_integers(
                                            operands[c],
                                            *space.add(Self::SHIFTS + chunk * C + c),
                                        );
                                    }
                                    *place = operands[c];
                                } else {
                                    operands[c] = *place;
                                }
                            }
                            for r in 0..R {
                                let input = s.splat(read(inputs.add(r * stride + line * 4)));
                                for c in 0..C {
                                    sums[r][c] = match CENTRE {
                                        64 => s.dot_small_bytes(sums[r][c], operands[c], input),
                                        _ => s.dot_bytes(sums[r][c], operands[c], input),
                                    };
                                }
                            }
                        }
                        lines = lines.add(4 * C);
                        inputs = inputs.add(16);
                    }
                    each!(R, C, |r, c| {
                        let input = s.splat(read::<ChunkScale>(input_scales.add(r * stride)).scale);
                        let scale = if is_scaled {
                            s.mul(*space.add(Self::SCALES + chunk * C + c), input)
                        } else {
                            input
                        };
                        let total = if in_registers {
                            &raw mut held[r][c]
                        } else {
                            totals.add(r * STRIPS + c)
                        };
                        *total = s.fma(s.integers_to_floats(sums[r][c]), scale, *total);
                    });
                    input_scales = input_scales.add(size_of::<ChunkScale>());
                }
                if in_registers {
                    each!(R, C, |r, c| *totals.add(r * STRIPS + c) = held[r][c]);
                }
            }
        }
    }
}
