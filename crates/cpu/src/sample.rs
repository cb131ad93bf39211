//! From a row of logits to a token, without sorting the vocabulary.

use std::f32::consts::LOG2_E;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{Choice, Draw, Logprob, Logprobs, Penalties, SamplerOutput, Sampling, SamplingMetadata};

use crate::simd::{LANES, Simd};
use crate::workers::Line;

/// A weight's or logit's bits, then its token's, such that candidates order from the likeliest and
/// ties go to the lowest token.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Candidate(u64);

impl Candidate {
    /// Maps floats' bits to integers in falling order, and back.
    fn flip(bits: u32) -> u32 {
        if bits >> 31 == 0 {
            bits ^ 0x7fff_ffff
        } else {
            bits
        }
    }

    fn new(value: f32, token: usize) -> Self {
        Self(u64::from(Self::flip(value.to_bits())) << 32 | token as u64)
    }

    fn value(self) -> f32 {
        f32::from_bits(Self::flip((self.0 >> 32) as u32))
    }

    fn token(self) -> u32 {
        self.0 as u32
    }
}

/// Room for a copy of the row and for a candidate a token.
pub fn space_lines(vocabulary: usize) -> usize {
    3 * vocabulary.div_ceil(LANES)
}

/// `row` is padded to whole vectors with negative infinity. Gives nothing if it holds no finite
/// number.
#[inline(always)]
pub fn pick<S: Simd>(
    s: S,
    row: &[Line],
    pick: &SamplingMetadata,
    space: &mut [Line],
) -> Option<SamplerOutput> {
    let (copy, candidates) = space.split_at_mut(row.len());
    let candidates: &mut [Candidate] = cast_slice_mut(candidates);
    let token = match &pick.choice {
        Choice::Given(token) => *token,
        Choice::Draw(draw) => {
            copy.copy_from_slice(row);
            adjust(draw, cast_slice(row), cast_slice_mut(copy));
            self::draw(s, copy, draw.sampling, draw.uniform, candidates)?
        }
    };
    let Some(count) = pick.logprobs else {
        return Some(SamplerOutput {
            token,
            logprobs: None,
        });
    };
    let peak = largest(s, row)?;
    let logits = cast_slice::<_, f32>(row);
    copy.copy_from_slice(row);
    let log_mass = exponentiate(s, copy, peak, 1.0).ln();
    let entry = |token: u32, rank: usize| Logprob {
        token,
        logprob: logits[token as usize] - peak - log_mass,
        rank: rank as u32,
    };
    let chosen = logits[token as usize];
    let chosen = entry(
        token,
        1 + logits.iter().filter(|&&logit| logit > chosen).count(),
    );
    let top = likeliest(s, row, count, candidates);
    top.sort_unstable();
    let top = top
        .iter()
        .zip(1..)
        .map(|(candidate, rank)| entry(candidate.token(), rank))
        .collect();
    log_mass.is_finite().then_some(SamplerOutput {
        token,
        logprobs: Some(Logprobs { chosen, top }),
    })
}

fn adjust(draw: &Draw, raw: &[f32], logits: &mut [f32]) {
    if !draw.allowed.is_empty() {
        logits.fill(f32::NEG_INFINITY);
        draw.allowed
            .iter()
            .for_each(|&token| logits[token as usize] = raw[token as usize]);
    }
    for (logits, &bits) in logits.chunks_mut(32).zip(draw.mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if bits >> bit & 1 == 1 {
                *logit
            } else {
                f32::NEG_INFINITY
            };
        }
    }
    draw.bias
        .iter()
        .for_each(|&(token, bias)| logits[token as usize] += bias);
    if draw.penalties != Penalties::NONE {
        let Penalties {
            repetition,
            frequency,
            presence,
        } = draw.penalties;
        for (&token, &count) in draw.seen {
            let logit = &mut logits[token as usize];
            if logit.is_finite() {
                *logit = (if *logit > 0.0 {
                    *logit / repetition
                } else {
                    *logit * repetition
                })
                .clamp(-1e30, 1e30);
                *logit -= frequency * count as f32 + presence * count.min(1) as f32;
            }
        }
    }
    draw.banned
        .iter()
        .for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
}

