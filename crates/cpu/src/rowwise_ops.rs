//! [`RowwiseOp`], on one row.

use ops::{Activation, MAX_STREAMS, RowwiseOp};

use crate::activation::{activate, exp};
use crate::rowwise::moment;
use crate::scalar::{sigmoid, softplus};
use crate::simd::{LANES, Simd};

/// The least mean square that [`RowwiseOp::MatchRms`] divides by.
const MIN_MEAN_SQUARE: f32 = 1e-5;

#[inline(always)]
pub fn apply<S: Simd>(s: S, op: &RowwiseOp<Vec<f32>>, other: &[f32], x: &mut [f32]) {
    match op {
        RowwiseOp::GateHeads => {
            let head_dim = x.len() / other.len();
            for (head, &gate) in x.chunks_exact_mut(head_dim).zip(other) {
                scale(head, gate);
            }
        }
        RowwiseOp::ScaleColumns(factors) => {
            for (value, factor) in x.iter_mut().zip(factors) {
                *value *= factor;
            }
        }
        &RowwiseOp::Clamp(limit) => {
            for value in x {
                *value = value.clamp(-limit, limit);
            }
        }
        RowwiseOp::Xielu {
            alpha_p,
            alpha_n,
            beta,
            eps,
        } => {
            xielu(
                s,
                softplus(alpha_p[0]),
                beta[0] + softplus(alpha_n[0]),
                beta[0],
                eps[0],
                x,
            );
        }
        &RowwiseOp::GaussianTopk {
            std_multiplier,
            activation,
        } => gaussian_topk(s, std_multiplier, activation, x),
        RowwiseOp::MatchRms => {
            let target = moment(s, other, 0.0, true) / other.len() as f32;
            let own = moment(s, x, 0.0, true) / x.len() as f32;
            scale(x, (target / own.max(MIN_MEAN_SQUARE)).sqrt());
        }
        RowwiseOp::HyperConnection {
            streams,
            scale,
            base,
            iterations,
            eps,
        } => {
            for (index, (logit, base)) in x.iter_mut().zip(base).enumerate() {
                *logit = *logit * scale[(index / streams).min(2)] + base;
            }
            hyper_connection(*streams, *iterations, *eps, x);
        }
        &RowwiseOp::StreamAgreement { streams } => {
            let width = x.len() / streams;
            let mut gates = [0.0; MAX_STREAMS];
            for (stream, (key, query)) in x.chunks(width).zip(other.chunks(width)).enumerate() {
                let agreement = dot(s, key, query) / (width as f32).sqrt();
                gates[stream] = sigmoid(agreement.abs().sqrt().copysign(agreement));
            }
            x[..streams].copy_from_slice(&gates[..streams]);
        }
    }
}

#[inline(always)]
fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sums = s.fma(s.load_padded(a), s.load_padded(b), sums);
    }
    s.reduce_sum(sums)
}

#[inline(always)]
fn xielu<S: Simd>(s: S, alpha_p: f32, alpha_n: f32, beta: f32, eps: f32, values: &mut [f32]) {
    for values in values.chunks_mut(LANES) {
        let exponentials = s.lanes(exp(s, s.min(s.splat(eps), s.load_padded(values))));
        for (value, exponential) in values.iter_mut().zip(exponentials) {
            let x = *value;
            let curve = if x > 0.0 {
                alpha_p * x * x
            } else {
                alpha_n * (exponential - 1.0 - x)
            };
            *value = curve + beta * x;
        }
    }
}

#[inline(always)]
fn gaussian_topk<S: Simd>(s: S, std_multiplier: f32, activation: Activation, values: &mut [f32]) {
    let len = values.len() as f32;
    let mean = moment(s, values, 0.0, false) / len;
    let cutoff = mean + std_multiplier * (moment(s, values, mean, true) / len).sqrt();
    for values in values.chunks_mut(LANES) {
        let excess = s.max(s.splat(0.0), s.sub(s.load_padded(values), s.splat(cutoff)));
        s.store_partial(activate(s, activation, excess), values);
    }
}

fn hyper_connection(streams: usize, iterations: usize, eps: f32, logits: &mut [f32]) {
    let (pre, rest) = logits.split_at_mut(streams);
    for weight in pre {
        *weight = sigmoid(*weight) + eps;
    }
    let Some((post, comb)) = rest.split_at_mut_checked(streams) else {
        return;
    };
    for weight in post {
        *weight = 2.0 * sigmoid(*weight);
    }
    for row in comb.chunks_exact_mut(streams) {
        let row_max = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut()
            .for_each(|weight| *weight = (*weight - row_max).exp());
        let row_sum: f32 = row.iter().sum();
        row.iter_mut()
            .for_each(|weight| *weight = *weight / row_sum + eps);
    }
    // Columns and rows take turns, beginning and ending with columns. So an odd number of
    // transposes leaves the matrix transposed.
    for _ in 0..2 * iterations - 1 {
        for row in 0..streams {
            for column in 0..row {
                comb.swap(row * streams + column, column * streams + row);
            }
        }
        for row in comb.chunks_exact_mut(streams) {
            let row_sum: f32 = row.iter().sum();
            scale(row, (row_sum + eps).recip());
        }
    }
}
