//! FP8 weights, with a scale for the tensor, for each row or for each block. compressed-tensors
//! writes the same.

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{Quantized, Rows, Scales};
use super::{Format, Module, Scheme, auto_round};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["fp8", "fbgemm_fp8"],
    settings: SETTINGS,
    read,
    declared,
};

const SETTINGS: &[Setting] = &[
    Unsupported(
        "weight_scale_semantics",
        "asks for GPTQModel's scales, which divide",
    ),
    OneOf("activation_scheme", "dynamic static"),
    OneOf("fmt format", "e4m3 float8_e4m3fn"),
    OneOf("scale_fmt", "float ue8m0"),
    OneOf("expert_dtype store_dtype", "fp8"),
    Any(
        "weight_block_size activation_scale_ub act_per_tensor weight_per_tensor dequantize \
         modules_to_convert is_checkpoint_fp8_serialized kv_cache_scheme",
    ),
    AllOf(auto_round::RECIPE),
];

fn declared(config: &Config, _module: &str) -> Result<Scheme> {
    Ok(Scheme::new(
        Form::Fp8,
        config.one_or_many("weight_block_size")?.last().copied(),
        Float::F32,
    ))
}

fn read(module: &Module) -> Result<Option<Stored>> {
    if module.weight_dtype() != Some(Dtype::Float(Float::E4m3)) {
        return Ok(None);
    }
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let scales = Scales::grid(module, scales(module, &codes)?)?
        .without_zeros(module.get("weight_zero_point"));
    Quantized::new(Form::Fp8, self::codes(module, codes)?, scales).into_stored(module, "fp8")
}

pub fn scales(module: &Module, codes: &Tensor) -> Result<Tensor> {
    // Despite its name, the "inverse" scale multiplies too.
    let named = |suffix| {
        module
            .checkpoint
            .tensor(&format!("{}_{suffix}", codes.name))
            .cloned()
    };
    let scales = ["scale", "scale_inv"].into_iter().find_map(named);
    scales.ok_or_else(|| module.checkpoint.missing(&format!("{}_scale", codes.name)))
}

pub fn codes(module: &Module, tensor: Tensor) -> Result<Rows<u8>> {
    let tensor = module.expect(
        tensor,
        Dtype::Float(Float::E4m3),
        &[module.outputs, module.inputs],
    )?;
    let inputs = module.inputs;
    Ok(Box::new(move |rows| {
        let codes = tensor.rows(rows, inputs)?;
        if codes
            .iter()
            .fold(0, |largest, code| largest.max(code & 0x7f))
            == 0x7f
        {
            bail!(
                "not-finite",
                "{tensor} holds NaN, so the model's answers would be noise; download or quantize \
                 it again"
            );
        }
        Ok(codes)
    }))
}
