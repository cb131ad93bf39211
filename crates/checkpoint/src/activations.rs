//! Simulates the activation quantization that a checkpoint declares, such as W8A8.

use std::sync::Arc;

use ops::{
    ActivationQuant, Error, Float, Form, Levels, Result, Role, Scaling, Source, Stored, bail, error,
};
use serde_json::Value;

use crate::formats::{
    Format, ModuleSettings, ModuleTensors, NumberType, QuantizationArgs, config_group,
    declared_format, modelopt_algorithm, quark_layer_config,
};
use crate::tensor::Dtype;
use crate::{Checkpoint, Config};

/// A checkpoint as other engines run it: weights dequantized to bf16, and activations quantized as
/// declared.
pub struct AsDeclared<'a>(pub &'a Checkpoint);

impl Source for AsDeclared<'_> {
    fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.0.vector(name, len)
    }

    fn matrix(&self, name: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        let stored = self.0.matrix(name, outputs, inputs, role)?;
        if matches!(stored.spec.form, Form::Dense(_)) {
            return Ok(stored);
        }
        let mut rounding = rounding(&ModuleTensors::new(self.0, name, outputs, inputs, role))?;
        if stored.spec.input_scaled
            && let Some(rounding) = &mut rounding
        {
            rounding.input_scale = stored.read(0..1)?.common.input_scale.clone();
        }
        let mut dequantized = Stored::dense([outputs, inputs], Float::Bf16, move |rows| {
            stored.rows(rows).values()
        });
        dequantized.rounding = rounding.map(Arc::new);
        Ok(dequantized)
    }
}

fn rounding(module: &ModuleTensors) -> Result<Option<ActivationQuant>> {
    let config = &module.checkpoint.declared.config;
    match declared_format(config).map(Format::name) {
        Some("compressed-tensors") => {
            let group = config_group(config, module.name)?.unwrap_or_default();
            match group.section("input_activations")? {
                Some(inputs) => compressed_tensors(module, &inputs).map(Some),
                None => Ok(None),
            }
        }
        Some("w4afp8") if module.weight_dtype() == Some(Dtype::I8) => {
            Ok(Some(ActivationQuant::per_token(Levels::Fp8)))
        }
        Some("fp8" | "w4afp8") => fp8(module, config).map(Some),
        Some("quark") => quark(module, &quark_layer_config(config, module.name)?),
        Some("bitsandbytes") if config.or("load_in_8bit", false)? => {
            let threshold = config.or("llm_int8_threshold", 6.0f64)? as f32;
            Ok(Some(ActivationQuant {
                outliers: (threshold > 0.0).then_some(threshold),
                ..ActivationQuant::per_token(Levels::INT8)
            }))
        }
        Some("torchao") => torchao(module, config.raw("quant_type").unwrap_or(&Value::Null)),
        Some("modelopt") => modelopt(module, &modelopt_algorithm(config, module.name)?),
        Some("auto-round")
            if ModuleSettings::of(config, module.name)?.or("act_bits", 16usize)? < 16 =>
        {
            Err(not_simulated("AutoRound's act_bits"))
        }
        _ => Ok(None),
    }
}

fn not_simulated(setting: &str) -> Error {
    error!(
        "unknown-format",
        "config.json has {setting}, and that rounding is not simulated; pass --activations served"
    )
}

fn quark(module: &ModuleTensors, layer: &Config) -> Result<Option<ActivationQuant>> {
    let Some(inputs) = layer.raw("input_tensors") else {
        return Ok(None);
    };
    if inputs["dtype"] != "fp8_e4m3" || inputs["qscheme"] == "per_group" {
        return Err(not_simulated("activations in groups, or not in FP8"));
    }
    let mut rounding = ActivationQuant::per_token(Levels::Fp8);
    if inputs["is_dynamic"] != true {
        rounding.scaling = static_scaling(module, &["input_scale"], "input_zero_point")?;
    }
    Ok(Some(rounding))
}

fn fp8(module: &ModuleTensors, config: &Config) -> Result<ActivationQuant> {
    let mut rounding = ActivationQuant::per_token(Levels::Fp8);
    if config.or("activation_scheme", String::new())? == "static" {
        rounding.scaling = static_scaling(
            module,
            &["input_scale", "activation_scale"],
            "input_zero_point",
        )?;
    } else {
        rounding.scaling = Scaling::Measured;
        rounding.group = config.one_or_many("weight_block_size")?.last().copied();
    }
    Ok(rounding)
}

