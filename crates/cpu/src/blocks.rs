//! One task's sums: cuts its rows into tiles and its inputs into blocks that stay in the cache.
//!
//! None of the choices here changes the order in which an output's terms are added.

use std::ops::Range;

use bytemuck::Zeroable;

use crate::input::{self, ChunkScale};
use crate::layout::{Codec, Layout};
use crate::packed::Packed;
use crate::simd::{LANES, LINE, Simd};
use crate::tile::{self, ROWS, STRIPS, Tiles, even_pieces, with_codec, with_shape};
use crate::workers::Line;

/// Unpacked lines of a strip that all of a task's rows multiply before the next are touched.
pub const BLOCK_LINES: usize = 256;
/// The same for wide integer tiles, which have so few rows that they need their block in the
/// first-level cache.
const RESIDENT_LINES: usize = 96;
/// Rows in a tile that unpacks its lines in registers.
const NARROW_ROWS: usize = 4;

pub struct Task<'a> {
    pub weight: &'a Packed,
    /// One strip, or [`STRIPS`].
    pub strips: &'a [usize],
    /// The task's rows, prepared.
    pub inputs: &'a [u8],
    pub rows: usize,
    /// What the thread is likely to multiply next, for prefetching.
    pub next: &'a Packed,
    pub next_strips: [usize; STRIPS],
}

struct Cut {
    tiles: usize,
    /// Whether lines are unpacked once into the cache, and not in each tile's registers.
    expands: bool,
    block_chunks: usize,
}

impl Cut {
    fn new<S: Simd>(layout: &Layout, rows: usize, is_wide: bool) -> Self {
        let is_integer = layout.codec.is_integer();
        let is_narrow = layout.codec.operands_per_line() > 1;
        let expands = layout.spec.runs_on
            || is_narrow && rows > if is_integer { 2 * NARROW_ROWS } else { ROWS };
        // With few rows memory is the bound, so the fewest passes over the codes are best.
        let tallest = if is_narrow {
            S::WIDE_ROWS.min(NARROW_ROWS)
        } else {
            S::WIDE_ROWS
        };
        let is_few = !expands && tallest > 1 && rows <= 2 * tallest;
        let usual = if is_integer {
            S::INTEGER_ROWS
        } else {
            S::FLOAT_ROWS
        };
        let tiles = rows.div_ceil(if is_few { tallest } else { usual });
        let block_lines = if is_integer && is_wide {
            RESIDENT_LINES
        } else {
            BLOCK_LINES
        };
        let block_chunks = if tiles > 1 || expands {
            block_lines / layout.operands_per_chunk()
        } else {
            layout.chunks.count
        };
        Self {
            tiles,
            expands,
            block_chunks,
        }
    }
}

