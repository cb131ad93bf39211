//! How a checkpoint declares that its activations are rounded, and weights that run that way.

use std::sync::Arc;

use ops::{Float, Form, Levels, Result, Role, Rounding, Scaling, Source, Stored, bail};
use serde_json::Value;

use crate::formats::{Module, ModuleSettings, config_group, declared_format, modelopt_algorithm};
use crate::{Checkpoint, Config};

/// A checkpoint as other engines run it: quantized weights widened to 16 bits, on inputs that are
/// rounded as declared.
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
        let mut rounding = rounding(&Module {
            checkpoint: self.0,
            name,
            outputs,
            inputs,
            role,
        })?;
        if let Some(rounding) = rounding.as_mut().filter(|_| stored.spec.input_scaled) {
            rounding.input_scale = stored.read(0..1)?.common.input_scale.clone();
        }
        let mut widened = Stored::dense([outputs, inputs], Float::Bf16, move |rows| {
            stored.rows(rows).values()
        });
        widened.rounding = rounding.map(Arc::new);
        Ok(widened)
    }
}

fn rounding(module: &Module) -> Result<Option<Rounding>> {
    let config = &module.checkpoint.quantization;
    match declared_format(config).map(|format| format.methods[0]) {
        Some("compressed-tensors") => {
            let inputs = config_group(config, module.name)?
                .unwrap_or_default()
                .section("input_activations")?;
            inputs
                .map(|inputs| compressed_tensors(module, &inputs))
                .transpose()
        }
        Some("fp8") => {
            let (scaling, group) = match config.or("activation_scheme", String::new())? == "static"
            {
                true => (
                    fixed(
                        module,
                        &["input_scale", "activation_scale"],
                        "input_zero_point",
                    )?,
                    None,
                ),
                false => (
                    Scaling::Measured,
                    config.one_or_many("weight_block_size")?.last().copied(),
                ),
            };
            Ok(Some(Rounding {
                scaling,
                group,
                ..Rounding::per_token(Levels::Fp8)
            }))
        }
        Some("bitsandbytes") if config.or("load_in_8bit", false)? => {
            let outliers = Some(config.or("llm_int8_threshold", 6.0)? as f32)
                .filter(|&threshold| threshold > 0.0);
            Ok(Some(Rounding {
                outliers,
                ..Rounding::per_token(Levels::INT8)
            }))
        }
        Some("torchao") => torchao(module, config.raw("quant_type").unwrap_or(&Value::Null)),
        Some("modelopt") => modelopt(module, &modelopt_algorithm(config, module.name)?),
        Some("auto-round")
            if ModuleSettings::of(config, module.name)?.or("act_bits", 16usize)? < 16 =>
        {
            bail!(
                "unknown-format",
                "config.json has AutoRound's act_bits, and that rounding is not simulated; pass \
                 --activations served"
            )
        }
        _ => Ok(None),
    }
}

fn modelopt(module: &Module, algorithm: &str) -> Result<Option<Rounding>> {
    let with_fixed_scale = |levels| -> Result<Rounding> {
        Ok(Rounding {
            scaling: fixed(module, &["input_scale"], "input_zero_point")?,
            ..Rounding::per_token(levels)
        })
    };
    Ok(match algorithm {
        "FP8" | "W4A8_NVFP4_FP8" => Some(with_fixed_scale(Levels::Fp8)?),
        "W8A8_SQ_PER_CHANNEL" => Some(with_fixed_scale(Levels::INT8)?),
        "FP8_PER_CHANNEL_PER_TOKEN" => Some(Rounding::per_token(Levels::Fp8)),
        "NVFP4" | "NVFP4_AWQ" => {
            let scaling = Scaling::InFp8(number(module, &["input_scale"])?.recip());
            Some(Rounding {
                scaling,
                group: Some(16),
                ..Rounding::per_token(Levels::Fp4)
            })
        }
        _ => None,
    })
}

fn compressed_tensors(module: &Module, inputs: &Config) -> Result<Rounding> {
    let levels = match (
        inputs.or("num_bits", 8usize)?,
        inputs.or("type", String::new())? == "float",
    ) {
        (8, true) => Levels::Fp8,
        (4, true) => Levels::Fp4,
        (bits @ 2..=8, false) => Levels::Integers {
            bits: bits as u8,
            symmetric: inputs.or("symmetric", true)?,
        },
        _ => return Err(inputs.invalid("num_bits", "4 or 8, unless --activations is served")),
    };
    let scaling = match inputs.raw("dynamic") {
        Some(Value::Bool(true)) => Scaling::Measured,
        Some(Value::String(_)) => Scaling::InFp8(number(module, &["input_global_scale"])?),
        _ => fixed(module, &["input_scale"], "input_zero_point")?,
    };
    let group = inputs
        .get::<i64>("group_size")?
        .filter(|&size| size > 0)
        .map(|size| size as usize);
    Ok(Rounding {
        scaling,
        group,
        ..Rounding::per_token(levels)
    })
}

fn torchao(module: &Module, recipes: &Value) -> Result<Option<Rounding>> {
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
    let levels = match () {
        () if name.contains("weightonly") => return Ok(None),
        () if name.starts_with("float8") => Levels::Fp8,
        () if name.starts_with("int8") => Levels::Integers {
            bits: 8,
            symmetric: mapping != Some("ASYMMETRIC"),
        },
        () => bail!(
            "unknown-format",
            "config.json does not say how torchao rounds this model's activations; pass \
             --activations served"
        ),
    };
    let scaling = match name.contains("static") {
        true => fixed(
            module,
            &["_weight_act_quant_scale", "_weight_scale"],
            "_weight_act_quant_zero_point",
        )?,
        false => Scaling::Measured,
    };
    Ok(Some(Rounding {
        scaling,
        ..Rounding::per_token(levels)
    }))
}

fn fixed(module: &Module, scale: &[&str], zero: &str) -> Result<Scaling> {
    let zero = module
        .get(zero)
        .filter(|zero| zero.len() == 1)
        .map(|zero| zero.integers(0..1))
        .transpose()?;
    Ok(Scaling::Fixed {
        scale: number(module, scale)?,
        zero: zero.map_or(0.0, |zero| zero[0] as f32),
    })
}

/// The one positive number in the first of these tensors that the module has.
fn number(module: &Module, suffixes: &[&str]) -> Result<f32> {
    let tensor = suffixes
        .iter()
        .find_map(|suffix| module.get(suffix))
        .filter(|tensor| tensor.len() == 1);
    match tensor
        .map(|tensor| tensor.floats(0..1))
        .transpose()?
        .as_deref()
    {
        Some(&[number]) if number > 0.0 => Ok(number),
        _ => bail!(
            "bad-tensor",
            "config.json declares static activation scales, but {}.{} is not one positive number; \
             quantize the model again, or pass --activations served",
            module.name,
            suffixes[0]
        ),
    }
}