fn modelopt(module: &ModuleTensors, algorithm: &str) -> Result<Option<ActivationQuant>> {
    let with_static_scale = |levels| -> Result<ActivationQuant> {
        Ok(ActivationQuant {
            scaling: static_scaling(module, &["input_scale"], "input_zero_point")?,
            ..ActivationQuant::per_token(levels)
        })
    };
    Ok(match algorithm {
        "FP8" | "W4A8_AWQ" | "W4A8_MXFP4_FP8" | "W4A8_NVFP4_FP8" => {
            Some(with_static_scale(Levels::Fp8)?)
        }
        "MXFP4" | "MXFP8" => return Err(not_simulated("MX activations")),
        "W8A8_SQ_PER_CHANNEL" => Some(with_static_scale(Levels::INT8)?),
        "FP8_PER_CHANNEL_PER_TOKEN" => Some(ActivationQuant::per_token(Levels::Fp8)),
        "NVFP4" | "NVFP4_AWQ" => {
            let scaling = Scaling::InFp8(scalar_scale(module, &["input_scale"])?.recip());
            Some(ActivationQuant {
                scaling,
                group: Some(16),
                ..ActivationQuant::per_token(Levels::Fp4)
            })
        }
        _ => None,
    })
}

fn compressed_tensors(module: &ModuleTensors, inputs: &Config) -> Result<ActivationQuant> {
    let args: QuantizationArgs = inputs.deserialize()?;
    if args.is_mx() {
        return Err(not_simulated("MX activations"));
    }
    let levels = match (args.num_bits, args.number_type()) {
        (8, NumberType::Float) => Levels::Fp8,
        (4, NumberType::Float) => Levels::Fp4,
        (bits @ 2..=8, NumberType::Int) => Levels::Integers {
            bits: bits as u8,
            symmetric: args.symmetric,
        },
        _ => return Err(inputs.invalid("num_bits", "4 or 8, unless --activations is served")),
    };
    let scaling = match inputs.raw("dynamic") {
        Some(Value::Bool(true)) => Scaling::Measured,
        Some(Value::String(_)) => Scaling::InFp8(scalar_scale(module, &["input_global_scale"])?),
        _ => static_scaling(module, &["input_scale"], "input_zero_point")?,
    };
    Ok(ActivationQuant {
        scaling,
        group: args.group_size(),
        ..ActivationQuant::per_token(levels)
    })
}

fn torchao(module: &ModuleTensors, recipes: &Value) -> Result<Option<ActivationQuant>> {
    let recipe = recipes.get("default").unwrap_or(recipes);
    // SmoothQuant and AWQ wrap the recipe that says how numbers are stored.
    let recipe = recipe["_data"].get("base_config").unwrap_or(recipe);
    let name = recipe["_type"]
        .as_str()
        .or(recipe.as_str())
        .unwrap_or_default()
        .to_lowercase()
        .replace('_', "");
    let mapping = recipe["_data"]["act_mapping_type"]["_data"].as_str();
    if name.contains("weightonly") {
        return Ok(None);
    }
    let levels = if name.starts_with("float8") {
        Levels::Fp8
    } else if name.starts_with("int8") {
        Levels::Integers {
            bits: 8,
            symmetric: mapping != Some("ASYMMETRIC"),
        }
    } else {
        bail!(
            "unknown-format",
            "config.json does not say how torchao rounds this model's activations; pass \
             --activations served"
        );
    };
    let scaling = if name.contains("static") {
        static_scaling(
            module,
            &["_weight_act_quant_scale", "_weight_scale"],
            "_weight_act_quant_zero_point",
        )?
    } else {
        Scaling::Measured
    };
    Ok(Some(ActivationQuant {
        scaling,
        ..ActivationQuant::per_token(levels)
    }))
}

fn static_scaling(
    module: &ModuleTensors,
    scale_names: &[&str],
    zero_name: &str,
) -> Result<Scaling> {
    let zero = match module.get(zero_name) {
        Some(tensor) if tensor.len() == 1 => tensor.integers(0..1)?[0] as f32,
        _ => 0.0,
    };
    Ok(Scaling::Fixed {
        scale: scalar_scale(module, scale_names)?,
        zero,
    })
}

/// Reads the first of these tensors that the module has. It must be one positive number.
fn scalar_scale(module: &ModuleTensors, names: &[&str]) -> Result<f32> {
    if let Some(tensor) = names.iter().find_map(|name| module.get(name))
        && tensor.len() == 1
    {
        let scale = tensor.floats(0..1)?[0];
        if scale > 0.0 {
            return Ok(scale);
        }
    }
    bail!(
        "bad-tensor",
        "config.json declares static activation scales, but {}.{} is not one positive number; \
         quantize the model again, or pass --activations served",
        module.name,
        names[0]
    )
}
