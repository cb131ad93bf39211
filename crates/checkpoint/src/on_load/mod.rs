//! Online quantization: quantizes or casts dense weights as they are loaded.

mod affine;
mod codebook;
mod method;
mod per_channel;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use codebook::{GROUP_SIZE, INT4_LEVELS, to_int4, to_nf4};
pub use method::Quantization;
use ops::{Common, Float, Form, Result, Role, Source, Stored, Weight, WeightSpec, bail};
use per_channel::{to_fp8, to_int8};

use crate::formats::NF4;

/// Adding this to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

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
        let mut stored = self.source.matrix(module, outputs, inputs, role)?;
        // bitsandbytes' levels do not fit 8 bits, and their rounding would add to that of the
        // activations.
        let precise = matches!(role, Role::Sensitive { .. });
        let Form::Dense(stored_float) = stored.spec.form else {
            stored.spec.precise = precise && stored.format.starts_with("bitsandbytes");
            return Ok(stored);
        };
        let per_channel = |form| WeightSpec::quantized(outputs, inputs, form, inputs, Float::F32);
        let per_group =
            |scale| WeightSpec::quantized(outputs, inputs, Form::Codebook, GROUP_SIZE, scale);
        let mut converter = Converter {
            module: module.into(),
            stored,
            levels: [0.0; 16],
        };
        let method = self.quantization.and_then(|method| method.for_role(role));
        Ok(match (method, self.float) {
            (Some(Quantization::Int8), _) => {
                converter.convert("int8 on load", per_channel(Form::symmetric(8)), to_int8)
            }
            (Some(Quantization::Int6), _) => converter.convert_to_affine("int6 on load", 6),
            (Some(Quantization::Int5), _) => converter.convert_to_affine("int5 on load", 5),
            (Some(Quantization::Int3), _) => converter.convert_to_affine("int3 on load", 3),
            (Some(Quantization::Int2), _) => converter.convert_to_affine("int2 on load", 2),
            (Some(Quantization::Fp8), _) => {
                converter.convert("fp8 on load", per_channel(Form::Fp8), to_fp8)
            }
            (Some(Quantization::Int4), _) => {
                converter.levels = INT4_LEVELS.map(|level| f32::from(level) / 126.0);
                converter.convert("int4 on load", per_group(Float::F16), to_int4)
            }
            (Some(Quantization::Nf4), _) => {
                converter.levels = NF4;
                let spec = WeightSpec {
                    precise,
                    ..per_group(Float::F32)
                };
                converter.convert("nf4 on load", spec, to_nf4)
            }
            (None, Some(float)) if float != stored_float => {
                let append = move |row: &[f32], _, weight: &mut Weight| {
                    weight.codes.extend(float.encode_all(row))
                };
                converter.convert(
                    float.name(),
                    WeightSpec::dense(outputs, inputs, float),
                    append,
                )
            }
            (None, _) => converter.stored,
        })
    }
}

struct Converter {
    module: String,
    stored: Stored,
    /// The target's codebook, if it has one.
    levels: [f32; 16],
}

impl Converter {
    fn convert_to_affine(self, format: &'static str, bits: u8) -> Stored {
        let spec = affine::spec(bits, self.stored.spec.outputs, self.stored.spec.inputs);
        self.convert(format, spec, affine::append_row)
    }

    /// `append` adds one row to the weight, given its values and their largest magnitude.
    fn convert(
        self,
        format: &'static str,
        spec: WeightSpec,
        append: impl Fn(&[f32], f32, &mut Weight) + Send + Sync + 'static,
    ) -> Stored {
        let common = Arc::new(Common {
            levels: self.levels,
            ..Common::default()
        });
        Stored::new(format, spec, move |rows, spec| {
            let dense = self.stored.read(rows)?;
            let mut values = vec![0.0; spec.inputs];
            let codes =
                Vec::with_capacity(spec.outputs * spec.inputs * spec.form.bits().div_ceil(8));
            let mut weight = Weight {
                common: common.clone(),
                ..Weight::new(spec, codes, Vec::new())
            };
            for row in 0..spec.outputs {
                dense.dequantize_row(row, &mut values);
                let absmax = abs_max(&values);
                if !absmax.is_finite() {
                    bail!(
                        "not-finite",
                        "{}.weight holds {absmax}, so the model's answers would be noise; \
                         download it again",
                        self.module
                    );
                }
                append(&values, absmax, &mut weight);
            }
            Ok(weight)
        })
    }
}

/// NaN if any value is: magnitudes order as their bits do, with NaN above all.
fn abs_max(values: &[f32]) -> f32 {
    f32::from_bits(
        values
            .iter()
            .map(|value| value.abs().to_bits() as i32)
            .fold(0, i32::max) as u32,
    )
}
