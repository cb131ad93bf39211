//! Many rows. A *panel* is one superblock of a task's strips, unpacked into the L1 cache. That
//! removes the differences between types, so the tiles of rows are compiled once for all.

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{Pod, cast, cast_slice_mut};

use super::QuantizedInputs;
use super::sums::{FULL_RANGE, Shape, add_product, add_run, add_superblock, ends_run};
use crate::gemm::blocking::GemmTask;
use crate::gemm::tile::{RowTiles, STRIPS, for_each_accumulator, with_shape};
use crate::simd::{CacheLevel, LINE, Simd, prefetch, repeat};
use crate::weights::bit_fields::UNIT_OPERANDS;
use crate::weights::superblock::{Scales, UNITS, Unpack, Unpacked};
use crate::workers::Line;

pub const SCRATCH_LINES: usize = STRIPS * size_of::<Unpacked<Line>>() / LINE;
/// The lines of each strip's next record that a tile can prefetch while it multiplies a unit.
const PREFETCHES: usize = 2;

#[derive(Clone, Copy)]
struct Panel<'a, V> {
    strips: &'a [Unpacked<V>],
    shape: &'a Shape,
    is_first: bool,
    /// The first row's inputs for this superblock, and the distance between rows.
    inputs: *const u8,
    stride: usize,
    rows: usize,
    tiles: &'a [RowTiles; 2],
    /// [`STRIPS`] vectors a row.
    totals: *mut V,
    /// The part of each strip's next record that the tiles prefetch, and the bytes that each
    /// prefetch advances.
    next: [*const u8; STRIPS],
    prefetch_step: usize,
}

/// The rows in a tile.
const fn max_height<S: Simd>(run: usize) -> usize {
    if run == 4 || run == 2 {
        S::SHORT_RUN_ROWS
    } else {
        S::INTEGER_ROWS
    }
}

pub fn sum<S: Simd>(
    s: S,
    task: &GemmTask,
    shape: &Shape,
    unpack: Unpack<S>,
    totals: &mut [Line],
    scratch: &mut [Line],
) {
    let layout = &task.weight.layout;
    let stride = task.inputs.len() / task.rows;
    assert!(
        totals.len() >= task.rows * STRIPS
            && stride >= layout.chunks.count * size_of::<QuantizedInputs>()
    );
    let strips: &mut [Unpacked<S::V>] =
        &mut cast_slice_mut(&mut scratch[..SCRATCH_LINES])[..task.strips.len()];
    let num_tiles = task.rows.div_ceil(max_height::<S>(shape.run));
    let tiles = RowTiles::even(task.rows, num_tiles);
    // Unpacking takes about as long as a tile, and prefetches what the tiles leave.
    let bytes = layout.chunk_bytes;
    let prefetch_step = (bytes / ((num_tiles + 1) * UNITS * PREFETCHES)).clamp(1, LINE);
    let first_bytes = bytes.saturating_sub(num_tiles * UNITS * PREFETCHES * prefetch_step);
    for index in 0..layout.chunks.count {
        let chunks = index..index + 1;
        let mut next = [std::ptr::null(); STRIPS];
        for (c, out) in strips.iter_mut().enumerate() {
            let record = task.codes_after(c, &chunks);
            unpack(
                s,
                task.codes(task.strips[c], &chunks),
                out,
                record,
                first_bytes,
            );
            next[c] = record.wrapping_add(first_bytes);
        }
        let panel = Panel {
            strips,
            shape,
            is_first: index == 0,
            inputs: task.inputs[index * size_of::<QuantizedInputs>()..].as_ptr(),
            stride,
            rows: task.rows,
            tiles: &tiles,
            totals: totals.as_mut_ptr().cast(),
            next,
            prefetch_step,
        };
        match shape.run {
            8 => panel.multiply::<S, 8>(s),
            4 => panel.multiply::<S, 4>(s),
            2 if const { S::ADDS_IN_16_BITS } => panel.multiply::<S, 2>(s),
            1 if const { S::ADDS_IN_16_BITS } => panel.multiply::<S, 1>(s),
            FULL_RANGE if const { S::ADDS_IN_16_BITS } => panel.multiply::<S, FULL_RANGE>(s),
            _ => unreachable!(),
        }
    }
}

