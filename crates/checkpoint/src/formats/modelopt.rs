//! NVIDIA's Model Optimizer (ModelOpt): FP8, MXFP8, NVFP4, int8 and int4, each with an optional
//! `pre_quant_scale`. MXFP4's reader takes its tensors of that type.

use ops::{Float, Form, Result, Stored};

use super::per_module::{self, ModuleSettings};
use super::quantized::{
    QuantizedReader, RowReader, ScaleGrid, ScaleReader, gather, nibbles, unpacked_integers,
};
use super::{
    Format, ModuleTensors, QuantScheme, compressed_tensors, declared_group_size, fp8, mxfp4, nvfp4,
};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Section, Sections};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &[
        "modelopt",
        "modelopt_fp4",
        "modelopt_int8",
        "modelopt_mixed",
        "modelopt_mxfp8",
    ],
    settings: SETTINGS,
    read,
    declared,
    variant: per_module::variant,
};

pub const SETTINGS: &[Setting] = &[
    AllOf(LAYER),
    Sections("quantized_layers", LAYER),
    Sections("config_groups", compressed_tensors::GROUP),
    // Scales that were measured for a 4-bit cache would make an FP8 cache overflow.
    OneOf("kv_cache_quant_algo", "FP8 INT8"),
    Section(
        "kv_cache_scheme",
        &[
            OneOf("num_bits", "8"),
            AllOf(compressed_tensors::QUANTIZATION_ARGS),
        ],
    ),
    Sections(
        "kv_cache_quantized_layers",
        &[OneOf("quant_algo", "FP8 INT8")],
    ),
    OneOf("kv_cache_schema_version", "1"),
];

const LAYER: &[Setting] = &[
    OneOf(
        "quant_algo",
        "FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO FP8_BLOCK_SCALES W8A16_FP8 NVFP4 NVFP4_AWQ \
         W4A16_NVFP4 W4A8_NVFP4_FP8 W8A16 W8A8_SQ_PER_CHANNEL INT8_PB_WO W4A16_AWQ W4A8_AWQ MXFP8 \
         MXFP4 W4A16_MXFP4 W4A8_MXFP4_FP8 MIXED_PRECISION",
    ),
    Any("group_size pre_quant_scale"),
];

/// A module's `quant_algo`, in capitals.
pub fn algorithm(config: &Config, module: &str) -> Result<String> {
    Ok(ModuleSettings::of(config, module)?
        .or("quant_algo", String::new())?
        .to_uppercase())
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let settings = ModuleSettings::of(config, module)?;
    let group = declared_group_size(settings.config_for("group_size"), "group_size")?;
    let algorithm = algorithm(config, module)?;
    let scheme = match algorithm.as_str() {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "W8A16_FP8" => {
            QuantScheme::new(Form::Fp8, None, Float::F32)
        }
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => {
            QuantScheme::new(Form::Fp8, group.or(Some(128)), Float::F32)
        }
        "NVFP4" | "NVFP4_AWQ" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" => {
            QuantScheme::new(Form::Codebook, group.or(Some(16)), Float::E4m3)
        }
        "W8A16" | "W8A8_SQ_PER_CHANNEL" => QuantScheme::new(Form::symmetric(8), None, Float::F32),
        "INT8_PB_WO" => QuantScheme::new(Form::symmetric(8), group.or(Some(128)), Float::Bf16),
        "W4A16_AWQ" | "W4A8_AWQ" => {
            QuantScheme::new(Form::symmetric(4), group.or(Some(128)), Float::F32)
        }
        "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" => mxfp4::SCHEME,
        "MXFP8" => fp8::MXFP8,
        // Only the cache is quantized, or a model of mixed precision does not list this module.
        _ => QuantScheme::DENSE,
    };
    Ok(QuantScheme {
        input_scaled: algorithm.ends_with("_AWQ") || algorithm == "W8A8_SQ_PER_CHANNEL",
        ..scheme
    })
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    // Its FP8 and int8 tensors look like other formats', so only NVFP4 is detected without the
    // config.
    let is_declared = module.checkpoint.declared.is(&FORMAT);
    let has_wide_scales = module
        .dtype("weight_scale")
        .is_some_and(|dtype| dtype.bytes() > 1);
    let (mut quantized, format) = match module.weight_dtype() {
        Some(Dtype::U8) if is_declared && has_wide_scales => (read_int4(module)?, "modelopt int4"),
        Some(Dtype::U8) if module.get("weight_scale_2").is_some() || is_declared => {
            (read_nvfp4(module)?, "modelopt nvfp4")
        }
        Some(Dtype::Float(Float::E4m3)) if is_declared => (read_fp8(module)?, "fp8"),
        Some(Dtype::I8) if is_declared => (read_int8(module)?, "modelopt int8"),
        _ => return Ok(None),
    };
    if let Some(factors) = module.get("pre_quant_scale") {
        factors.float()?;
        let factors = factors.with_shape(&[module.inputs])?;
        quantized.input_scale = Some(Box::new(move || factors.floats(0..factors.len())));
    }
    quantized.into_stored(module, format)
}

