//! One decoder layer, as it is smoothed and quantized.

use std::collections::BTreeMap;
use std::sync::Arc;

use checkpoint::{Export, Scheme};
use models::{Producer, ReaderGroup, Wiring};
use ops::{Error, Float, Form, Result, Role, Source, Stored, Weight, WeightSpec, bail, error};

use super::gptq::Gptq;
use super::observer::{InputStats, LayerStats};
use super::recipe::Method;
use super::{Schemes, rtn, smoothing};
use crate::layerwise::Matmul;

/// AWQ judges its candidates on about this many rows of a group's weights.
const AWQ_ROWS: usize = 512;

pub struct QuantizedLayer {
    matrices: BTreeMap<Arc<str>, Matrix>,
    vectors: BTreeMap<Arc<str>, Vector>,
    /// Stacks whose experts are written one by one.
    replaced_stacks: Vec<Arc<str>>,
}

struct Matrix {
    stored: Stored,
    float: Float,
    scheme: Scheme,
    /// What smoothing multiplies each row and each column by.
    row_scales: Vec<f32>,
    column_scales: Vec<f32>,
    quantized: Option<Arc<Weight>>,
}

struct Vector {
    values: Vec<f32>,
    float: Float,
    is_smoothed: bool,
}

impl Matrix {
    fn new(stored: Stored, scheme: Scheme) -> Self {
        Self {
            float: match stored.spec.form {
                Form::Dense(float) => float,
                _ => Float::F32,
            },
            scheme,
            row_scales: vec![1.0; stored.spec.outputs],
            column_scales: vec![1.0; stored.spec.inputs],
            quantized: None,
            stored,
        }
    }

    fn quantized_spec(&self) -> WeightSpec {
        self.scheme.spec(
            self.stored.spec.outputs,
            self.stored.spec.inputs,
            self.float,
        )
    }

    fn is_smoothed(&self) -> bool {
        self.row_scales
            .iter()
            .chain(&self.column_scales)
            .any(|&scale| scale != 1.0)
    }

    /// After smoothing.
    fn values(&self) -> Result<Vec<f32>> {
        let mut values = self.stored.values()?;
        for (row, row_scale) in values
            .chunks_mut(self.column_scales.len())
            .zip(&self.row_scales)
        {
            for (value, column_scale) in row.iter_mut().zip(&self.column_scales) {
                *value *= row_scale * column_scale;
            }
        }
        // With no early exit, this vectorizes.
        let is_finite = values
            .iter()
            .fold(true, |all, value| all & value.is_finite());
        if !is_finite {
            bail!(
                "not-finite",
                "{} holds values that are not numbers; download the model again",
                self.stored.origin.name
            );
        }
        Ok(values)
    }
}

impl QuantizedLayer {
    pub fn new(wiring: &Wiring, schemes: Schemes) -> Result<Self> {
        let mut matrices = BTreeMap::new();
        for (name, stored) in &wiring.matrices {
            let scheme = match schemes.experts {
                Some(scheme) if wiring.experts.contains(name) => scheme,
                _ => schemes.linear,
            };
            matrices.insert(
                name.clone(),
                Matrix::new(stored.clone().named(name), scheme),
            );
        }
        let mut vectors = BTreeMap::new();
        for (name, stored) in &wiring.vectors {
            let float = [Float::Bf16, Float::F16]
                .into_iter()
                .find(|float| float.name() == stored.format)
                .unwrap_or(Float::F32);
            let values = stored.values()?;
            vectors.insert(
                name.clone(),
                Vector {
                    values,
                    float,
                    is_smoothed: false,
                },
            );
        }
        let mut replaced_stacks = Vec::new();
        if schemes.experts.is_some() {
            replaced_stacks.extend(wiring.expert_stacks.iter().cloned());
        }
        Ok(Self {
            matrices,
            vectors,
            replaced_stacks,
        })
    }

