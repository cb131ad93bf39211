//! FP8 (E4M3) weights with per-tensor, per-channel or block scales. compressed-tensors writes the
//! same tensors. A checkpoint that declares FP8 may have its experts in MXFP4 or NVFP4.

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{QuantizedReader, RowReader, ScaleReader};
use super::{Format, ModuleTensors, QuantScheme, auto_round, modelopt, mxfp4, nvfp4};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["fp8", "fbgemm_fp8"],
    settings: SETTINGS,
    read,
    declared,
    variant: |_, module| Some(is_expert(module).into()),
};

pub const SETTINGS: &[Setting] = &[
    Unsupported(
        "weight_scale_semantics",
        "asks for GPTQModel's scales, which divide",
    ),
    OneOf("activation_scheme", "dynamic static"),
    OneOf("fmt format", "e4m3 float8_e4m3fn"),
    OneOf("scale_fmt", "float ue8m0"),
    OneOf("expert_dtype store_dtype", "fp8 fp4 mxfp4"),
    OneOf("routed_experts_quant_method", "mxfp4"),
    OneOf("mxfp4_block_size", "32"),
    OneOf("moe_quant_algo", "NVFP4"),
    Any(
        "weight_block_size activation_scale_ub act_per_tensor weight_per_tensor dequantize \
         modules_to_convert is_checkpoint_fp8_serialized kv_cache_scheme",
    ),
    AllOf(auto_round::RECIPE),
    AllOf(modelopt::SETTINGS),
];

pub const MXFP8: QuantScheme = QuantScheme::new(Form::Fp8, Some(mxfp4::BLOCK), Float::E8m0);

const E4M3_NAN: u8 = 0x7f;

pub fn is_expert(module: &str) -> bool {
    module.contains(".experts.")
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    if is_expert(module) {
        if config.is_on("moe_quant_algo") {
            return Ok(nvfp4::SCHEME);
        }
        for key in ["expert_dtype", "store_dtype", "routed_experts_quant_method"] {
            if config
                .or(key, String::new())?
                .to_lowercase()
                .ends_with("fp4")
            {
                return Ok(mxfp4::SCHEME);
            }
        }
    }
    let block = config.one_or_many("weight_block_size")?.last().copied();
    // With larger blocks, most checkpoints store these powers of two as f32.
    if block == MXFP8.group && config.or("scale_fmt", String::new())? == "ue8m0" {
        return Ok(MXFP8);
    }
    Ok(QuantScheme::new(Form::Fp8, block, Float::F32))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    if module.weight_dtype() != Some(Dtype::Float(Float::E4m3)) {
        return Ok(None);
    }
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let scales = ScaleReader::grid(module, scales(module, &codes)?)?;
    let scales = scales.without_zeros(module.get("weight_zero_point"));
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
    // The shards of a table of n-grams share one.
    let shared = || {
        let (table, _) = module.name.rsplit_once(".shard_")?;
        let scale = module.checkpoint.tensor(&format!("{table}.weight_scale"))?;
        (scale.len() == 1).then(|| scale.clone())
    };
    let own = ["scale", "scale_inv"].into_iter().find_map(named);
    let scales = own.or_else(|| module.get("scale")).or_else(shared);
    scales.ok_or_else(|| module.checkpoint.missing(&format!("{}_scale", codes.name)))
}

pub fn codes(module: &ModuleTensors, tensor: Tensor) -> Result<RowReader<u8>> {
    let tensor = module.expect(
        tensor,
        Dtype::Float(Float::E4m3),
        &[module.outputs, module.inputs],
    )?;
    Ok(checked_rows(tensor))
}

/// The bytes of a matrix's rows, none of which may be NaN.
pub fn checked_rows(tensor: Tensor) -> RowReader<u8> {
    Box::new(move |rows| {
        let codes = tensor.rows(rows, tensor.shape[1])?;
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
    })
}
