//! The per-channel scales of SmoothQuant (arXiv:2211.10438) and AWQ (arXiv:2306.00978).
//! Activations are divided by them and weights multiplied, so that one of the two quantizes better.

use std::sync::Arc;

use models::Producer;
use ops::{Float, Result, WeightSpec};
use rayon::prelude::*;

use super::observer::InputStats;
use super::rtn::{Int4Params, weighted_sum};
use crate::layerwise::Matmul;

/// AWQ's grid of exponents for the activations' magnitudes.
const AWQ_RATIOS: [f32; 10] = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0];
/// Keeps a dead channel from pushing a weight out of range.
const MAX_SCALE: f32 = 256.0;

/// `alpha` is the migration strength.
pub fn smoothquant(
    stats: &InputStats,
    weight_absmax: Vec<f32>,
    producer: &Producer,
    alpha: f32,
) -> Vec<f32> {
    let activations = tie_channels(stats.absmax.clone(), producer, f32::max);
    let weights = tie_channels(weight_absmax, producer, f32::max);
    let scale =
        |(activation, weight): (f32, f32)| activation.powf(alpha) / weight.powf(1.0 - alpha);
    normalize(activations.into_iter().zip(weights).map(scale).collect())
}

/// The scales under which these `rows` of the weights quantize with the lowest output error.
pub fn awq(
    stats: &InputStats,
    rows: &[f32],
    spec: WeightSpec,
    producer: &Producer,
    matmul: &mut Matmul,
) -> Result<Vec<f32>> {
    let squares = tie_channels(stats.hessian_diagonal(), producer, |a, b| a + b);
    let candidates = AWQ_RATIOS.map(|ratio| {
        normalize(
            squares
                .iter()
                .map(|square| square.powf(ratio / 2.0))
                .collect(),
        )
    });
    let mut errors = rows.repeat(AWQ_RATIOS.len());
    errors
        .par_chunks_mut(spec.inputs)
        .enumerate()
        .for_each(|(index, row)| {
            let scales = &candidates[index * spec.inputs / rows.len()];
            for (group, scales) in row.chunks_mut(spec.group).zip(scales.chunks(spec.group)) {
                for (value, scale) in group.iter_mut().zip(scales) {
                    *value *= scale;
                }
                let params = Int4Params::min_max(group, spec);
                for (value, scale) in group.iter_mut().zip(scales) {
                    *value = (params.round(*value) - *value) / scale;
                }
            }
        });
    // A row's squared output error is `e H eᵀ`.
    let mut weighted = vec![0.0; errors.len()];
    let hessian = Arc::new(stats.hessian.clone());
    matmul.add(
        &mut weighted,
        spec.inputs,
        &errors,
        hessian,
        spec.inputs,
        Float::Bf16,
    )?;
    let losses = errors
        .chunks(rows.len())
        .zip(weighted.chunks(rows.len()))
        .map(|(errors, weighted)| weighted_sum(errors, weighted, |error| error));
    let best = losses
        .zip(candidates)
        .min_by(|(a, _), (b, _)| a.total_cmp(b));
    Ok(best.map(|(_, scales)| scales).unwrap_or_default())
}

/// Gives one value to all channels that come from the same row of the producer, as under GQA.
fn tie_channels(values: Vec<f32>, producer: &Producer, reduce: fn(f32, f32) -> f32) -> Vec<f32> {
    let Producer::Rows { rows, .. } = producer else {
        return values;
    };
    let mut by_row = vec![0.0; rows.iter().max().map_or(0, |last| last + 1)];
    for (&row, value) in rows.iter().zip(values) {
        by_row[row] = reduce(by_row[row], value);
    }
    rows.iter().map(|&row| by_row[row]).collect()
}

/// To a geometric mean of one, so that both sides stay in the range that their dtype suits.
fn normalize(scales: Vec<f32>) -> Vec<f32> {
    let logs: Vec<f32> = scales
        .iter()
        .filter(|scale| scale.is_normal())
        .map(|scale| scale.ln())
        .collect();
    let mean = (logs.iter().sum::<f32>() / logs.len().max(1) as f32).exp();
    let normalized = |scale: f32| {
        if scale.is_normal() {
            (scale / mean).clamp(1.0 / MAX_SCALE, MAX_SCALE)
        } else {
            1.0
        }
    };
    scales.into_iter().map(normalized).collect()
}
