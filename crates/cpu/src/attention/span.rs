//! One tile of queries over one span: scores, softmax and values.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice_mut};
use ops::BLOCK_TOKENS;

use super::{Layer, SPAN, SPAN_BLOCKS};
use crate::layout::Codec;
use crate::simd::{LANES, LINE, Simd};
use crate::tile::{Ahead, STRIPS, Streams, accumulate};
use crate::workers::Line;

/// A tile may run a few strips past its span.
pub const SCORE_LINES: usize = SPAN / LANES + STRIPS;

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub struct Row {
    /// The positions that it sees.
    pub start: usize,
    pub end: usize,
    /// The largest score, in powers of two, and the sum of weights relative to it.
    pub peak: f32,
    pub mass: f32,
}

/// What a row's output so far, and a span's, are multiplied by as they merge.
#[derive(Clone, Copy)]
pub struct Factors {
    kept: f32,
    added: f32,
}

/// One span's pages, and those to prefetch for the span after it.
pub struct Span {
    pub start: usize,
    pub keys: [*const u8; SPAN_BLOCKS],
    pub values: [*const u8; SPAN_BLOCKS],
    pub next: [*const u8; SPAN_BLOCKS],
}

impl Row {
    #[inline(always)]
    pub fn new(seen: Range<usize>) -> Self {
        Self {
            start: seen.start,
            end: seen.end,
            peak: f32::MIN,
            mass: 0.0,
        }
    }

    #[inline(always)]
    pub fn add<S: Simd>(&mut self, s: S, peak: f32, mass: f32) -> Factors {
        let lower = s.lanes(s.exp2::<6>(s.splat(-(peak - self.peak).abs())))[0];
        let (kept, added) = if peak > self.peak {
            (lower, 1.0)
        } else {
            (1.0, lower)
        };
        self.peak = self.peak.max(peak);
        self.mass = self.mass * kept + mass * added;
        Factors { kept, added }
    }
}

impl Factors {
    const UNSEEN: Self = Self {
        kept: 1.0,
        added: 0.0,
    };

    #[inline(always)]
    pub fn blend<S: Simd>(self, s: S, output: &mut Line, sum: S::V) {
        if self.added != 0.0 {
            *output = cast(s.fma(
                sum,
                s.splat(self.added),
                s.mul(s.load(&output.0), s.splat(self.kept)),
            ));
        }
    }
}

impl Layer<'_> {
    #[inline(always)]
    #[allow(clippy::too_many_arguments)]
    pub(super) fn attend_span<S: Simd, const R: usize, const C: usize>(
        &self,
        s: S,
        codec: Codec,
        span: &Span,
        queries: &[Line],
        rows: &mut [Row],
        outputs: &mut [Line],
        space: &mut [Line],
    ) {
        let within = |position: usize| position.saturating_sub(span.start).min(SPAN);
        let start = within(rows[0].start);
        let end = within(rows[R - 1].end);
        if start == end {
            return;
        }
        let blocks = start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
        let strips = blocks.start * BLOCK_TOKENS / LANES..blocks.end * BLOCK_TOKENS / LANES;
        let lines = queries.len() / R;
        let half_page = self.half_page;
        let (scores, weights) = space[..2 * R * SCORE_LINES].split_at_mut(R * SCORE_LINES);
        let zero = s.splat(0.0);

        let key_lines = lines * LANES / codec.inputs_per_line();
        for strip in strips.clone().step_by(C) {
            let codes: [_; C] = std::array::from_fn(|c| {
                let position = (strip + c).min(strips.end - 1) * LANES;
                span.keys[position / BLOCK_TOKENS]
                    .wrapping_add(position % BLOCK_TOKENS / LANES * key_lines * LINE)
            });
            let ahead = Ahead::Page(half_page);
            let mut streams = Streams {
                codes,
                inputs: queries.as_ptr().cast(),
                input_stride: lines * LINE,
                ahead,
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

        let mut factors = [Factors::UNSEEN; R];
        for r in 0..R {
            let seen = within(rows[r].start) - strips.start * LANES
                ..within(rows[r].end) - strips.start * LANES;
            let scores = &mut scores[r * SCORE_LINES..][strips.clone()];
            factors[r] = self.soften(
                s,
                scores,
                seen,
                &mut rows[r],
                &mut weights[r * SCORE_LINES..][..SCORE_LINES],
            );
        }

        let values = Values {
            span,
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

    /// Turns one row's scores into weights.
    #[inline(always)]
    fn soften<S: Simd>(
        &self,
        s: S,
        scores: &mut [Line],
        seen: Range<usize>,
        row: &mut Row,
        weights: &mut [Line],
    ) -> Factors {
        if seen.is_empty() {
            weights.fill(Line::zeroed());
            return Factors::UNSEEN;
        }
        let mut scale = self.attention.scale * self.kv_scales[0] * self.cache.codec.gain();
        if let Some(cap) = self.attention.soft_cap {
            for line in scores.iter_mut() {
                *line = cast(s.soft_cap(s.load(&line.0), scale, cap));
            }
            scale = 1.0;
        }
        let flat: &mut [f32] = cast_slice_mut(scores);
        flat[..seen.start].fill(f32::NEG_INFINITY);
        flat[seen.end..].fill(f32::NEG_INFINITY);
        let mut peaks = s.splat(f32::NEG_INFINITY);
        for line in scores.iter() {
            peaks = s.max(s.load(&line.0), peaks);
        }
        let peak = s.largest(peaks) * (scale * LOG2_E);
        let mut masses = s.splat(0.0);
        for (index, line) in scores.iter().enumerate() {
            let exponent = s.fma(s.load(&line.0), s.splat(scale * LOG2_E), s.splat(-peak));
            let weight = s.exp2::<4>(exponent);
            masses = s.add(masses, weight);
            if S::BF16 {
                cast_slice_mut::<_, [u16; LANES]>(weights)[index] = s.narrow_bf16(weight);
            } else {
                weights[index] = cast(weight);
            }
        }
        row.add(s, peak, s.sum(masses))
    }
}

/// The second product of one tile over one span.
struct Values<'a, const R: usize> {
    span: &'a Span,
    blocks: Range<usize>,

    weights: &'a [Line],
    factors: [Factors; R],
    lines: usize,
}

impl<const R: usize> Values<'_, R> {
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
            let values = self.span.values[block];
            let codes =
                std::array::from_fn(|c| values.wrapping_add((strip + c) * value_lines * LINE));
            let ahead = Ahead::Page(self.span.next[block].addr().wrapping_sub(values.addr()));
            let mut streams = Streams {
                codes,
                inputs,
                input_stride: SCORE_LINES * LINE,
                ahead,
            };
            // SAFETY: each strip of values has `value_lines` lines, and each row has a weight for
            // each of its blocks.
            unsafe { accumulate(s, codec, zero, &mut streams, value_lines, &mut sums) };
            inputs = streams.inputs;
        }
        for r in 0..R {
            for (output, sum) in outputs[r * self.lines + strip..][..C]
                .iter_mut()
                .zip(sums[r])
            {
                self.factors[r].blend(s, output, sum);
            }
        }
    }
}
