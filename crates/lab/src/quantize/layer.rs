//! One layer on its way from plain weights to quantized ones.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use checkpoint::{Export, Scheme};
use models::{Producer, ReaderGroup, Wiring};
use ops::{Float, Form, Result, Role, Source, Stored, Weight, WeightSpec, bail, error};

use super::gptq::Feedback;
use super::observe::Observed;
use super::recipe::Method;
use super::{grid, smoothing};
use crate::layerwise::Products;

/// Of each group's weights, the rows that AWQ judges its candidates on.
const AWQ_ROWS: usize = 512;

pub struct Layer {
    scheme: Scheme,
    matrices: BTreeMap<Arc<str>, Matrix>,
    vectors: BTreeMap<Arc<str>, (Vec<f32>, Float)>,
}

struct Matrix {
    stored: Stored,
    float: Float,
    /// What smoothing multiplies each row and each column by.
    row_factors: Vec<f32>,
    column_factors: Vec<f32>,
    quantized: Option<Arc<Weight>>,
}

impl Matrix {
    fn values(&self) -> Result<Vec<f32>> {
        let mut values = self.stored.values()?;
        for (row, row_factor) in values
            .chunks_mut(self.column_factors.len())
            .zip(&self.row_factors)
        {
            row.iter_mut()
                .zip(&self.column_factors)
                .for_each(|(value, factor)| *value *= row_factor * factor);
        }
        if !values
            .iter()
            .fold(true, |all, value| all & value.is_finite())
        {
            bail!(
                "not-finite",
                "{} holds values that are not numbers; download the model again",
                self.stored.origin.name
            );
        }
        Ok(values)
    }
}

impl Layer {
    pub fn new(wiring: &Wiring, scheme: Scheme) -> Result<Self> {
        let matrices = wiring.matrices.iter().map(|(name, stored)| {
            let WeightSpec {
                outputs,
                inputs,
                form,
                ..
            } = stored.spec;
            let float = if let Form::Dense(float) = form {
                float
            } else {
                Float::F32
            };
            let row_factors = vec![1.0; outputs];
            let column_factors = vec![1.0; inputs];
            (
                name.clone(),
                Matrix {
                    stored: stored.clone().named(name),
                    float,
                    row_factors,
                    column_factors,
                    quantized: None,
                },
            )
        });
        let vectors = wiring.vectors.iter().map(|(name, stored)| {
            let float = [Float::Bf16, Float::F16]
                .into_iter()
                .find(|float| float.name() == stored.format);
            Ok((
                name.clone(),
                (stored.values()?, float.unwrap_or(Float::F32)),
            ))
        });
        Ok(Self {
            scheme,
            matrices: matrices.collect(),
            vectors: vectors.collect::<Result<_>>()?,
        })
    }

    fn spec(&self, module: &str) -> WeightSpec {
        let Matrix { stored, float, .. } = &self.matrices[module];
        self.scheme
            .spec(stored.spec.outputs, stored.spec.inputs, *float)
    }

    /// Moves unevenness between the group's activations and its weights, leaving the layer's
    /// function as it was.
    pub fn smooth(
        &mut self,
        group: &ReaderGroup,
        observed: &HashMap<String, Observed>,
        (method, alpha): (Method, f32),
        products: &mut Products,
    ) -> Result<()> {
        let modules = group.readers.concat();
        let first = &group.readers[0][0];
        let (Some(producer), Some(observed)) = (
            &group.producer,
            observed.get(&**group.router.as_ref().unwrap_or(first)),
        ) else {
            return Ok(());
        };
        let spec = self.spec(first);
        let mut factors = match method {
            Method::Nearest | Method::Gptq => return Ok(()),
            Method::SmoothQuant => {
                let mut peaks = vec![0.0f32; spec.inputs];
                for module in &modules {
                    for row in self.matrices[module].values()?.chunks(spec.inputs) {
                        peaks
                            .iter_mut()
                            .zip(row)
                            .for_each(|(peak, value)| *peak = peak.max(value.abs()));
                    }
                }
                smoothing::smoothquant(observed, peaks, producer, alpha)
            }
            Method::Awq => {
                let every = modules
                    .iter()
                    .map(|module| self.spec(module).outputs)
                    .sum::<usize>()
                    .div_ceil(AWQ_ROWS);
                let mut rows = Vec::new();
                for module in &modules {
                    rows.extend(
                        self.matrices[module]
                            .values()?
                            .chunks(spec.inputs)
                            .step_by(every)
                            .flatten(),
                    );
                }
                smoothing::awq(observed, &rows, spec, producer, products)?
            }
        };
        self.divide(producer, &mut factors);
        for (_, matrix) in self
            .matrices
            .iter_mut()
            .filter(|(name, _)| modules.contains(name) || group.unquantized.contains(name))
        {
            matrix.column_factors.clone_from(&factors);
        }
        Ok(())
    }