impl<V: Pod> Panel<'_, V> {
    #[inline(always)]
    fn multiply<S: Simd<V = V>, const RUN: usize>(&self, s: S) {
        let is_wide = self.strips.len() == STRIPS && S::WIDE_ROWS >= S::INTEGER_ROWS;
        for tiles in self.tiles.iter().filter(|tiles| !tiles.indices.is_empty()) {
            with_shape!(S, tiles.height, is_wide, |R, C| {
                if const { R <= max_height::<S>(RUN) && (C == 1 || S::WIDE_ROWS >= S::INTEGER_ROWS) }
                {
                    s.enter(
                        #[inline(always)]
                        || self.multiply_tiles::<S, RUN, R, C>(s, tiles),
                    )
                } else {
                    unreachable!()
                }
            })
        }
    }

    #[inline(always)]
    fn multiply_tiles<S: Simd<V = V>, const RUN: usize, const R: usize, const C: usize>(
        self,
        s: S,
        tiles: &RowTiles,
    ) {
        for tile in tiles.indices.clone() {
            let row = tiles.first_row + (tile - tiles.indices.start) * R;
            let next_inputs = if row + R < self.rows {
                self.inputs.wrapping_add((row + R) * self.stride)
            } else {
                self.inputs.wrapping_add(size_of::<QuantizedInputs>())
            };
            for r in 0..R {
                for line in 0..size_of::<QuantizedInputs>() / LINE {
                    prefetch(
                        next_inputs.wrapping_add(r * self.stride + line * LINE),
                        CacheLevel::L1,
                    );
                }
            }
            // A wide tile takes all strips at once.
            for first_strip in 0..if C == 1 { self.strips.len() } else { 1 } {
                // SAFETY: the panel has these rows and strips.
                unsafe { self.multiply_tile::<S, RUN, R, C>(s, tile, row, first_strip) }
            }
        }
    }

    /// # Safety
    ///
    /// The panel must have `R` rows from `row` on, and `C` strips from `first_strip` on.
    #[inline(always)]
    unsafe fn multiply_tile<S: Simd<V = V>, const RUN: usize, const R: usize, const C: usize>(
        &self,
        s: S,
        tile: usize,
        row: usize,
        first_strip: usize,
    ) {
        let Self {
            stride,
            prefetch_step,
            ..
        } = *self;
        let zeros = [[s.splat(0.0); C]; R];
        let group_shift = if S::ADDS_IN_16_BITS && RUN != 8 {
            self.shape.group_operands.trailing_zeros()
        } else {
            RUN.trailing_zeros()
        };
        // Without registers for both, the sums wait in memory while the products are added.
        let sums_in_memory = RUN > 1 && R > 3;
        // SAFETY: every access is to those rows and strips.
        unsafe {
            let strips = &*self
                .strips
                .as_ptr()
                .add(first_strip)
                .cast::<[Unpacked<V>; C]>();
            let first_input = self.inputs.add(row * stride);
            let mut inputs = [&*first_input.cast::<QuantizedInputs>(); R];
            for r in 0..R {
                inputs[r] = &*first_input.add(r * stride).cast();
            }
            let mut next = [self.next[0]; C];
            for c in 0..C {
                next[c] = self.next[(first_strip + c) % STRIPS];
            }
            let mut prefetch_offset = tile * UNITS * PREFETCHES * prefetch_step;
            let totals = self.totals.add(row * STRIPS + first_strip);
            for_each_accumulator!(R, C, |r, c| prefetch(
                totals.add(r * STRIPS + c).cast(),
                CacheLevel::L1
            ));
            let mut sums = zeros;
            for unit in 0..UNITS {
                for _ in 0..PREFETCHES {
                    for c in 0..C {
                        prefetch(next[c].wrapping_add(prefetch_offset), CacheLevel::L1);
                    }
                    prefetch_offset += prefetch_step;
                }
                let mut products = zeros;
                repeat!(index in [0, 1, 2, 3, 4, 5, 6, 7] {
                    // Otherwise the compiler loads many lines ahead, and runs out of registers.
                    compiler_fence(Ordering::SeqCst);
                    if index > 0 && ends_run(RUN, index.wrapping_sub(1)) {
                        products = zeros;
                    }
                    let operand = unit * UNIT_OPERANDS + index;
                    for r in 0..R {
                        let input = s.splat_bits(inputs[r].codes[operand]);
                        for c in 0..C {
                            products[r][c] = s.in_register(add_product(
                                s,
                                RUN,
                                products[r][c],
                                strips[c].operands[operand],
                                input
                            ));
                        }
                    }
                    if ends_run(RUN, index) {
                        let group = operand >> group_shift;
                        for c in 0..C {
                            let scale = *strips[c].scales.groups.get_unchecked(group);
                            for r in 0..R {
                                let sum = &raw mut sums[r][c];
                                if sums_in_memory {
                                    sum.write_volatile(add_run(
                                        s,
                                        sum.read_volatile(),
                                        products[r][c],
                                        scale
                                    ));
                                } else {
                                    *sum = s.in_register(add_run(s, *sum, products[r][c], scale));
                                }
                            }
                        }
                    }
                });
            }
            let mut offsets = zeros;
            for (pair, index) in self.shape.sums.clone().enumerate() {
                for r in 0..R {
                    let input = s.splat_bits(cast(*inputs[r].sums.get_unchecked(index)));
                    for c in 0..C {
                        let weights = *strips[c].scales.offsets.get_unchecked(pair);
                        offsets[r][c] = s.dot_words(offsets[r][c], weights, input);
                    }
                }
            }
            if self.is_first {
                for_each_accumulator!(R, C, |r, c| *totals.add(r * STRIPS + c) = s.splat(0.0));
            }
            for_each_accumulator!(R, C, |r, c| {
                let total = totals.add(r * STRIPS + c);
                let Scales { scale, offset, .. } = strips[c].scales;
                *total = add_superblock(
                    s,
                    *total,
                    [sums[r][c], offsets[r][c]],
                    [scale, offset],
                    inputs[r].scale,
                )
            });
        }
    }
}
