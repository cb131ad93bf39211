//! Quantizing, or changing the float type of, dense weights as they are read.

use ops::{Float, Form, Result, Role, Source, Stored, Weight, WeightSpec, bail};

/// Adding this to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Int8,
}

/// A source whose dense weights are converted. Those that are already quantized stay as they are.
pub struct OnLoad<'a> {
    pub source: &'a dyn Source,
    pub quantization: Option<Quantization>,
    pub float: Option<Float>,
}

impl Source for OnLoad<'_> {
    fn contains(&self, name: &str) -> bool {
        self.source.contains(name)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.source.vector(name, len)
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        let stored = self.source.matrix(module, outputs, inputs, role)?;
        let Form::Dense(stored_float) = stored.spec.form else {
            return Ok(stored);
        };
        Ok(match (self.quantization.filter(|_| role != Role::Exact), self.float) {
            (Some(Quantization::Int8), _) => {
                let spec = WeightSpec::quantized(outputs, inputs, Form::symmetric(8), inputs, Float::F32);
                convert("int8 on load", module, stored, spec, to_int8)
            }
            (None, Some(float)) if float != stored_float => convert(
                float.name(),
                module,
                stored,
                WeightSpec::dense(outputs, inputs, float),
                move |row, _, weight| {
                    weight.codes.extend(float.encode_all(row));
                },
            ),
            (None, _) => stored,
        })
    }
}

/// `append` adds one row to the weight, given its values and their largest magnitude.
fn convert(
    format: &'static str,
    module: &str,
    dense: Stored,
    spec: WeightSpec,
    append: impl Fn(&[f32], f32, &mut Weight) + Send + Sync + 'static,
) -> Stored {
    let module = module.to_owned();
    Stored::new(format, spec, move |rows, spec| {
        let (dense, mut values) = (dense.read(rows)?, vec![0.0; spec.inputs]);
        let codes = Vec::with_capacity(spec.outputs * spec.inputs * spec.form.bits().div_ceil(8));
        let mut weight = Weight::new(spec, codes, Vec::new());
        for row in 0..spec.outputs {
            dense.dequantize_row(row, &mut values);
            let largest = largest_magnitude(&values);
            if !largest.is_finite() {
                bail!(
                    "not-finite",
                    "{module}.weight holds {largest}, so the model's answers would be noise; download it again"
                );
            }
            append(&values, largest, &mut weight);
        }
        Ok(weight)
    })
}

/// NaN if any value is: magnitudes order as their bits do, with NaN above all.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max) as u32)
}

fn to_int8(row: &[f32], largest: f32, weight: &mut Weight) {
    let scale = largest.max(1e-30) / 127.0;
    let factor = 1.0 / scale;
    weight.codes.extend(row.iter().map(|value| (value * factor + (ROUNDER + 128.0)).to_bits() as u8));
    weight.scales.push(scale);
}