impl Task<'_> {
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
    /// space for each strip.
    pub fn sum<S: Simd>(&self, s: S, totals: &mut [Line], unpacked: &mut [Line]) {
        let layout = &self.weight.layout;
        let cut = Cut::new::<S>(layout, self.rows, self.strips.len() == STRIPS);
        totals.fill(Line::zeroed());
        // Where groups run on between rows, each chunk meets two of a row's groups, and each side
        // gets a pass.
        for side in 0..=usize::from(layout.spec.runs_on) {
            for chunks in even_pieces(0..layout.chunks.count, cut.block_chunks) {
                let mut tiles = self.tiles(&cut, &chunks, side);
                if cut.expands {
                    for (c, out) in unpacked
                        .chunks_mut(BLOCK_LINES)
                        .enumerate()
                        .take(self.strips.len())
                    {
                        self.expand(s, self.strips[c], &chunks, side, out);
                        tiles.codes[c] = out.as_ptr().cast();
                    }
                }
                self.multiply(s, &cut, tiles, chunks.start, totals);
            }
        }
    }

    #[inline(always)]
    pub fn codes(&self, strip: usize, chunks: &Range<usize>) -> &[u8] {
        let bytes = self.weight.layout.lines_per_chunk() * LINE;
        &self.weight.codes(strip)[chunks.start * bytes..chunks.end * bytes]
    }

    /// All but which rows.
    #[inline(always)]
    fn tiles(&self, cut: &Cut, chunks: &Range<usize>, side: usize) -> Tiles {
        let weight = self.weight;
        let layout = &self.weight.layout;
        let inputs = self.inputs.as_ptr();
        let mut block = [&[][..]; STRIPS];
        let mut groups = [inputs; STRIPS];
        let mut far = [inputs; STRIPS];
        let first_group = chunks.start / layout.chunks_per_group + side;
        for (c, &strip) in self.strips.iter().enumerate() {
            block[c] = self.codes(strip, chunks);
            groups[c] = weight.groups(strip)[first_group * layout.group_bytes()..].as_ptr();
            if cut.tiles > 1 {
                far[c] = self.codes_after(c, chunks);
            }
        }
        let far_shares = (cut.tiles / self.strips.len()).clamp(1, 4).ilog2();
        let line_bytes = if cut.expands {
            LINE / layout.codec.operands_per_line()
        } else {
            LINE
        };
        Tiles {
            codes: block.map(<[u8]>::as_ptr),
            groups,
            inputs,
            input_scales: inputs,
            input_stride: self.inputs.len() / self.rows,
            totals: std::ptr::null_mut(),
            indices: 0..0,
            count: cut.tiles,
            far,
            far_shares,
            far_bytes: block[0].len() >> far_shares,
            far_step: if cut.tiles > 1 {
                line_bytes >> far_shares
            } else {
                0
            },
            chunks: chunks.len(),
            lines_per_chunk: if cut.expands {
                layout.operands_per_chunk()
            } else {
                layout.lines_per_chunk()
            },
            chunks_per_group: layout.chunks_per_group,
            into_group: chunks.start % layout.chunks_per_group,
            group_bytes: layout.group_bytes(),
            scale: layout.scales_groups().then_some(layout.spec.scale),
            offsets_at: layout
                .spec
                .form
                .has_offsets()
                .then_some(layout.offsets_at()),
            zeros_at: layout.zeros_at(),
            zero: weight.zero,
            table: weight.table,
        }
    }

    #[inline]
    fn expand<S: Simd>(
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
        with_codec!(S, weight.layout.codec, [F16AsF32 Int4 Int4AsInt16], [Bf16AsF32 Fp8AsF32], |CODEC| {
            s.enter(#[inline(always)] || tile::expand(s, CODEC, codes, weight.table, out))
        });
        if weight.layout.spec.runs_on {
            let leads = std::array::from_fn(|lane| weight.lead(strip * LANES + lane));
            s.enter(
                #[inline(always)]
                || tile::keep_side(out, leads, side),
            );
        }
    }

    /// Runs the taller tiles, and then those that have one row less.
    #[inline]
    fn multiply<S: Simd>(
        &self,
        s: S,
        cut: &Cut,
        mut tiles: Tiles,
        first_chunk: usize,
        totals: &mut [Line],
    ) {
        let layout = &self.weight.layout;
        let codec = if cut.expands {
            layout.codec.operand()
        } else {
            layout.codec
        };
        let short = self.rows / cut.tiles;
        let taller = self.rows % cut.tiles;
        let runs = [
            (0..taller, short + 1, 0),
            (taller..cut.tiles, short, taller * (short + 1)),
        ];
        for (indices, height, first_row) in
            runs.into_iter().filter(|(indices, ..)| !indices.is_empty())
        {
            let row = self.inputs[first_row * tiles.input_stride..].as_ptr();
            tiles.inputs = row.wrapping_add(first_chunk * layout.operands_per_chunk() * 4);
            tiles.input_scales = row
                .wrapping_add(input::codes_bytes(layout) + first_chunk * size_of::<ChunkScale>());
            tiles.totals =
                totals[first_row * STRIPS..][..indices.len() * height * STRIPS].as_mut_ptr();
            tiles.indices = indices;
            with_codec!(S, codec, [F32 F16AsF32 Int8 Int4 Int16 Int4AsInt16], [Bf16AsF32 Fp8AsF32], |CODEC| {
                with_shape!(S, height, self.strips.len() == STRIPS, |R, C| {
                    // SAFETY: every pointer comes from a slice that covers these rows, strips and
                    // chunks.
                    s.enter(#[inline(always)] || unsafe {
                        if matches!(CODEC, Codec::Int8 | Codec::Int16) && R <= S::INTEGER_ROWS && cut.tiles >= STRIPS {
                            tiles.multiply::<S, R, C>(s, CODEC, true)
                        } else {
                            tiles.multiply::<S, R, C>(s, CODEC, false)
                        }
                    })
                })
            });
        }
    }
}
