//! GPTQ (arXiv:2210.17323): columns are quantized one after another, and the remaining ones
//! compensate for the error so far.
//!
//! With the Hessian factored as `L Lᵀ`, a row's squared output error is `|e L|²`, where `e` is its
//! weights' error. Term `k` of `e L` involves only columns from `k` on. So, going from the last
//! column to the first, each is rounded to whatever brings its term nearest to zero. That gives
//! GPTQ's result without inverting the Hessian.

use std::sync::Arc;

use ops::{Float, Result, Weight, bail};
use rayon::prelude::*;

use super::observer::{InputStats, transpose};
use super::rtn::{Int4Params, weighted_sum};
use crate::layerwise::Matmul;

/// Columns whose errors are propagated together, in one GEMM.
const BLOCK: usize = 128;
/// What is added to the Hessian's diagonal, as a share of its mean. The next is tried if the
/// Cholesky factorization fails.
const DAMPINGS: [f32; 3] = [0.01, 0.1, 1.0];

pub struct Gptq {
    /// The columns, by rising Hessian diagonal (static act-order). Groups keep their columns, so
    /// the result needs no `g_idx`.
    order: Vec<usize>,
    /// `L`, in that order, with each column divided by its diagonal entry.
    lower: Vec<f32>,
}

impl Gptq {
    pub fn new(stats: &InputStats, matmul: &mut Matmul) -> Result<Self> {
        let diagonal = stats.hessian_diagonal();
        let width = diagonal.len();
        let mut order: Vec<usize> = (0..width).collect();
        order.sort_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b]));
        let mean = (diagonal.iter().sum::<f32>() / width as f32).max(1e-20);
        let mut lower = vec![0.0; width * width];
        for damping in DAMPINGS {
            lower
                .par_chunks_mut(width)
                .enumerate()
                .for_each(|(index, row)| {
                    let hessian_row = &stats.hessian[order[index] * width..][..width];
                    for (value, &column) in row.iter_mut().zip(&order) {
                        *value = hessian_row[column] / mean;
                    }
                    row[index] += damping;
                });
            if cholesky(&mut lower, width, matmul)? {
                let pivots: Vec<f32> = lower.iter().step_by(width + 1).copied().collect();
                lower.par_chunks_mut(width).for_each(|row| {
                    for (value, pivot) in row.iter_mut().zip(&pivots) {
                        *value /= pivot;
                    }
                });
                return Ok(Self { order, lower });
            }
        }
        bail!(
            "not-finite",
            "the calibration's statistics cannot be factored; calibrate on other text"
        )
    }

    /// Chooses the codes of `weight` again from `values`, keeping its scales and zero points.
    pub fn quantize(&self, values: &[f32], weight: &mut Weight, matmul: &mut Matmul) -> Result<()> {
        let width = self.order.len();
        let group_size = weight.spec.group;
        let num_groups = weight.spec.groups();
        let mut updates = vec![0.0; values.len()];
        for start in (0..width).step_by(BLOCK).rev() {
            let len = BLOCK.min(width - start);
            let mut errors = vec![0.0; weight.spec.outputs * len];
            let rows = updates
                .par_chunks_mut(width)
                .zip(weight.codes.par_chunks_mut(width))
                .zip(errors.par_chunks_mut(len));
            rows.enumerate()
                .for_each(|(row, ((updates, codes), errors))| {
                    for index in (start..start + len).rev() {
                        let column = self.order[index];
                        let group = row * num_groups + column / group_size;
                        let params = Int4Params::of_group(&weight.scales, &weight.zeros, group);
                        let value = values[row * width + column];
                        let code = params.code(value + updates[index]);
                        let error = value - (code - params.zero) * params.scale;
                        codes[column] = code as u8;
                        errors[index - start] = error;
                        let factors = &self.lower[index * width + start..];
                        for (update, factor) in updates[start..index].iter_mut().zip(factors) {
                            *update += error * factor;
                        }
                    }
                });
            let block = &self.lower[start * width..(start + len) * width];
            let factors = Arc::new(transpose(block, width, start));
            matmul.add(&mut updates, width, &errors, factors, len, Float::F32)?;
        }
        Ok(())
    }
}

/// Replaces the lower triangle with its Cholesky factor. Returns false if the matrix is not
/// positive definite.
fn cholesky(matrix: &mut [f32], width: usize, matmul: &mut Matmul) -> Result<bool> {
    // Forward substitution, for the first `len` columns of a block's row.
    let solve = |row: &mut [f32], block: &[f32], start: usize, len: usize| {
        for column in 0..len {
            let pivot_row = &block[column * width + start..];
            let dot = weighted_sum(&row[..column], &pivot_row[..column], |value| value);
            row[column] = (row[column] - dot) / pivot_row[column];
        }
    };
    for start in (0..width).step_by(BLOCK) {
        let len = BLOCK.min(width - start);
        let rows = &mut matrix[start * width..];
        let factored: Vec<f32> = rows
            .chunks(width)
            .flat_map(|row| &row[..start])
            .copied()
            .collect();
        let negated = Arc::new(factored[..len * start].iter().map(|value| -value).collect());
        matmul.add(
            &mut rows[start..],
            width,
            &factored,
            negated,
            start,
            Float::F32,
        )?;
        for index in 0..len {
            let (above, row) = rows.split_at_mut(index * width);
            let row = &mut row[start..];
            solve(row, above, start, index);
            let square = row[index] - weighted_sum(&row[..index], &row[..index], |value| value);
            if !(square > 0.0 && square.is_finite()) {
                return Ok(false);
            }
            row[index] = square.sqrt();
        }
        let (block, below) = rows.split_at_mut(len * width);
        below
            .par_chunks_mut(width)
            .for_each(|row| solve(&mut row[start..], block, start, len));
    }
    Ok(true)
}
