//! FP8 (E4M3) weights with per-tensor, per-channel or block scales. compressed-tensors writes the
//! same tensors. A checkpoint that declares FP8 may have its experts in MXFP4 or NVFP4.

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{QuantizedReader, RowReader, ScaleGrid, ScaleReader};
use super::{Format, ModuleTensors, QuantScheme, auto_round, modelopt, mxfp4};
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

const SETTINGS: &[Setting] = &[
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

const E4M3_NAN: u8 = 0x7f;

fn is_expert(module: &str) -> bool {
    module.contains(".experts.")
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    if is_expert(module) {
        if config.is_on("moe_quant_algo") {
            return Ok(QuantScheme::new(Form::Codebook, Some(16), Float::E4m3));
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
    let scales = scales(module, &codes)?;
    let grid = ScaleGrid::of(module, &scales)?;
    let scales = match scales.dtype {
        Dtype::U8 => ScaleReader::from_exponents(grid, scales),
        _ => ScaleReader::on(grid, scales)?,
    };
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
