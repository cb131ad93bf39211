//! W4AFP8, as SGLang reads it: FP8, but with routed experts in signed 4-bit integers.

use ops::{Float, Form, Result, Stored};

use super::quantized::{QuantizedReader, ScaleReader, signed_nibbles};
use super::{Format, ModuleTensors, QuantScheme, declared_group_size, fp8};
use crate::Config;
use crate::settings::Setting::{AllOf, OneOf};
use crate::tensor::Dtype;

pub const FORMAT: Format = Format {
    methods: &["w4afp8"],
    settings: &[
        OneOf(
            "linear_activation_scheme moe_activation_scheme",
            "dynamic static",
        ),
        AllOf(fp8::SETTINGS),
    ],
    read,
    declared,
    variant: |_, module| Some(fp8::is_expert(module).into()),
};

const BLOCK: usize = 128;

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    if fp8::is_expert(module) {
        let group = declared_group_size(config, "group_size")?.unwrap_or(BLOCK);
        return Ok(QuantScheme::new(
            Form::symmetric(4),
            Some(group),
            Float::Bf16,
        ));
    }
    let block = config.one_or_many("weight_block_size")?.pop();
    Ok(QuantScheme::new(
        Form::Fp8,
        block.or(Some(BLOCK)),
        Float::F32,
    ))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    // Other exporters give FP4 codes the same names.
    if !module.checkpoint.declared.is(&FORMAT) || module.weight_dtype() != Some(Dtype::I8) {
        return Ok(None);
    }
    let codes = signed_nibbles(module, module.require("weight")?)?;
    let scales = ScaleReader::grid(module, module.require("weight_scale_inv")?)?;
    QuantizedReader::integers(4, codes, scales, None).into_stored(module, "w4afp8")
}
