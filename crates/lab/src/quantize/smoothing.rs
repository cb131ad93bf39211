//! Factors that activations are divided by and weights multiplied by, so that one of the two rounds
//! better.

use std::sync::Arc;

use models::Producer;
use ops::{Float, Result, WeightSpec};
use rayon::prelude::*;

use super::grid::{Steps, weighted_sum};
use super::observe::Observed;
use crate::layerwise::Products;

/// The powers of the activations' sizes that AWQ tries.
const POWERS: [f32; 10] = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0];
/// No factor is further than this from the typical one, so that a dead input cannot push a weight
/// out of range.
const MOST: f32 = 256.0;

/// SmoothQuant: `alpha` is the share of the activations' unevenness that moves into the weights.
pub fn smoothquant(
    observed: &Observed,
    weight_peaks: Vec<f32>,
    producer: &Producer,
    alpha: f32,
) -> Vec<f32> {
    let activations = tied(observed.peaks.clone(), producer, f32::max);
    let weights = tied(weight_peaks, producer, f32::max);
    centred(
        activations
            .iter()
            .zip(weights)
            .map(|(activation, weight)| activation.powf(alpha) / weight.powf(1.0 - alpha))
            .collect(),
    )
}

/// AWQ: the power of the activations' sizes under which `rows` of the weights round with the least
/// output error.
pub fn awq(
    observed: &Observed,
    rows: &[f32],
    spec: WeightSpec,
    producer: &Producer,
    products: &mut Products,
) -> Result<Vec<f32>> {
    let energies = tied(observed.energies(), producer, |a, b| a + b);
    let candidates = POWERS.map(|power| {
        centred(
            energies
                .iter()
                .map(|energy| energy.powf(power / 2.0))
                .collect(),
        )
    });
    let mut errors = rows.repeat(POWERS.len());
    errors
        .par_chunks_mut(spec.inputs)
        .enumerate()
        .for_each(|(index, row)| {
            let factors = &candidates[index * spec.inputs / rows.len()];
            for (group, factors) in row.chunks_mut(spec.group).zip(factors.chunks(spec.group)) {
                group
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(value, factor)| *value *= factor);
                let steps = Steps::of_range(group, spec.scale);
                group
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(value, factor)| *value = (steps.round(*value) - *value) / factor);
            }
        });
    let mut weighted = vec![0.0; errors.len()];
    products.add(
        (&mut weighted, spec.inputs),
        &errors,
        Arc::new(observed.moments.clone()),
        spec.inputs,
        Float::Bf16,
    )?;
    let losses = errors
        .chunks(rows.len())
        .zip(weighted.chunks(rows.len()))
        .map(|(errors, weighted)| weighted_sum(errors, weighted, |error| error));
    Ok(losses
        .zip(candidates)
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, factors)| factors)
        .unwrap_or_default())
}

/// Joins the figures of inputs that come from one row of the producer, as query heads that share a
/// value head do.
fn tied(figures: Vec<f32>, producer: &Producer, join: fn(f32, f32) -> f32) -> Vec<f32> {
    let Producer::Rows { rows, .. } = producer else {
        return figures;
    };
    let mut joined = vec![0.0; rows.iter().max().map_or(0, |last| last + 1)];
    rows.iter()
        .zip(figures)
        .for_each(|(&row, figure)| joined[row] = join(joined[row], figure));
    rows.iter().map(|&row| joined[row]).collect()
}

/// With a geometric mean of one, so that both sides keep the range that their float type suits.
fn centred(factors: Vec<f32>) -> Vec<f32> {
    let logs: Vec<f32> = factors
        .iter()
        .filter(|factor| factor.is_normal())
        .map(|factor| factor.ln())
        .collect();
    let typical = (logs.iter().sum::<f32>() / logs.len().max(1) as f32).exp();
    factors
        .iter()
        .map(|factor| {
            if factor.is_normal() {
                (factor / typical).clamp(1.0 / MOST, MOST)
            } else {
                1.0
            }
        })
        .collect()
}
