//! FP8 weights, with a scale for the tensor, for each row or for each block. compressed-tensors writes the same.

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{Quantized, Rows, Scales};
use super::{Format, Module, Scheme};
use crate::Config;
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format { methods: &["fp8", "fbgemm_fp8"], read, declared };

fn declared(config: &Config, _module: &str) -> Result<Scheme> {
    Ok(Scheme::new(Form::Fp8, config.one_or_many("weight_block_size")?.last().copied(), Float::F32))
}

fn read(module: &Module) -> Result<Option<Stored>> {
    let Some(codes) = module.weight().filter(|codes| codes.dtype == Dtype::Float(Float::E4m3)) else {
        return Ok(None);
    };
    // Despite its name, the "inverse" scale multiplies too.
    let named = |suffix| module.checkpoint.tensor(&format!("{}_{suffix}", codes.name)).cloned();
    let scales = ["scale", "scale_inv"].into_iter().find_map(named);
    let scales = scales.ok_or_else(|| module.checkpoint.missing(&format!("{}_scale", codes.name)))?;
    module.skip(&[
        "input_scale",
        "input_scale_ub",
        "input_zero_point",
        "weight_zero_point",
        "activation_scale",
        "output_scale",
    ]);
    Quantized::new(Form::Fp8, self::codes(module, codes)?, Scales::grid(module, scales)?).into_stored(module, "fp8")
}

pub fn codes(module: &Module, tensor: Tensor) -> Result<Rows<u8>> {
    let (tensor, inputs) =
        (module.expect(tensor, Dtype::Float(Float::E4m3), &[module.outputs, module.inputs])?, module.inputs);
    Ok(Box::new(move |rows| {
        let codes = tensor.rows(rows, inputs)?;
        if codes.iter().fold(0, |largest, code| largest.max(code & 0x7f)) == 0x7f {
            bail!(
                "not-finite",
                "{tensor} holds NaN, so the model's answers would be noise; download or quantize it again"
            );
        }
        Ok(codes)
    }))
}