fn read_nvfp4(module: &ModuleTensors) -> Result<QuantizedReader> {
    let scales = module.require("weight_scale")?;
    if scales.dtype != Dtype::Float(Float::E4m3) {
        return Err(module.unknown());
    }
    let global = nvfp4::GlobalScale::Factor(module.require("weight_scale_2")?);
    let codes = nibbles(module, module.require("weight")?)?;
    nvfp4::quantized(codes, ScaleReader::grid(module, scales)?, Some(global))
}

/// Each byte has the signed codes of two neighbouring outputs.
fn read_int4(module: &ModuleTensors) -> Result<QuantizedReader> {
    let inputs = module.inputs;
    let pairs = module.require("weight")?;
    let pairs = pairs.with_shape(&[module.outputs.div_ceil(2), inputs])?;
    let codes: RowReader<u8> = Box::new(move |rows| {
        let first = rows.start / 2;
        let bytes = pairs.rows(&(first..rows.end.div_ceil(2)), inputs)?;
        Ok(gather(rows, inputs, |row, input| {
            (bytes[(row / 2 - first) * inputs + input] >> (row % 2 * 4) & 15) ^ 8
        }))
    });
    // W4A8's kernels divide the other scales by this one, and multiply by it again.
    module.skip(&["weight_scale_2"]);
    let scales = ScaleReader::grid(module, module.require("weight_scale")?)?;
    Ok(QuantizedReader::integers(4, codes, scales, None))
}

fn read_fp8(module: &ModuleTensors) -> Result<QuantizedReader> {
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let scales = fp8::scales(module, &codes)?;
    let scales = match scales.shape[..] {
        [_, 1, columns, 1] => square_blocks(module, scales, columns)?,
        _ => ScaleReader::grid(module, scales)?,
    };
    Ok(QuantizedReader::new(
        Form::Fp8,
        fp8::codes(module, codes)?,
        scales,
    ))
}

fn square_blocks(module: &ModuleTensors, scales: Tensor, columns: usize) -> Result<ScaleReader> {
    let size = module.group_size(&scales, columns)?;
    let expected = [module.outputs.div_ceil(size), 1, columns, 1];
    let grid = ScaleGrid::of_blocks(module, &scales, size, size)
        .ok_or_else(|| super::misshapen(&scales, &expected))?;
    ScaleReader::on(grid, scales)
}

fn read_int8(module: &ModuleTensors) -> Result<QuantizedReader> {
    let codes = module
        .require("weight")?
        .with_shape(&[module.outputs, module.inputs])?;
    let scales = module.require("weight_scale")?;
    unpacked_integers(ScaleGrid::of(module, &scales)?, codes, scales, None, 128, 8)
}
