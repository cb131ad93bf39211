//! GPTQ: inputs are rounded one after another, and those still to come make up for the error so
//! far.
//!
//! With the inputs' moments factored as `L Lᵀ`, a row's squared output error is `|e L|²`, where `e`
//! is its weights' error. Term `k` of `e L` involves only inputs from `k` on. So, going from the
//! last input to the first, each is rounded to whatever brings its term nearest to zero. That is
//! GPTQ's result, with no matrix to invert.

use std::sync::Arc;

use ops::{Float, Result, Weight, bail};
use rayon::prelude::*;

use super::grid::{Steps, weighted_sum};
use super::observe::{Observed, transpose};
use crate::layerwise::Products;

/// Inputs that are handled together, between matrix products.
const BLOCK: usize = 128;
/// What is added to each input's energy, as a share of the mean. Later ones are tried if the
/// factoring fails.
const DAMPINGS: [f32; 3] = [0.01, 0.1, 1.0];

pub struct Feedback {
    /// The inputs, from the least energy to the most. Groups keep their own inputs, so the result
    /// needs no reordering.
    order: Vec<usize>,
    /// `L`, in that order, with each column divided by its diagonal entry.
    lower: Vec<f32>,
}

impl Feedback {
    pub fn new(observed: &Observed, products: &mut Products) -> Result<Self> {
        let energies = observed.energies();
        let width = observed.peaks.len();
        let mut order: Vec<usize> = (0..width).collect();
        order.sort_by(|&a, &b| energies[a].total_cmp(&energies[b]));
        let mean = (energies.iter().sum::<f32>() / width as f32).max(1e-20);
        let mut lower = vec![0.0; width * width];
        for damping in DAMPINGS {
            lower
                .par_chunks_mut(width)
                .enumerate()
                .for_each(|(at, row)| {
                    let moments = &observed.moments[order[at] * width..][..width];
                    row.iter_mut()
                        .zip(&order)
                        .for_each(|(value, &input)| *value = moments[input] / mean);
                    row[at] += damping;
                });
            if factor(&mut lower, width, products)? {
                let diagonal: Vec<f32> = lower.iter().step_by(width + 1).copied().collect();
                lower.par_chunks_mut(width).for_each(|row| {
                    row.iter_mut()
                        .zip(&diagonal)
                        .for_each(|(value, pivot)| *value /= pivot)
                });
                return Ok(Self { order, lower });
            }
        }
        bail!(
            "not-finite",
            "the calibration's statistics cannot be factored; calibrate on other text"
        )
    }

    /// Chooses the codes of `weight` anew, on its own scales and zeros. `values` are what it stands
    /// for.
    pub fn apply(
        &self,
        values: &[f32],
        weight: &mut Weight,
        products: &mut Products,
    ) -> Result<()> {
        let width = self.order.len();
        let group = weight.spec.group;
        let groups = weight.spec.groups();
        let mut owed = vec![0.0; values.len()];
        for start in (0..width).step_by(BLOCK).rev() {
            let len = BLOCK.min(width - start);
            let mut errors = vec![0.0; weight.spec.outputs * len];
            let rows = owed
                .par_chunks_mut(width)
                .zip(weight.codes.par_chunks_mut(width))
                .zip(errors.par_chunks_mut(len));
            rows.enumerate().for_each(|(row, ((owed, codes), errors))| {
                for at in (start..start + len).rev() {
                    let input = self.order[at];
                    let cell = row * groups + self.order[at] / group;
                    let steps = Steps {
                        scale: weight.scales[cell],
                        zero: weight.zeros[cell].into(),
                    };
                    let value = values[row * width + input];
                    let code = steps.code(value + owed[at]);
                    let error = value - (code - steps.zero) * steps.scale;
                    codes[input] = code as u8;
                    errors[at - start] = error;
                    owed[start..at]
                        .iter_mut()
                        .zip(&self.lower[at * width + start..])
                        .for_each(|(owed, share)| *owed += error * share);
                }
            });
            let shares = transpose(
                &self.lower[start * width..(start + len) * width],
                width,
                start,
            );
            products.add(
                (&mut owed, width),
                &errors,
                Arc::new(shares),
                len,
                Float::F32,
            )?;
        }
        Ok(())
    }
}

/// Replaces the lower triangle with its Cholesky factor. Says whether the matrix had one.
fn factor(matrix: &mut [f32], width: usize, products: &mut Products) -> Result<bool> {
    let solve = |row: &mut [f32], above: &[f32], at: usize| {
        row[at] = (row[at] - weighted_sum(&row[..at], &above[..at], |value| value)) / above[at];
    };
    for start in (0..width).step_by(BLOCK) {
        let len = BLOCK.min(width - start);
        let rows = &mut matrix[start * width..];
        let known: Vec<f32> = rows
            .chunks(width)
            .flat_map(|row| &row[..start])
            .copied()
            .collect();
        let negated = Arc::new(known[..len * start].iter().map(|value| -value).collect());
        products.add(
            (&mut rows[start..], width),
            &known,
            negated,
            start,
            Float::F32,
        )?;
        for index in 0..len {
            let (above, row) = rows.split_at_mut(index * width);
            let row = &mut row[start..];
            (0..index).for_each(|at| solve(row, &above[at * width + start..], at));
            let square = row[index] - weighted_sum(&row[..index], &row[..index], |value| value);
            if !(square > 0.0 && square.is_finite()) {
                return Ok(false);
            }
            row[index] = square.sqrt();
        }
        let (above, below) = rows.split_at_mut(len * width);
        below.par_chunks_mut(width).for_each(|row| {
            (0..len).for_each(|at| solve(&mut row[start..], &above[at * width + start..], at))
        });
    }
    Ok(true)
}