    /// Divides the producer's outputs by the factors, which it first moves to those that its float
    /// type gives exactly.
    fn divide(&mut self, producer: &Producer, factors: &mut [f32]) {
        let (bias, multipliers) = match producer {
            Producer::Norm {
                weight,
                bias,
                offset,
            } => {
                if let Some((values, float)) = self.vectors.get_mut(weight) {
                    for (value, factor) in values.iter_mut().zip(factors.iter_mut()) {
                        let divided = float.round((offset + *value) / *factor - offset);
                        let exact = (offset + *value) / (offset + divided);
                        (*value, *factor) = if exact.is_normal() && exact > 0.0 {
                            (divided, exact)
                        } else {
                            (*value, 1.0)
                        };
                    }
                }
                (
                    bias.clone(),
                    factors.iter().map(|factor| factor.recip()).collect(),
                )
            }
            Producer::Rows { module, rows } => {
                let mut multipliers = vec![1.0; self.spec(module).outputs];
                rows.iter()
                    .zip(&*factors)
                    .for_each(|(&row, factor)| multipliers[row] = factor.recip());
                self.matrices
                    .entry(module.clone())
                    .and_modify(|matrix| matrix.row_factors.clone_from(&multipliers));
                (Some(format!("{module}.bias").into()), multipliers)
            }
        };
        if let Some((values, float)) = bias.and_then(|bias| self.vectors.get_mut(&bias)) {
            values
                .iter_mut()
                .zip(multipliers)
                .for_each(|(value, multiplier)| *value = float.round(*value * multiplier));
        }
    }

    /// Quantizes the modules of one projection. An expert that no token reached has nothing
    /// observed.
    pub fn quantize(
        &mut self,
        modules: &[Arc<str>],
        observed: Option<&Observed>,
        method: Method,
        products: &mut Products,
    ) -> Result<()> {
        let all: Vec<Vec<f32>> = modules
            .iter()
            .map(|module| self.matrices[module].values())
            .collect::<Result<_>>()?;
        let largest = all
            .iter()
            .map(|values| grid::largest_magnitude(values))
            .fold(0.0, f32::max);
        let observed = observed.filter(|observed| !observed.moments.is_empty());
        let importance = observed
            .map(|observed| importance(observed, &self.matrices[&modules[0]].column_factors));
        let feedback = observed
            .filter(|_| method == Method::Gptq)
            .map(|observed| Feedback::new(observed, products))
            .transpose()?;
        for (module, values) in modules.iter().zip(all) {
            let mut weight =
                grid::quantize(&values, self.spec(module), importance.as_deref(), largest);
            feedback
                .iter()
                .try_for_each(|feedback| feedback.apply(&values, &mut weight, products))?;
            self.matrices
                .entry(module.clone())
                .and_modify(|matrix| matrix.quantized = Some(Arc::new(weight)));
        }
        Ok(())
    }

    pub fn export(&self, export: &mut Export) -> Result<()> {
        for (name, (values, float)) in &self.vectors {
            export.add_floats(name, *float, &[values.len()], values)?;
        }
        self.matrices.iter().try_for_each(|(module, matrix)| {
            match (&matrix.quantized, matrix.stored.spec) {
                (Some(weight), _) => export.add_quantized(module, weight),
                (None, spec) => export.add_floats(
                    &format!("{module}.weight"),
                    matrix.float,
                    &[spec.outputs, spec.inputs],
                    &matrix.values()?,
                ),
            }
        })
    }
}

/// How much an error in each column matters, once its input has been divided by its factor. The
/// floor keeps an input that the calibration happened not to use from being clipped away.
fn importance(observed: &Observed, factors: &[f32]) -> Vec<f32> {
    let energies: Vec<f32> = observed
        .energies()
        .iter()
        .zip(factors)
        .map(|(energy, factor)| energy / (factor * factor))
        .collect();
    let mean = (energies.iter().sum::<f32>() / energies.len() as f32).max(1e-30);
    energies.iter().map(|energy| energy / mean + 0.01).collect()
}

/// The layer as it will be saved.
impl Source for Layer {
    fn contains(&self, name: &str) -> bool {
        let is_within = |held: &Arc<str>| {
            held.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.matrices
            .keys()
            .chain(self.vectors.keys())
            .any(is_within)
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, _role: Role) -> Result<Stored> {
        let matrix = self.matrices.get(module).ok_or_else(|| {
            error!(
                "internal",
                "{module} is not in its layer; please report this"
            )
        })?;
        let weight = match &matrix.quantized {
            Some(weight) => weight.clone(),
            None => Arc::new(Weight::new(
                WeightSpec::dense(outputs, inputs, matrix.float),
                matrix.float.encode_all(&matrix.values()?),
                Vec::new(),
            )),
        };
        Ok(Stored::new(
            "compressed-tensors",
            weight.spec,
            move |rows, _| Ok(weight.rows(rows)),
        ))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let (values, _) =
            self.vectors.get(name).cloned().ok_or_else(|| {
                error!("internal", "{name} is not in its layer; please report this")
            })?;
        Ok(Stored::dense([len, 1], Float::F32, move |rows| {
            Ok(values[rows].into())
        }))
    }
}
