//! The online softmax (Milakov and Gimelshein, arXiv:1805.02867), a partition at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::BLOCK_TOKENS;

use super::PagedAttention;
use super::partition::{Partition, ScoreRow};
use crate::simd::{LANES, ROUNDER, Simd};
use crate::weights::Codec;
use crate::workers::Line;

/// Each pass takes this many rows, which stay in the L1 cache, and hide each other's latencies.
const ROWS_PER_PASS: usize = 8;

/// One query's softmax so far.
#[derive(Clone, Copy, Default)]
pub struct SoftmaxState {
    /// The positions that it sees.
    pub start: usize,
    pub end: usize,
    /// What its products with keys are multiplied by.
    pub scale: f32,
    /// 0 without ALiBi.
    pub alibi_slope: f32,
    /// The largest score, times `log2(e)`.
    pub row_max: f32,
    /// The sum of the weights, relative to that.
    pub row_sum: f32,
    /// For the partition in hand.
    pub rescale: Rescale,
    /// For the partition in hand, if its weights are integers.
    pub weight_scale: f32,
}

/// What a row's output so far, and a partition's, are multiplied by as they merge.
#[derive(Clone, Copy, Default)]
pub struct Rescale {
    previous: f32,
    /// 0 if the row sees nothing of the partition.
    current: f32,
}

impl SoftmaxState {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.row_max = f32::MIN;
        self.row_sum = 0.0;
    }

    #[inline(always)]
    pub fn add<S: Simd>(&mut self, s: S, row_max: f32, row_sum: f32) -> Rescale {
        let smaller_scale = s.lanes(s.exp2::<6>(s.splat(-(row_max - self.row_max).abs())))[0];
        let is_larger = row_max > self.row_max;
        let previous = std::hint::select_unpredictable(is_larger, smaller_scale, 1.0);
        let current = std::hint::select_unpredictable(is_larger, 1.0, smaller_scale);
        self.row_max = self.row_max.max(row_max);
        self.row_sum = self.row_sum * previous + row_sum * current;
        Rescale { previous, current }
    }
}

impl Rescale {
    #[inline(always)]
    pub fn accumulate_into<S: Simd>(self, s: S, output: &mut Line, sum: S::V) {
        if self.current != 0.0 {
            let rescaled = s.mul(s.load(&output.0), s.splat(self.previous));
            *output = cast(s.fma(sum, s.splat(self.current), rescaled));
        }
    }
}

/// A score becomes the weight `2^(score * scale - row_max)`.
#[derive(Clone, Copy, Default)]
struct Exponent {
    scale: f32,
    row_max: f32,
}

impl Exponent {
    #[inline(always)]
    fn weights<S: Simd>(self, s: S, scores: Line) -> S::V {
        s.exp2::<4>(s.fma(cast(scores), s.splat(self.scale), s.splat(-self.row_max)))
    }
}

