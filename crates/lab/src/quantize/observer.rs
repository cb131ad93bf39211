//! Observers, which gather statistics of the activations that each projection reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use models::Wiring;
use ops::{Float, Result, Source, bail};
use rayon::prelude::*;

use crate::layerwise::{HiddenStates, Layerwise, Matmul};

/// Tokens that are added to a Hessian at once. With fewer, the additions would cost more than the
/// GEMM.
const HESSIAN_BATCH_TOKENS: usize = 2048;

/// By the name of the projection's first module.
pub type LayerStats = HashMap<Arc<str>, InputStats>;

#[derive(Default)]
pub struct InputStats {
    /// Of each input channel.
    pub absmax: Vec<f32>,
    /// `XᵀX` over all tokens. Empty unless asked for.
    pub hessian: Vec<f32>,
    /// Rows that have yet to be added to the Hessian.
    pending: Vec<f32>,
}

struct Observer {
    /// The input size of each projection to observe.
    widths: HashMap<Arc<str>, usize>,
    stats: LayerStats,
    /// Absent if no Hessians are wanted.
    matmul: Option<Matmul>,
    outcome: Result<()>,
}

/// Runs a layer on `states`. A projection that no token reached gets no statistics.
pub fn observe(
    model: &Layerwise,
    index: usize,
    source: &dyn Source,
    wiring: &Wiring,
    states: &mut HiddenStates,
    with_hessian: bool,
) -> Result<LayerStats> {
    let mut widths = HashMap::new();
    for group in &wiring.groups {
        let projections = group.readers.iter().map(|modules| &modules[0]);
        for name in projections.chain(&group.router) {
            widths.insert(name.clone(), wiring.matrices[name].spec.inputs);
        }
    }
    let observer = Arc::new(Mutex::new(Observer {
        widths,
        stats: LayerStats::new(),
        matmul: with_hessian.then(|| model.matmul()),
        outcome: Ok(()),
    }));
    let shared = observer.clone();
    let hook = move |name: &str, values: Vec<f32>| {
        shared
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .update(name, &values);
    };
    model.layer(index, source, states, Some(Box::new(hook)))?;
    observer
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .finish()
}

impl Observer {
    fn update(&mut self, name: &str, values: &[f32]) {
        let Some((name, &width)) = self.widths.get_key_value(name) else {
            return;
        };
        let stats = self.stats.entry(name.clone()).or_default();
        stats.absmax.resize(width, 0.0);
        for row in values.chunks(width) {
            for (absmax, value) in stats.absmax.iter_mut().zip(row) {
                // Compared by their bits, so that a NaN stays.
                let bits = (absmax.to_bits() as i32).max(value.abs().to_bits() as i32);
                *absmax = f32::from_bits(bits as u32);
            }
        }
        if let Some(matmul) = &mut self.matmul
            && self.outcome.is_ok()
        {
            // Both sides of the product then hold the same numbers, whatever the kernel.
            stats
                .pending
                .extend(values.iter().map(|&value| Float::Bf16.round(value)));
            if stats.pending.len() >= HESSIAN_BATCH_TOKENS * width {
                self.outcome = stats.update_hessian(matmul);
            }
        }
    }

    fn finish(&mut self) -> Result<LayerStats> {
        self.outcome.clone()?;
        for (name, stats) in &mut self.stats {
            if !stats.absmax.iter().all(|absmax| *absmax < 1e15) {
                bail!(
                    "not-finite",
                    "the inputs of {name} are not numbers; `tokenmill check --deep` finds damaged \
                     weights"
                );
            }
            if let Some(matmul) = &mut self.matmul {
                stats.update_hessian(matmul)?;
            }
        }
        Ok(std::mem::take(&mut self.stats))
    }
}

impl InputStats {
    fn update_hessian(&mut self, matmul: &mut Matmul) -> Result<()> {
        let width = self.absmax.len();
        let transposed = Arc::new(transpose(&self.pending, width, width));
        let num_tokens = self.pending.len() / width;
        self.pending.clear();
        self.hessian.resize(width * width, 0.0);
        matmul.add(
            &mut self.hessian,
            width,
            &transposed,
            transposed.clone(),
            num_tokens,
            Float::Bf16,
        )
    }

    /// Each input channel's sum of squares.
    pub fn hessian_diagonal(&self) -> Vec<f32> {
        self.hessian
            .iter()
            .step_by(self.absmax.len() + 1)
            .copied()
            .collect()
    }
}

/// Transposes the first `columns` columns of rows that lie `stride` apart.
pub fn transpose(values: &[f32], stride: usize, columns: usize) -> Vec<f32> {
    const TILE_COLUMNS: usize = 16;
    let num_rows = values.len().div_ceil(stride);
    let mut transposed = vec![0.0; num_rows * columns];
    let tiles = transposed.par_chunks_mut((TILE_COLUMNS * num_rows).max(1));
    tiles.enumerate().for_each(|(tile, output)| {
        for (row, values) in values.chunks(stride).enumerate() {
            let tile_values = &values[tile * TILE_COLUMNS..];
            for (column, &value) in output.chunks_exact_mut(num_rows).zip(tile_values) {
                column[row] = value;
            }
        }
    });
    transposed
}
