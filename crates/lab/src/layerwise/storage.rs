//! Reports the format in which a checkpoint stores its projections.

use ops::{Form, Result, Role, Source, WeightSpec};
use plan::describe;

use super::Layerwise;

/// How a model's projections are really stored, by their tensors and whatever its config says.
#[derive(Clone, Debug)]
pub struct Storage {
    /// That of the first quantized projection, or else of the first.
    pub format: String,
    pub projections: usize,
    pub quantized: usize,
    /// The names of the other projections.
    pub unquantized: Vec<String>,
    /// Over all projections, with their scales and zeros.
    pub bits_per_weight: f64,
    pub file_bytes: u64,
    /// Whether the config declares a quantization that was never applied.
    pub is_only_declared: bool,
}

impl Layerwise {
    pub fn storage(&self) -> Result<Storage> {
        let source = self.model.source(&self.options);
        let mut projections = Vec::new();
        let mut unquantized = Vec::new();
        for (entry, role) in self
            .model
            .inventory
            .matrices()
            .filter(|(_, role)| !matches!(role, Role::Vocabulary | Role::Exact))
        {
            let stored = source.matrix(
                &entry.name,
                entry.stored.spec.outputs,
                entry.stored.spec.inputs,
                role,
            )?;
            if matches!(stored.spec.form, Form::Dense(_)) {
                unquantized.push(entry.name.clone());
            }
            projections.push((stored.format, stored.spec));
        }
        let quantized: Vec<_> = projections
            .iter()
            .filter(|(_, spec)| !matches!(spec.form, Form::Dense(_)))
            .collect();
        let total =
            |of: fn(&WeightSpec) -> f64| projections.iter().map(|(_, spec)| of(spec)).sum::<f64>();
        let typical = quantized.first().copied().or(projections.first());
        Ok(Storage {
            format: typical
                .map(|(format, spec)| describe(format, spec))
                .unwrap_or_default(),
            projections: projections.len(),
            quantized: quantized.len(),
            unquantized,
            bits_per_weight: total(|spec| 8.0 * spec.bytes() as f64)
                / total(|spec| (spec.outputs * spec.inputs) as f64),
            file_bytes: self.files()?.2.file_bytes(),
            is_only_declared: quantized.is_empty() && self.model.declared().method().is_some(),
        })
    }

    /// The names of the modules and vectors that run before the first layer.
    pub fn embedding_modules(&self) -> Vec<String> {
        let part = self.architecture().part(true, 0..0, false);
        let inventory = self.with_source(|source| plan::TensorInventory::take(&part, source));
        inventory
            .entries
            .into_iter()
            .map(|entry| entry.name)
            .collect()
    }
}
