//! One tile of queries over one partition: scores, online softmax (Milakov and Gimelshein,
//! arXiv:1805.02867) and values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::BLOCK_TOKENS;

use super::{PARTITION_BLOCKS, PARTITION_SIZE, PagedAttention};
use crate::gemm::tile::{Prefetch, STRIPS, Streams, accumulate};
use crate::simd::{LANES, LINE, Simd};
use crate::weights::Codec;
use crate::workers::Line;

/// A tile may run a few strips past its partition.
pub const SCORE_LINES: usize = PARTITION_SIZE / LANES + STRIPS;

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    /// The positions that it sees.
    pub start: usize,
    pub end: usize,
    /// The largest score, times `log2(e)`.
    pub row_max: f32,
    /// The sum of the weights, relative to that.
    pub row_sum: f32,
    /// 0 without ALiBi.
    pub alibi_slope: f32,
}

/// What a row's output so far, and a partition's, are multiplied by as they merge.
#[derive(Clone, Copy)]
pub struct Rescale {
    previous: f32,
    current: f32,
}

/// One partition's pages, and those to prefetch for the partition after it.
pub struct Partition {
    pub start: usize,
    pub keys: [*const u8; PARTITION_BLOCKS],
    pub values: [*const u8; PARTITION_BLOCKS],
    pub next: [*const u8; PARTITION_BLOCKS],
}

impl SoftmaxState {
    #[inline(always)]
    pub fn new(visible: Range<usize>, alibi_slope: f32) -> Self {
        Self {
            start: visible.start,
            end: visible.end,
            row_max: f32::MIN,
            row_sum: 0.0,
            alibi_slope,
        }
    }

    #[inline(always)]
    pub fn add<S: Simd>(&mut self, s: S, row_max: f32, row_sum: f32) -> Rescale {
        let smaller_scale = s.lanes(s.exp2::<6>(s.splat(-(row_max - self.row_max).abs())))[0];
        let (previous, current) = if row_max > self.row_max {
            (smaller_scale, 1.0)
        } else {
            (1.0, smaller_scale)
        };
        self.row_max = self.row_max.max(row_max);
        self.row_sum = self.row_sum * previous + row_sum * current;
        Rescale { previous, current }
    }
}

impl Rescale {
    const MASKED: Self = Self {
        previous: 1.0,
        current: 0.0,
    };

    #[inline(always)]
    pub fn accumulate_into<S: Simd>(self, s: S, output: &mut Line, sum: S::V) {
        if self.current != 0.0 {
            let rescaled = s.mul(s.load(&output.0), s.splat(self.previous));
            *output = cast(s.fma(sum, s.splat(self.current), rescaled));
        }
    }
}