impl PagedAttention<'_> {
    /// Replaces each row's scores by weights in the operand's type, and merges their maximum and
    /// sum into its state.
    #[inline(always)]
    pub(super) fn softmax<S: Simd>(
        &self,
        s: S,
        partition: &Partition,
        rows: &mut [SoftmaxState],
        scores: &mut [ScoreRow],
    ) {
        let operand = self.layout.codec.operand();
        let all_blocks = partition.blocks_seen_by(rows);
        let lines_per_block = BLOCK_TOKENS / LANES / operand.inputs_per_line();
        let passes = rows.chunks_mut(ROWS_PER_PASS);
        for (rows, scores) in passes.zip(scores.chunks_mut(ROWS_PER_PASS)) {
            let mut blocks = [const { 0..0 }; ROWS_PER_PASS];
            let mut exponents = [Exponent::default(); ROWS_PER_PASS];
            for r in 0..rows.len() {
                blocks[r] = partition.blocks_seen_by(&rows[r..=r]);
                if blocks[r].is_empty() {
                    blocks[r] = all_blocks.start..all_blocks.start;
                } else {
                    exponents[r] = self.mask(s, partition, &rows[r], &blocks[r], &mut scores[r]);
                }
            }
            for r in 0..rows.len() {
                let blocks = blocks[r].clone();
                let row = &mut rows[r];
                if blocks.is_empty() {
                    row.rescale = Rescale::default();
                    continue;
                }
                let exponent = exponents[r];
                let scores = &mut scores[r];
                let sum = match operand {
                    Codec::Int16 => {
                        self.scaled_weights(s, partition, exponent, blocks, row, scores)
                    }
                    _ => float_weights(s, exponent, blocks, scores),
                };
                row.rescale = row.add(s, exponent.row_max, sum);
            }
            for r in 0..rows.len() {
                let blocks = blocks[r].clone();
                let weights = &mut scores[r];
                if operand == Codec::Int16 {
                    round_weights(s, rows[r].weight_scale, blocks.clone(), weights);
                }
                // The row's tile multiplies the blocks that its other rows see too.
                if blocks != all_blocks {
                    for unseen in [all_blocks.start..blocks.start, blocks.end..all_blocks.end] {
                        weights[unseen.start * lines_per_block..unseen.end * lines_per_block]
                            .fill(Line::zeroed());
                    }
                }
            }
        }
    }

    /// Applies the soft cap, ALiBi and the mask to one row's scores, and finds the largest.
    #[inline(always)]
    fn mask<S: Simd>(
        &self,
        s: S,
        partition: &Partition,
        row: &SoftmaxState,
        blocks: &Range<usize>,
        scores: &mut ScoreRow,
    ) -> Exponent {
        let scores = &mut scores.as_chunks_mut::<2>().0[blocks.clone()];
        let first_position = partition.start + blocks.start * BLOCK_TOKENS;
        let mut scale = row.scale;
        if let Some(cap) = self.attention.soft_cap {
            for line in scores.as_flattened_mut() {
                *line = cast(s.soft_cap(s.load(&line.0), scale, cap));
            }
            scale = 1.0;
        }
        let flat: &mut [f32] = cast_slice_mut(scores);
        if row.alibi_slope != 0.0 {
            let first_distance = (row.end - 1 - first_position) as i32;
            for (index, score) in (0..).zip(flat.iter_mut()) {
                *score = *score * scale - row.alibi_slope * (first_distance - index) as f32;
            }
            scale = 1.0;
        }
        flat[..row.start.saturating_sub(first_position)].fill(f32::NEG_INFINITY);
        if let Some(later) = flat.get_mut(row.end - first_position..) {
            later.fill(f32::NEG_INFINITY);
        }
        let mut maxima = s.splat(f32::NEG_INFINITY);
        for &[low, high] in scores.iter() {
            maxima = s.max(s.max(cast(low), cast(high)), maxima);
        }
        let scale = scale * LOG2_E;
        Exponent {
            scale,
            row_max: s.reduce_max(maxima) * scale,
        }
    }

    /// For integer values. Leaves each weight times its value's scale, and returns the plain
    /// weights' sum.
    #[inline(always)]
    fn scaled_weights<S: Simd>(
        &self,
        s: S,
        partition: &Partition,
        exponent: Exponent,
        blocks: Range<usize>,
        row: &mut SoftmaxState,
        scores: &mut ScoreRow,
    ) -> f32 {
        let mut sums = s.splat(0.0);
        let mut scaled_sums = s.splat(0.0);
        let mut maxima = s.splat(f32::MIN_POSITIVE * 65536.0);
        let strips = 2 * blocks.start..2 * blocks.end;
        for (line, scales) in scores[strips.clone()]
            .iter_mut()
            .zip(&partition.scales[strips])
        {
            let weights = exponent.weights(s, *line);
            let scaled = s.mul(weights, cast(scales.values));
            sums = s.add(sums, weights);
            scaled_sums = s.add(scaled_sums, scaled);
            maxima = s.max(scaled, maxima);
            *line = cast(scaled);
        }
        let largest = s.reduce_max(maxima);
        row.weight_scale = self.layout.weight_scale(largest, s.reduce_sum(scaled_sums));
        s.reduce_sum(sums)
    }
}

/// Leaves the weights as bf16 or `f32`, and returns their sum.
#[inline(always)]
fn float_weights<S: Simd>(
    s: S,
    exponent: Exponent,
    blocks: Range<usize>,
    scores: &mut ScoreRow,
) -> f32 {
    let mut sums = s.splat(0.0);
    for block in blocks {
        let low = exponent.weights(s, scores[2 * block]);
        let high = exponent.weights(s, scores[2 * block + 1]);
        sums = s.add(sums, s.add(low, high));
        if S::BF16 {
            let halves = cast_slice_mut(&mut scores[block..=block]);
            halves[0] = s.narrow_bf16(low);
            halves[1] = s.narrow_bf16(high);
        } else {
            scores[2 * block] = cast(low);
            scores[2 * block + 1] = cast(high);
        }
    }
    s.reduce_sum(sums)
}

/// Packs each block's two vectors of weights into one of 16-bit integers.
#[inline(always)]
fn round_weights<S: Simd>(s: S, scale: f32, blocks: Range<usize>, weights: &mut ScoreRow) {
    let factor = s.splat(1.0 / scale);
    for block in blocks {
        let low = s.fma(cast(weights[2 * block]), factor, s.splat(ROUNDER));
        let high = s.fma(cast(weights[2 * block + 1]), factor, s.splat(ROUNDER));
        let low = s.and(low, s.splat_bits(0xffff));
        weights[block] = cast(s.add_integers(low, s.shift_left(high, 16)));
    }
}
