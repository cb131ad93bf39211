//! FP8 (E4M3) weights with per-tensor, per-channel or block scales. compressed-tensors writes the
//! same tensors.

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{QuantizedReader, RowReader, ScaleReader};
use super::{Format, ModuleTensors, QuantScheme, auto_round};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["fp8", "fbgemm_fp8"],
    settings: SETTINGS,
    read,
    declared,
    variant: |_, _| Some(0),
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

const E4M3_NAN: u8 = 0x7f;

fn declared(config: &Config, _module: &str) -> Result<QuantScheme> {
    Ok(QuantScheme::new(
        Form::Fp8,
        config.one_or_many("weight_block_size")?.last().copied(),
        Float::F32,
    ))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    if module.weight_dtype() != Some(Dtype::Float(Float::E4m3)) {
        return Ok(None);
    }
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let scales = ScaleReader::grid(module, scales(module, &codes)?)?
        .without_zeros(module.get("weight_zero_point"));
    QuantizedReader::new(Form::Fp8, self::codes(module, codes)?, scales).into_stored(module, "fp8")
}

pub fn scales(module: &ModuleTensors, codes: &Tensor) -> Result<Tensor> {
    // Despite its name, the "inverse" scale multiplies too.
    let named = |suffix| {
        module
            .checkpoint
            .tensor(&[&codes.name, "_", suffix].concat())
            .cloned()
    };
    let scales = ["scale", "scale_inv"].into_iter().find_map(named);
    scales.ok_or_else(|| module.checkpoint.missing(&format!("{}_scale", codes.name)))
}

pub fn codes(module: &ModuleTensors, tensor: Tensor) -> Result<RowReader<u8>> {
    let tensor = module.expect(
        tensor,
        Dtype::Float(Float::E4m3),
        &[module.outputs, module.inputs],
    )?;
    let inputs = module.inputs;
    Ok(Box::new(move |rows| {
        let codes = tensor.rows(rows, inputs)?;
        // A maximum vectorizes, where a search would not.
        let max_magnitude = codes.iter().fold(0, |max, code| max.max(code & 0x7f));
        if max_magnitude == E4M3_NAN {
            bail!(
                "not-finite",
                "{tensor} holds NaN, so the model's answers would be noise; download or quantize \
                 it again"
            );
        }
        Ok(codes)
    }))
}
