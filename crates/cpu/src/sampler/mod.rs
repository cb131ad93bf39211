//! The sampler: temperature, min-p, top-k, top-p and logprobs, without sorting the vocabulary.

mod candidates;
mod logits_processors;

use std::f32::consts::LOG2_E;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use candidates::{Candidate, at_least, top_k, top_p, total_weight};
use ops::{Choice, Logprob, Logprobs, SamplerOutput, Sampling, SamplingMetadata};

use crate::simd::{LANES, Simd};
use crate::workers::Line;

/// Room for a copy of the row, and for a candidate for each token.
pub fn scratch_lines(vocab_size: usize) -> usize {
    3 * vocab_size.div_ceil(LANES)
}

/// `row` is padded to whole vectors with negative infinity. Returns `None` if it holds no finite
/// number.
#[inline(always)]
pub fn sample<S: Simd>(
    s: S,
    row: &[Line],
    metadata: &SamplingMetadata,
    scratch: &mut [Line],
) -> Option<SamplerOutput> {
    let (copy, candidates) = scratch.split_at_mut(row.len());
    let candidates: &mut [Candidate] = cast_slice_mut(candidates);
    let token = match &metadata.choice {
        Choice::Given(token) => *token,
        Choice::Sample(draw) => {
            copy.copy_from_slice(row);
            logits_processors::apply(draw, cast_slice(row), cast_slice_mut(copy));
            sample_token(s, copy, draw.sampling, draw.uniform, candidates)?
        }
    };
    let logprobs = match metadata.logprobs {
        Some(count) => Some(logprobs(s, row, token, count, copy, candidates)?),
        None => None,
    };
    Some(SamplerOutput { token, logprobs })
}

/// Of `token`, and of the `count` likeliest tokens.
#[inline(always)]
fn logprobs<S: Simd>(
    s: S,
    row: &[Line],
    token: u32,
    count: usize,
    copy: &mut [Line],
    candidates: &mut [Candidate],
) -> Option<Logprobs> {
    let row_max = finite_max(s, row)?;
    let logits = cast_slice::<_, f32>(row);
    copy.copy_from_slice(row);
    let log_row_sum = exponentiate(s, copy, row_max, 1.0).ln();
    let logprob = |token: u32, rank: usize| Logprob {
        token,
        logprob: logits[token as usize] - row_max - log_row_sum,
        rank: rank as u32,
    };
    let chosen_logit = logits[token as usize];
    let num_likelier = logits.iter().filter(|&&logit| logit > chosen_logit).count();
    let chosen = logprob(token, 1 + num_likelier);
    let top = top_k(s, row, count, candidates);
    top.sort_unstable();
    let top = top
        .iter()
        .zip(1..)
        .map(|(candidate, rank)| logprob(candidate.token(), rank))
        .collect();
    log_row_sum.is_finite().then_some(Logprobs { chosen, top })
}

#[inline(always)]
fn sample_token<S: Simd>(
    s: S,
    row: &mut [Line],
    sampling: Sampling,
    uniform: f64,
    candidates: &mut [Candidate],
) -> Option<u32> {
    let row_max = finite_max(s, row)?;
    if sampling.temperature == 0.0 {
        return argmax(s, row, row_max);
    }
    // Close logits can round to one weight, so top-k comes first.
    let num_top_k = top_k(s, row, sampling.top_k, candidates).len();
    // From here on the row holds weights, the largest of which is 1.
    let mut row_sum = f64::from(exponentiate(s, row, row_max, sampling.temperature));
    let mut remaining = if num_top_k > 0 {
        let top = &mut candidates[..num_top_k];
        let weights = cast_slice::<_, f32>(row);
        for candidate in top.iter_mut() {
            let token = candidate.token() as usize;
            *candidate = Candidate::new(weights[token], token);
        }
        top.sort_unstable();
        let count = top.partition_point(|candidate| candidate.value() >= sampling.min_p);
        &mut top[..count]
    } else if sampling.min_p > 0.0 {
        at_least(s, row, sampling.min_p, candidates)
    } else if sampling.top_p < 1.0 {
        // Tokens below this cannot add up to the probability that top-p leaves out.
        let threshold = (1.0 - sampling.top_p) * row_sum as f32 / (row.len() * LANES) as f32;
        at_least(s, row, threshold.min(1.0), candidates)
    } else {
        let line = inverse_cdf(row.iter().map(|line| line.0.iter().sum()), uniform)?;
        let lane = inverse_cdf(row[line.index].0.into_iter(), line.fraction)?;
        return Some((line.index * LANES + lane.index) as u32);
    };
    if sampling.top_p < 1.0 {
        if sampling.top_k > 0 || sampling.min_p > 0.0 {
            row_sum = total_weight(remaining);
        }
        remaining = top_p(remaining, row_sum * f64::from(sampling.top_p));
    }
    let chosen = inverse_cdf(remaining.iter().map(|candidate| candidate.value()), uniform)?;
    Some(remaining[chosen.index].token())
}

/// The first token whose logit is `row_max`.
#[inline(always)]
fn argmax<S: Simd>(s: S, row: &[Line], row_max: f32) -> Option<u32> {
    for (index, line) in row.iter().enumerate() {
        if s.reduce_max(s.load(&line.0)) == row_max {
            let lane = line.0.iter().position(|&logit| logit == row_max)?;
            return Some((index * LANES + lane) as u32);
        }
    }
    None
}

/// Where a uniform number falls among weights that are laid end to end.
struct Quantile {
    index: usize,
    /// How far into that weight, which is uniform again.
    fraction: f64,
}

#[inline(always)]
fn inverse_cdf(weights: impl Iterator<Item = f32> + Clone, uniform: f64) -> Option<Quantile> {
    let mut remaining = uniform * weights.clone().map(f64::from).sum::<f64>();
    let mut last = None;
    for (index, weight) in weights.map(f64::from).enumerate() {
        if weight > 0.0 {
            if remaining < weight {
                let fraction = remaining / weight;
                return Some(Quantile { index, fraction });
            }
            remaining -= weight;
            last = Some(index);
        }
    }
    last.map(|index| Quantile {
        index,
        fraction: 1.0,
    })
}

#[inline(always)]
fn finite_max<S: Simd>(s: S, row: &[Line]) -> Option<f32> {
    let mut maxima = s.splat(f32::NEG_INFINITY);
    for line in row {
        maxima = s.max(s.load(&line.0), maxima);
    }
    Some(s.reduce_max(maxima)).filter(|row_max| row_max.is_finite())
}

/// Replaces each logit with `exp((logit - row_max) / temperature)`, and returns the sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, row: &mut [Line], row_max: f32, temperature: f32) -> f32 {
    let mut sums = s.splat(0.0);
    for line in row {
        let shifted = s.sub(s.load(&line.0), s.splat(row_max));
        let weight = s.exp2::<6>(s.mul(shifted, s.splat(LOG2_E / temperature)));
        sums = s.add(sums, weight);
        *line = cast(weight);
    }
    s.reduce_sum(sums)
}
