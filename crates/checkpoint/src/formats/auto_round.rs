//! Intel's AutoRound. It has no layout of its own: `packing_format` says which other format's
//! reader takes its tensors.

use ops::{Float, Form, Result, bail};
use serde_json::Value;

use super::per_module::{self, ModuleSettings};
use super::{Format, QuantScheme, awq, fp8, gptq, mxfp4, nvfp4};
use crate::Config;
use crate::patterns::short_name;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Sections, Unsupported};

pub const FORMAT: Format = Format {
    methods: &["auto-round", "auto_round", "inc"],
    settings: SETTINGS,
    read: |_| Ok(None),
    declared,
    variant,
};

const SETTINGS: &[Setting] = &[
    OneOf(
        "packing_format",
        "auto auto_round auto_round:auto_gptq auto_round:gptq auto_round:gptqmodel \
         auto_round:auto_awq auto_round:awq auto_round:fp8 auto_round:fp8_static \
         auto_round:fp8_block auto_round:llm_compressor auto_round:fake \
         auto_round:mx_fp auto_round:nv_fp",
    ),
    OneOf("fmt", "e4m3"),
    OneOf("activation_scheme", "dynamic static"),
    Any("weight_block_size desc_act vllm_backend"),
    AllOf(gptq::RECIPE),
    AllOf(RECIPE),
];

/// Keys that AutoRound also leaves in the GPTQ, AWQ and FP8 configs that it writes.
pub const RECIPE: &[Setting] = &[
    AllOf(SCHEME),
    Sections("extra_config", SCHEME),
    Any(
        "amp autoround_version batch_size block_name_to_quantize dataset enable_full_range \
         enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_torch_compile \
         gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_free n_blocks \
         n_samples nblocks nsamples quant_block_list regex_config seqlen supported_types \
         to_quant_block_names train_bs use_quant_input static_attention_dtype \
         static_attention_granularity static_kv_dtype static_kv_granularity",
    ),
];

/// How a model or one module is quantized.
const SCHEME: &[Setting] = &[
    Any(
        "bits group_size sym scale_dtype act_bits act_data_type act_dynamic act_group_size act_sym",
    ),
    OneOf(
        "data_type",
        "int int_sym int_asym fp fp8 nv_fp nv_fp4 mx_fp mx_fp4 mx_fp8 mx_fp4e2m1 mx_fp8e4m3 \
         mx_fp_rceil float fp32 float32 fp16 float16 bf16 bfloat16",
    ),
    Unsupported(
        "rotation_config rotation_configs spinquant_config hadamard_config",
        "rotates activations",
    ),
];

/// Whether `qzeros` holds each zero point minus one, as in GPTQ v1.
pub fn stores_zeros_minus_one(config: &Config) -> Result<bool> {
    if let Some(packing) = config.get::<String>("packing_format")? {
        return Ok(!matches!(
            packing.to_lowercase().as_str(),
            "auto_round" | "auto_round:gptqmodel"
        ));
    }
    // The first releases named the packing in `backend`, which later ones do not read that way.
    let backend = config.or("backend", String::new())?;
    if backend.starts_with("auto_round")
        && (!backend.contains("gptq") || backend.contains("gptqmodel"))
    {
        bail!(
            "unknown-format",
            "config.json has AutoRound's backend {backend:.80?} and no packing_format, so it does \
             not say how zeros are stored; quantize the model again with a current AutoRound"
        );
    }
    Ok(true)
}

fn variant(config: &Config, module: &str) -> Option<usize> {
    let in_blocks = is_in_quantized_blocks(config, module);
    Some(2 * per_module::variant(config, module)? + usize::from(in_blocks))
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let settings = ModuleSettings::of(config, module)?;
    let packing = config.or("packing_format", String::new())?;
    let is_covered = settings.has_overrides() || is_in_quantized_blocks(config, module);
    if !is_covered || packing == "auto_round:fake" || settings.or("bits", 4usize)? >= 16 {
        return Ok(QuantScheme::DENSE);
    }
    match settings.or("data_type", String::new())?.as_str() {
        "nv_fp" | "nv_fp4" => Ok(nvfp4::SCHEME),
        name if name.starts_with("mx_fp") => match settings.or("bits", 4usize)? {
            4 => Ok(mxfp4::SCHEME),
            8 => Ok(fp8::MXFP8),
            _ => Err(settings
                .config_for("bits")
                .invalid("bits", "4 or 8, for an MX type")),
        },
        "fp" | "fp8" => {
            let block = config
                .raw("weight_block_size")
                .and_then(|sizes| sizes[1].as_u64())
                .filter(|&size| size > 0);
            Ok(QuantScheme::new(
                Form::Fp8,
                block.map(|size| size as usize),
                Float::F32,
            ))
        }
        _ if packing.ends_with("awq") => (awq::FORMAT.declared)(config, module),
        _ => (gptq::FORMAT.declared)(config, module),
    }
}

fn is_in_quantized_blocks(config: &Config, module: &str) -> bool {
    let blocks: Vec<&str> = match config.raw("block_name_to_quantize") {
        Some(Value::String(names)) => names.split(',').collect(),
        Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        _ => Vec::new(),
    };
    blocks.is_empty()
        || blocks
            .iter()
            .any(|block| short_name(module).starts_with(short_name(block.trim())))
}
