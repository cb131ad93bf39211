//! Mixes the residual streams of one row.

use ops::{MixWeights, StreamMix};

use crate::rowwise::add;
use crate::simd::Simd;

#[inline(always)]
pub fn mix<S: Simd>(
    _: S,
    mix: &StreamMix<Vec<f32>>,
    x: &[f32],
    token_weights: &[f32],
    out: &mut [f32],
) {
    let weights = match &mix.weights {
        MixWeights::Constant(weights) => weights,
        MixWeights::PerToken { first_column } => &token_weights[*first_column..],
    };
    let width = x.len() / mix.inputs;
    for (out, weights) in out.chunks_exact_mut(width).zip(weights.chunks(mix.inputs)) {
        if !mix.accumulates {
            out.fill(0.0);
        }
        for (stream, &weight) in x.chunks_exact(width).zip(weights) {
            if weight != 0.0 {
                add(out, stream, weight);
            }
        }
    }
}