impl PagedAttention<'_> {
    #[inline(always)]
    #[allow(clippy::too_many_arguments)]
    pub(super) fn attend_partition<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        partition: &Partition,
        queries: &[Line],
        rows: &mut [SoftmaxState],
        outputs: &mut [Line],
        scratch: &mut [Line],
    ) {
        let clamp_to_partition =
            |position: usize| position.saturating_sub(partition.start).min(PARTITION_SIZE);
        let start = clamp_to_partition(rows[0].start);
        let end = clamp_to_partition(rows[R - 1].end);
        if start == end {
            return;
        }
        let blocks = start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
        let strips = blocks.start * BLOCK_TOKENS / LANES..blocks.end * BLOCK_TOKENS / LANES;
        let lines = queries.len() / R;
        let half_page = self.half_page;
        let (scores, weights) = scratch[..2 * R * SCORE_LINES].split_at_mut(R * SCORE_LINES);
        let zero = s.splat(0.0);

        let key_lines = lines * LANES / codec.inputs_per_line();
        for strip in strips.clone().step_by(C) {
            let codes: [_; C] = std::array::from_fn(|c| {
                let position = (strip + c).min(strips.end - 1) * LANES;
                partition.keys[position / BLOCK_TOKENS]
                    .wrapping_add(position % BLOCK_TOKENS / LANES * key_lines * LINE)
            });
            let prefetcher = Prefetch::Page(half_page);
            let mut streams = Streams {
                codes,
                inputs: queries.as_ptr().cast(),
                input_stride: lines * LINE,
                prefetcher,
            };
            let mut sums = [[zero; C]; R];
            // SAFETY: each strip of keys has `key_lines` lines, and each query as many inputs.
            unsafe { accumulate(s, codec, zero, &mut streams, key_lines, &mut sums) };
            for r in 0..R {
                for c in 0..C {
                    scores[r * SCORE_LINES + strip + c] = cast(sums[r][c]);
                }
            }
        }

        let mut factors = [Rescale::MASKED; R];
        for r in 0..R {
            let first = strips.start * LANES;
            let visible =
                clamp_to_partition(rows[r].start) - first..clamp_to_partition(rows[r].end) - first;
            let scores = &mut scores[r * SCORE_LINES..][strips.clone()];
            let weights = &mut weights[r * SCORE_LINES..][..SCORE_LINES];
            factors[r] = self.online_softmax(
                s,
                scores,
                partition.start + first,
                visible,
                &mut rows[r],
                weights,
            );
        }

        let values = ValueProduct {
            partition,
            blocks,
            weights,
            factors,
            lines,
        };
        for strip in (0..lines / C * C).step_by(C) {
            values.merge::<S, C>(s, codec, strip, outputs);
        }
        for strip in lines / C * C..lines {
            values.merge::<S, 1>(s, codec, strip, outputs);
        }
    }

    /// Turns one row's scores into weights, and merges their maximum and sum into its state.
    #[inline(always)]
    fn online_softmax<S: Simd>(
        &self,
        s: S,
        scores: &mut [Line],
        first_position: usize,
        visible: Range<usize>,
        row: &mut SoftmaxState,
        weights: &mut [Line],
    ) -> Rescale {
        if visible.is_empty() {
            weights.fill(Line::zeroed());
            return Rescale::MASKED;
        }
        let mut scale = self.attention.scale * self.k_scale * self.cache.codec.unpack_scale();
        if let Some(cap) = self.attention.soft_cap {
            for line in scores.iter_mut() {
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
        flat[..visible.start].fill(f32::NEG_INFINITY);
        flat[visible.end..].fill(f32::NEG_INFINITY);
        let mut maxima = s.splat(f32::NEG_INFINITY);
        for line in scores.iter() {
            maxima = s.max(s.load(&line.0), maxima);
        }
        let row_max = s.reduce_max(maxima) * (scale * LOG2_E);
        let mut weight_sums = s.splat(0.0);
        for (index, line) in scores.iter().enumerate() {
            let exponent = s.fma(s.load(&line.0), s.splat(scale * LOG2_E), s.splat(-row_max));
            let weight = s.exp2::<4>(exponent);
            weight_sums = s.add(weight_sums, weight);
            if S::BF16 {
                cast_slice_mut::<_, [u16; LANES]>(weights)[index] = s.narrow_bf16(weight);
            } else {
                weights[index] = cast(weight);
            }
        }
        row.add(s, row_max, s.reduce_sum(weight_sums))
    }
}

/// The product of the softmax's weights and the values, for one tile over one partition.
struct ValueProduct<'a, const R: usize> {
    partition: &'a Partition,
    blocks: Range<usize>,
    weights: &'a [Line],
    factors: [Rescale; R],
    lines: usize,
}

impl<const R: usize> ValueProduct<'_, R> {
    /// Merges `C` strips of dimensions, from `strip` on, into the rows' outputs.
    #[inline(always)]
    fn merge<S: Simd, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        strip: usize,
        outputs: &mut [Line],
    ) {
        let zero = s.splat(0.0);
        let value_lines = BLOCK_TOKENS / codec.inputs_per_line();
        let mut sums = [[zero; C]; R];
        let mut inputs = self.weights.as_ptr().cast();
        for block in self.blocks.clone() {
            let values = self.partition.values[block];
            let codes =
                std::array::from_fn(|c| values.wrapping_add((strip + c) * value_lines * LINE));
            let next_page = self.partition.next[block];
            let prefetcher = Prefetch::Page(next_page.addr().wrapping_sub(values.addr()));
            let mut streams = Streams {
                codes,
                inputs,
                input_stride: SCORE_LINES * LINE,
                prefetcher,
            };
            // SAFETY: each strip of values has `value_lines` lines, and each row has a weight for
            // each of its blocks.
            unsafe { accumulate(s, codec, zero, &mut streams, value_lines, &mut sums) };
            inputs = streams.inputs;
        }
        for r in 0..R {
            let outputs = &mut outputs[r * self.lines + strip..][..C];
            for (output, sum) in outputs.iter_mut().zip(sums[r]) {
                self.factors[r].accumulate_into(s, output, sum);
            }
        }
    }
}
