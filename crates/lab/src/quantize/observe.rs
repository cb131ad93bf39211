//! What calibration learns of the activations that each projection reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use ops::{Float, Result, Source, bail};
use rayon::prelude::*;

use crate::layerwise::{Layerwise, Products, States};

/// Tokens that are multiplied at once. Fewer would spend their time adding to the sums.
const TOKENS: usize = 2048;

#[derive(Default)]
pub struct Observed {
    /// Each input's largest magnitude.
    pub peaks: Vec<f32>,
    /// For each pair of inputs, the sum of their products. Empty unless asked for.
    pub moments: Vec<f32>,
    waiting: Vec<f32>,
}

struct Observer {
    observed: HashMap<String, Observed>,
    /// Absent where peaks are enough.
    products: Option<Products>,
    outcome: Result<()>,
}

/// Takes the states through a layer, and returns what each projection that ran has read.
pub fn observe(
    model: &Layerwise,
    (index, source): (usize, &dyn Source),
    states: &mut States,
    with_moments: bool,
) -> Result<HashMap<String, Observed>> {
    let observer = Observer {
        observed: HashMap::new(),
        products: with_moments.then(|| model.products()),
        outcome: Ok(()),
    };
    let observer = Arc::new(Mutex::new(observer));
    let shared = observer.clone();
    let widths = model.architecture().wiring(source, index)?.matrices;
    let watcher = move |name: &str, values: Vec<f32>| {
        shared.lock().unwrap_or_else(PoisonError::into_inner).see(
            name,
            &values,
            widths[name].spec.inputs,
        );
    };
    model.layer(index, source, states, Some(Box::new(watcher)))?;
    let Observer {
        observed,
        products,
        outcome,
    } = &mut *observer.lock().unwrap_or_else(PoisonError::into_inner);
    outcome.clone()?;
    for (name, observed) in observed.iter_mut() {
        if !observed.peaks.iter().all(|peak| *peak < 1e15) {
            bail!(
                "not-finite",
                "the inputs of {name} are not numbers; `tokenmill check --deep` finds damaged \
                 weights"
            );
        }
        products
            .iter_mut()
            .try_for_each(|products| observed.multiply(products))?;
    }
    Ok(std::mem::take(observed))
}

impl Observer {
    fn see(&mut self, name: &str, values: &[f32], width: usize) {
        let observed = self.observed.entry(name.into()).or_default();
        observed.peaks.resize(width, 0.0);
        for row in values.chunks(width) {
            // By their bits, so that a NaN stays.
            let larger = |peak: f32, value: f32| {
                f32::from_bits((peak.to_bits() as i32).max(value.abs().to_bits() as i32) as u32)
            };
            observed
                .peaks
                .iter_mut()
                .zip(row)
                .for_each(|(peak, &value)| *peak = larger(*peak, value));
        }
        if let Some(products) = self.products.as_mut().filter(|_| self.outcome.is_ok()) {
            // Both sides of the product then hold the same numbers, whatever the kernel.
            observed
                .waiting
                .extend(values.iter().map(|&value| Float::Bf16.round(value)));
            if observed.waiting.len() >= TOKENS * width {
                self.outcome = observed.multiply(products);
            }
        }
    }
}

impl Observed {
    fn multiply(&mut self, products: &mut Products) -> Result<()> {
        let width = self.peaks.len();
        let by_input = Arc::new(transpose(&self.waiting, width, width));
        let tokens = self.waiting.len() / width;
        self.waiting.clear();
        self.moments.resize(width * width, 0.0);
        products.add(
            (&mut self.moments, width),
            &by_input,
            by_input.clone(),
            tokens,
            Float::Bf16,
        )
    }

    /// Each input's sum of squares.
    pub fn energies(&self) -> Vec<f32> {
        self.moments
            .iter()
            .step_by(self.peaks.len() + 1)
            .copied()
            .collect()
    }
}

/// The first `columns` columns of rows that lie `stride` apart, one after another.
pub fn transpose(values: &[f32], stride: usize, columns: usize) -> Vec<f32> {
    const BAND: usize = 16;
    let rows = values.len().div_ceil(stride);
    let mut turned = vec![0.0; rows * columns];
    turned
        .par_chunks_mut((BAND * rows).max(1))
        .enumerate()
        .for_each(|(band, turned)| {
            for (row, values) in values.chunks(stride).enumerate() {
                turned
                    .chunks_exact_mut(rows)
                    .zip(&values[band * BAND..])
                    .for_each(|(column, &value)| column[row] = value);
            }
        });
    turned
}