#[inline(always)]
fn draw<S: Simd>(
    s: S,
    row: &mut [Line],
    sampling: Sampling,
    uniform: f64,
    candidates: &mut [Candidate],
) -> Option<u32> {
    let peak = largest(s, row)?;
    if sampling.temperature == 0.0 {
        for (index, line) in row.iter().enumerate() {
            if s.largest(s.load(&line.0)) == peak {
                return line
                    .0
                    .iter()
                    .position(|&logit| logit == peak)
                    .map(|lane| (index * LANES + lane) as u32);
            }
        }
        return None;
    }
    // Close logits can round to one weight, so the likeliest are chosen first. From then on the row
    // holds weights.
    let count = likeliest(s, row, sampling.top_k, candidates).len();
    let mut mass = f64::from(exponentiate(s, row, peak, sampling.temperature));
    let mut kept = if count > 0 {
        let top = &mut candidates[..count];
        let weights = cast_slice::<_, f32>(row);
        top.iter_mut().for_each(|entry| {
            *entry = Candidate::new(weights[entry.token() as usize], entry.token() as usize)
        });
        top.sort_unstable();
        let count = top.partition_point(|candidate| candidate.value() >= sampling.min_p);
        &mut top[..count]
    } else if sampling.min_p > 0.0 {
        at_least(s, row, sampling.min_p, candidates)
    } else if sampling.top_p < 1.0 {
        // Tokens below this cannot add up to the mass that top-p leaves out.
        let floor = (1.0 - sampling.top_p) * mass as f32 / (row.len() * LANES) as f32;
        at_least(s, row, floor.min(1.0), candidates)
    } else {
        let index = choose(row.iter().map(|line| line.0.iter().sum()), uniform)?;
        return choose(row[index.0].0.into_iter(), index.1)
            .map(|(lane, _)| (index.0 * LANES + lane) as u32);
    };
    if sampling.top_p < 1.0 {
        if sampling.top_k > 0 || sampling.min_p > 0.0 {
            mass = total(kept);
        }
        kept = nucleus(kept, mass * f64::from(sampling.top_p));
    }
    choose(kept.iter().map(|candidate| candidate.value()), uniform)
        .map(|(index, _)| kept[index].token())
}

/// The index whose share of the weights holds `uniform`, and where within that share it falls.
#[inline(always)]
fn choose(weights: impl Iterator<Item = f32> + Clone, uniform: f64) -> Option<(usize, f64)> {
    let mut left = uniform * weights.clone().map(f64::from).sum::<f64>();
    let mut last = None;
    for (index, weight) in weights
        .map(f64::from)
        .enumerate()
        .filter(|&(_, weight)| weight > 0.0)
    {
        if left < weight {
            return Some((index, left / weight));
        }
        left = left - weight;
        last = Some((index, 1.0));
    }
    last
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates
        .iter()
        .map(|candidate| f64::from(candidate.value()))
        .sum()
}

/// The fewest candidates whose weights reach `mass`, found by halving.
fn nucleus(candidates: &mut [Candidate], mut mass: f64) -> &mut [Candidate] {
    let mut low = 0;
    let mut high = candidates.len();
    while high - low > 1 {
        let half = (high - low) / 2;
        let likelier = total(candidates[low..high].select_nth_unstable(half).0);
        if likelier >= mass {
            high = low + half
        } else {
            (low, mass) = (low + half, mass - likelier)
        }
    }
    &mut candidates[..high]
}

#[inline(always)]
fn largest<S: Simd>(s: S, row: &[Line]) -> Option<f32> {
    let mut peaks = s.splat(f32::NEG_INFINITY);
    for line in row {
        peaks = s.max(s.load(&line.0), peaks);
    }
    Some(s.largest(peaks)).filter(|peak| peak.is_finite())
}

/// Replaces each logit with `exp((logit - peak) / temperature)`, and returns the sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, row: &mut [Line], peak: f32, temperature: f32) -> f32 {
    let mut masses = s.splat(0.0);
    for line in row {
        let value = s.exp2::<6>(s.mul(
            s.sub(s.load(&line.0), s.splat(peak)),
            s.splat(LOG2_E / temperature),
        ));
        masses = s.add(masses, value);
        *line = cast(value);
    }
    s.sum(masses)
}

#[inline(always)]
fn at_least<'a, S: Simd>(
    s: S,
    row: &[Line],
    floor: f32,
    candidates: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    let mut count = 0;
    for (index, line) in row.iter().enumerate() {
        if s.largest(s.load(&line.0)) >= floor {
            for (lane, &value) in line.0.iter().enumerate() {
                candidates[count] = Candidate::new(value, index * LANES + lane);
                count += usize::from(value >= floor);
            }
        }
    }
    &mut candidates[..count]
}

/// The `count` largest finite entries, in no order, at the start of `candidates`.
#[inline(always)]
fn likeliest<'a, S: Simd>(
    s: S,
    row: &[Line],
    count: usize,
    candidates: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    if count == 0 {
        return &mut [];
    }
    // At least `count` entries are as large as the `count`th largest of the vectors' own peaks.
    let mut floor = f32::MIN;
    if count <= row.len() {
        for (candidate, line) in candidates.iter_mut().zip(row) {
            *candidate = Candidate::new(s.largest(s.load(&line.0)), 0);
        }
        floor = candidates[..row.len()]
            .select_nth_unstable(count - 1)
            .1
            .value()
            .max(floor);
    }
    let found = at_least(s, row, floor, candidates);
    if found.len() > count {
        found.select_nth_unstable(count).0
    } else {
        found
    }
}
