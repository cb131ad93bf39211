//! Top-k and top-p (nucleus) filters, by selection and not by sorting.

use bytemuck::{Pod, Zeroable};

use crate::simd::{LANES, Simd};
use crate::workers::Line;

/// A token with its logit or weight, as one integer. Candidates sort from the likeliest, and ties
/// go to the lowest token.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Candidate(u64);

impl Candidate {
    /// Maps floats' bits to integers in falling order, and back.
    #[inline]
    fn flip(bits: u32) -> u32 {
        if bits >> 31 == 0 {
            bits ^ 0x7fff_ffff
        } else {
            bits
        }
    }

    #[inline]
    pub fn new(value: f32, token: usize) -> Self {
        Self(u64::from(Self::flip(value.to_bits())) << 32 | token as u64)
    }

    #[inline]
    pub fn value(self) -> f32 {
        f32::from_bits(Self::flip((self.0 >> 32) as u32))
    }

    #[inline]
    pub fn token(self) -> u32 {
        self.0 as u32
    }
}

pub fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates
        .iter()
        .map(|candidate| f64::from(candidate.value()))
        .sum()
}

/// The fewest candidates whose weights reach `target`, found by bisection.
pub fn top_p(candidates: &mut [Candidate], mut target: f64) -> &mut [Candidate] {
    let mut low = 0;
    let mut high = candidates.len();
    while high - low > 1 {
        let half = (high - low) / 2;
        let (likelier, ..) = candidates[low..high].select_nth_unstable(half);
        let weight = total_weight(likelier);
        if weight >= target {
            high = low + half;
        } else {
            low += half;
            target -= weight;
        }
    }
    &mut candidates[..high]
}

/// The entries of `row` that reach `threshold`, at the start of `candidates`.
#[inline(always)]
pub fn at_least<'a, S: Simd>(
    s: S,
    row: &[Line],
    threshold: f32,
    candidates: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    let mut count = 0;
    for (index, line) in row.iter().enumerate() {
        if s.reduce_max(s.load(&line.0)) >= threshold {
            for (lane, &value) in line.0.iter().enumerate() {
                // Without a branch, which would often be mispredicted.
                candidates[count] = Candidate::new(value, index * LANES + lane);
                count += usize::from(value >= threshold);
            }
        }
    }
    &mut candidates[..count]
}

/// The `k` largest finite entries, in no order, at the start of `candidates`.
#[inline(always)]
pub fn top_k<'a, S: Simd>(
    s: S,
    row: &[Line],
    k: usize,
    candidates: &'a mut [Candidate],
) -> &'a mut [Candidate] {
    if k == 0 {
        return &mut [];
    }
    // At least `k` entries are as large as the `k`th largest of the vectors' maxima.
    let mut threshold = f32::MIN;
    if k <= row.len() {
        for (candidate, line) in candidates.iter_mut().zip(row) {
            *candidate = Candidate::new(s.reduce_max(s.load(&line.0)), 0);
        }
        let (_, kth, _) = candidates[..row.len()].select_nth_unstable(k - 1);
        threshold = kth.value().max(threshold);
    }
    let found = at_least(s, row, threshold, candidates);
    if found.len() > k {
        found.select_nth_unstable(k).0
    } else {
        found
    }
}
