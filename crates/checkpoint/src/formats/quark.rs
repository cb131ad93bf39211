//! AMD's Quark, for MXFP4 and FP8. It has no layout of its own: those formats' readers take its
//! tensors.

use ops::{Float, Form, Result};
use serde_json::Value;

use super::{Format, QuantScheme, declared_group_size, fp8, mxfp4};
use crate::Config;
use crate::patterns::matches_module;
use crate::settings::Setting::{self, Any, OneOf, Section, Sections};

pub const FORMAT: Format = Format {
    methods: &["quark"],
    settings: SETTINGS,
    read: |_| Ok(None),
    declared,
    variant: |config, module| Some(own_layer(config, module).map_or(0, |(index, _)| index + 1)),
};

const SETTINGS: &[Setting] = &[
    Section("global_quant_config", LAYER),
    Sections("layer_quant_config layer_type_quant_config", LAYER),
    Section(
        "export",
        &[
            OneOf("weight_format", "real_quantized"),
            // Only integers are reordered.
            Any("pack_method kv_cache_group min_kv_scale weight_merge_groups"),
        ],
    ),
    // These leave nothing to do at run time, as a rotation may.
    OneOf(
        "algo_config",
        "awq gptq gptaq qronos smooth autosmoothquant",
    ),
    Any("kv_cache_quant_config kv_cache_post_rope quant_mode softmax_quant_spec version"),
];

const LAYER: &[Setting] = &[
    Section(
        "weight",
        &[
            OneOf("dtype", "fp4 fp8_e4m3"),
            OneOf("qscheme", "per_tensor per_channel per_group per_block"),
            OneOf("scale_format", "e8m0 float32"),
            Any(
                "block_size ch_axis enable_buffer_reuse group_size is_dynamic max_input_numel \
                 observer_cls round_method scale_calculation_mode scale_type symmetric \
                 zero_point_type",
            ),
        ],
    ),
    Any("input_tensors output_tensors target_device"),
];

/// Leaves only the name of each calibration algorithm.
pub fn normalize(config: &mut Config) {
    if let Some(algorithms) = config.raw("algo_config") {
        let algorithms = algorithms
            .as_array()
            .map_or(std::slice::from_ref(algorithms), Vec::as_slice);
        let names = algorithms.iter().map(|algorithm| algorithm["name"].clone());
        config.set("algo_config", names.collect());
    }
}

/// The first entry of `layer_quant_config` that names the module, and its position.
fn own_layer<'a>(config: &'a Config, module: &str) -> Option<(usize, &'a Value)> {
    let layers = config.entries().get("layer_quant_config")?.as_object()?;
    let mut layers = layers.iter().enumerate();
    let (index, (_, layer)) = layers.find(|(_, (pattern, _))| matches_module(pattern, module))?;
    Some((index, layer))
}

/// How a module's weight and activations are quantized.
pub fn layer_config(config: &Config, module: &str) -> Result<Config> {
    let of_linear = || config.raw("layer_type_quant_config")?.get("Linear");
    match own_layer(config, module)
        .map(|(_, layer)| layer)
        .or_else(of_linear)
    {
        Some(layer) => Config::new(
            &format!("the quantization config, for {module}"),
            layer.clone(),
        ),
        None => Ok(config.section("global_quant_config")?.unwrap_or_default()),
    }
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let Some(weight) = layer_config(config, module)?.section("weight")? else {
        return Ok(QuantScheme::DENSE);
    };
    if weight.or("dtype", String::new())? == "fp4" {
        return Ok(mxfp4::SCHEME);
    }
    let block = weight.one_or_many("block_size")?.pop();
    let group = declared_group_size(&weight, "group_size")?.or(block);
    if group == fp8::MXFP8.group {
        return Ok(fp8::MXFP8);
    }
    Ok(QuantScheme::new(Form::Fp8, group, Float::F32))
}