    /// Moves outliers between the group's activations and its weights. The layer's function does
    /// not change.
    pub fn smooth(
        &mut self,
        group: &ReaderGroup,
        stats: &LayerStats,
        method: Method,
        alpha: f32,
        matmul: &mut Matmul,
    ) -> Result<()> {
        let modules = group.readers.concat();
        let Some(producer) = &group.producer else {
            return Ok(());
        };
        let Some(stats) = stats.get(group.router.as_ref().unwrap_or(&modules[0])) else {
            return Ok(());
        };
        let spec = self.matrices[&modules[0]].quantized_spec();
        let mut scales = match method {
            Method::Rtn | Method::Gptq => return Ok(()),
            Method::SmoothQuant => {
                let weight_absmax = self.column_absmax(&modules, spec.inputs)?;
                smoothing::smoothquant(stats, weight_absmax, producer, alpha)
            }
            Method::Awq => {
                let rows = self.sample_rows(&modules, spec.inputs)?;
                smoothing::awq(stats, &rows, spec, producer, matmul)?
            }
        };
        self.fold_scales(producer, &mut scales);
        for module in modules.iter().chain(&group.unquantized) {
            if let Some(matrix) = self.matrices.get_mut(module) {
                matrix.column_scales.clone_from(&scales);
            }
        }
        Ok(())
    }

    fn column_absmax(&self, modules: &[Arc<str>], width: usize) -> Result<Vec<f32>> {
        let mut columns = vec![0.0f32; width];
        for module in modules {
            for row in self.matrices[module].values()?.chunks(width) {
                for (absmax, value) in columns.iter_mut().zip(row) {
                    *absmax = absmax.max(value.abs());
                }
            }
        }
        Ok(columns)
    }

    fn sample_rows(&self, modules: &[Arc<str>], width: usize) -> Result<Vec<f32>> {
        let matrices = modules.iter().map(|module| &self.matrices[module]);
        let num_rows: usize = matrices
            .clone()
            .map(|matrix| matrix.stored.spec.outputs)
            .sum();
        let stride = num_rows.div_ceil(AWQ_ROWS);
        let mut rows = Vec::new();
        for matrix in matrices {
            rows.extend(matrix.values()?.chunks(width).step_by(stride).flatten());
        }
        Ok(rows)
    }

    /// Divides the producer's outputs by the scales. Those are first adjusted to what a norm's
    /// dtype can represent exactly.
    fn fold_scales(&mut self, producer: &Producer, scales: &mut [f32]) {
        match producer {
            Producer::Norm {
                weight,
                bias,
                offset,
            } => {
                if let Some(weight) = self.vectors.get_mut(weight) {
                    weight.is_smoothed = true;
                    for (value, scale) in weight.values.iter_mut().zip(scales.iter_mut()) {
                        let divided = weight.float.round((offset + *value) / *scale - offset);
                        let exact_scale = (offset + *value) / (offset + divided);
                        if exact_scale.is_normal() && exact_scale > 0.0 {
                            *value = divided;
                            *scale = exact_scale;
                        } else {
                            *scale = 1.0;
                        }
                    }
                }
                if let Some(bias) = bias {
                    let inverses: Vec<f32> = scales.iter().map(|scale| scale.recip()).collect();
                    self.scale_bias(bias, &inverses);
                }
            }
            Producer::Rows { module, rows } => {
                let mut row_scales = vec![1.0; self.matrices[module].stored.spec.outputs];
                for (&row, scale) in rows.iter().zip(&*scales) {
                    row_scales[row] = scale.recip();
                }
                self.scale_bias(&format!("{module}.bias"), &row_scales);
                if let Some(matrix) = self.matrices.get_mut(module) {
                    matrix.row_scales = row_scales;
                }
            }
        }
    }

    fn scale_bias(&mut self, name: &str, scales: &[f32]) {
        if let Some(bias) = self.vectors.get_mut(name) {
            bias.is_smoothed = true;
            for (value, scale) in bias.values.iter_mut().zip(scales) {
                *value = bias.float.round(*value * scale);
            }
        }
    }

