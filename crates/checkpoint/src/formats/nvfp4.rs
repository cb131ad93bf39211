//! NVFP4: FP4 codes, an FP8 scale for each block of them, and one more scale for the whole weight.

use ops::{E2M1, Form, Result, bail};

use super::ModuleTensors;
use super::quantized::{QuantizedReader, ScaleReader, packed_rows};
use crate::tensor::Tensor;

pub enum GlobalScale {
    /// ModelOpt's `weight_scale_2`.
    Factor(Tensor),
    /// compressed-tensors' `weight_global_scale`.
    Divisor(Tensor),
}

pub fn quantized(
    module: &ModuleTensors,
    codes: Tensor,
    scales: ScaleReader,
    global: GlobalScale,
) -> Result<QuantizedReader> {
    let codes = packed_rows(
        codes.with_shape(&[module.outputs, module.inputs.div_ceil(2)])?,
        4,
        module.inputs,
    );
    let divides = matches!(global, GlobalScale::Divisor(_));
    let (GlobalScale::Factor(tensor) | GlobalScale::Divisor(tensor)) = global;
    let tensor = tensor.with_shape(&[1])?;
    let levels = move || {
        let stored = tensor.floats(0..1)?[0];
        let factor = if divides { stored.recip() } else { stored };
        if !(6.0 * factor).is_finite() {
            bail!(
                "not-finite",
                "{tensor} is {stored}, so the weights would not be finite; quantize the model \
                 again"
            );
        }
        Ok(std::array::from_fn(|code| {
            E2M1[code % 8] * if code < 8 { factor } else { -factor }
        }))
    };
    Ok(QuantizedReader {
        levels: Some(Box::new(levels)),
        ..QuantizedReader::new(Form::Codebook, codes, scales)
    })
}
