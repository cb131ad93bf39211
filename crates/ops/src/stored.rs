//! Lazily loaded weights.

use std::ops::Range;
use std::sync::Arc;

use crate::{ActivationQuant, Float, Result, Weight, WeightSpec};

type Read = dyn Fn(Range<usize>) -> Result<Weight> + Send + Sync;

/// A weight that has been found and checked but not read. Any range of its outputs can be read
/// alone, so a rank reads only its shard, threads pack in parallel, and loading holds no second
/// copy of a tensor.
#[derive(Clone)]
pub struct Stored {
    pub spec: WeightSpec,
    /// The format that it came in, for reports.
    pub format: &'static str,
    pub origin: Origin,
    /// The simulated quantization of its inputs, which comes before the device's own.
    pub rounding: Option<Arc<ActivationQuant>>,
    read: Arc<Read>,
}

/// Which rows of which module or vector a weight is. A model names its weights as it finds them.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub name: Arc<str>,
    pub first_row: usize,
    /// The rows that it has been gathered from, which `first_row` then counts in.
    pub gathered: Option<Arc<[usize]>>,
}

impl Stored {
    /// `read` is given a range of outputs, and the spec of a weight with just those.
    pub fn new(
        format: &'static str,
        spec: WeightSpec,
        read: impl Fn(Range<usize>, WeightSpec) -> Result<Weight> + Send + Sync + 'static,
    ) -> Self {
        let read = move |rows: Range<usize>| {
            let outputs = rows.len();
            read(rows, WeightSpec { outputs, ..spec })
        };
        Self {
            spec,
            format,
            origin: Origin::default(),
            rounding: None,
            read: Arc::new(read),
        }
    }

    /// A dense weight that keeps the values that `read` gives for a range of rows as `float`.
    pub fn dense(
        [outputs, inputs]: [usize; 2],
        float: Float,
        read: impl Fn(Range<usize>) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Self {
        let spec = WeightSpec::dense(outputs, inputs, float);
        Self::new(float.name(), spec, move |rows, spec| {
            let codes = float.encode_all(&read(rows)?);
            Ok(Weight::new(spec, codes, Vec::new()))
        })
    }

    pub fn named(self, name: &str) -> Self {
        Self {
            origin: Origin {
                name: name.into(),
                ..Origin::default()
            },
            ..self
        }
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Weight> {
        assert!(rows.end <= self.spec.outputs);
        (self.read)(rows)
    }

    /// All values, row after row.
    pub fn values(&self) -> Result<Vec<f32>> {
        Ok(self.read(0..self.spec.outputs)?.dequantize())
    }

    /// These rows of a whole module, in this order. Neighbours in the list should lie close
    /// together.
    pub fn gather(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let whole = self.clone();
        let rows = Arc::<[usize]>::from_iter(rows);
        let origin = Origin {
            gathered: Some(rows.clone()),
            ..self.origin.clone()
        };
        let outputs = rows.len();
        // Rows whose groups run on cannot be separated, so such a weight is dequantized.
        let spec = if self.spec.runs_on {
            WeightSpec::dense(outputs, self.spec.inputs, Float::F32)
        } else {
            WeightSpec {
                outputs,
                ..self.spec
            }
        };
        let gathered = Self::new(self.format, spec, move |part, spec| {
            let rows = &rows[part];
            let first = rows.iter().min().copied().unwrap_or(0);
            let end = rows.iter().max().map_or(0, |last| last + 1);
            let mut covering = whole.read(first..end)?;
            if whole.spec.runs_on {
                let outputs = covering.spec.outputs;
                let codes = Float::F32.encode_all(&covering.dequantize());
                covering = Weight::new(WeightSpec { outputs, ..spec }, codes, Vec::new());
            }
            Ok(covering.rows(rows.iter().map(|row| row - first)))
        });
        Self {
            origin,
            rounding: self.rounding.clone(),
            ..gathered
        }
    }

    /// This vector after `change`, which is applied to all its values as they are read.
    pub fn changed(self, change: impl Fn(Vec<f32>) -> Vec<f32> + Send + Sync + 'static) -> Self {
        let origin = self.origin.clone();
        let shape = [self.spec.outputs, 1];
        Self {
            origin,
            ..Self::dense(shape, Float::F32, move |rows| {
                Ok(change(self.values()?)[rows].into())
            })
        }
    }

    /// A shard, or one projection out of a fused one.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let whole = self.clone();
        let spec = WeightSpec {
            outputs: rows.len(),
            ..self.spec
        };
        Self {
            origin: Origin {
                first_row: self.origin.first_row + rows.start,
                ..self.origin.clone()
            },
            rounding: self.rounding.clone(),
            ..Self::new(self.format, spec, move |part, _| {
                whole.read(rows.start + part.start..rows.start + part.end)
            })
        }
    }
}