    /// Quantizes the modules of one merged projection. An expert that no token reached has no
    /// statistics, and is rounded to nearest.
    pub fn quantize(
        &mut self,
        modules: &[Arc<str>],
        stats: Option<&InputStats>,
        method: Method,
        matmul: &mut Matmul,
    ) -> Result<()> {
        let module_values: Vec<Vec<f32>> = modules
            .iter()
            .map(|module| self.matrices[module].values())
            .collect::<Result<_>>()?;
        let fused_absmax = module_values
            .iter()
            .map(|values| rtn::absmax(values))
            .fold(0.0, f32::max);
        let stats = stats.filter(|stats| !stats.hessian.is_empty());
        let column_scales = &self.matrices[&modules[0]].column_scales;
        let importance = stats.map(|stats| importance(stats, column_scales));
        let gptq = match stats {
            Some(stats) if method == Method::Gptq => Some(Gptq::new(stats, matmul)?),
            _ => None,
        };
        for (module, values) in modules.iter().zip(module_values) {
            let matrix = self
                .matrices
                .get_mut(module)
                .ok_or_else(|| missing(module))?;
            let spec = matrix.quantized_spec();
            let mut weight = rtn::quantize(&values, spec, importance.as_deref(), fused_absmax);
            if let Some(gptq) = &gptq {
                gptq.quantize(&values, &mut weight, matmul)?;
            }
            matrix.quantized = Some(Arc::new(weight));
        }
        Ok(())
    }

    /// Writes what has changed, and copies the rest.
    pub fn export(&self, export: &mut Export) -> Result<()> {
        for (name, vector) in &self.vectors {
            if vector.is_smoothed {
                export.replace(name, vector.float, &vector.values)?;
            } else {
                export.copy(name)?;
            }
        }
        for (module, matrix) in &self.matrices {
            if let Some(weight) = &matrix.quantized {
                export.add_quantized(module, weight, matrix.scheme)?;
                continue;
            }
            let name = export.weight_name(module);
            // This also refuses a damaged matrix that would only be copied.
            let values = matrix.values()?;
            if matrix.is_smoothed() {
                export.replace(&name, matrix.float, &values)?;
            } else {
                export.copy(&name)?;
            }
        }
        for stack in &self.replaced_stacks {
            export.omit(stack);
        }
        Ok(())
    }
}

/// How much an error in each column matters, after smoothing. The floor keeps a channel that the
/// calibration happened not to use from being clipped away.
fn importance(stats: &InputStats, column_scales: &[f32]) -> Vec<f32> {
    let squares: Vec<f32> = stats
        .hessian_diagonal()
        .iter()
        .zip(column_scales)
        .map(|(square, scale)| square / (scale * scale))
        .collect();
    let mean = (squares.iter().sum::<f32>() / squares.len() as f32).max(1e-30);
    squares.iter().map(|square| square / mean + 0.01).collect()
}

fn missing(name: &str) -> Error {
    error!("internal", "{name} is not in its layer; please report this")
}

/// The layer as it will be saved.
impl Source for QuantizedLayer {
    fn contains(&self, name: &str) -> bool {
        let is_within = |key: &Arc<str>| {
            key.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.matrices
            .keys()
            .chain(self.vectors.keys())
            .any(is_within)
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, _role: Role) -> Result<Stored> {
        let matrix = self.matrices.get(module).ok_or_else(|| missing(module))?;
        let weight = match &matrix.quantized {
            Some(weight) => weight.clone(),
            None if !matrix.is_smoothed() => return Ok(matrix.stored.clone()),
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
        let values = self
            .vectors
            .get(name)
            .ok_or_else(|| missing(name))?
            .values
            .clone();
        Ok(Stored::dense([len, 1], Float::F32, move |rows| {
            Ok(values[rows].into())
        }))
    }
}
