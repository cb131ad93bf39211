//! compressed-tensors, as llm-compressor writes it: plain int8, packed integers and NVFP4.

use ops::{Float, Form, Result, Stored};
use serde::Deserialize;
use serde_json::Value;

use super::quantized::{
    QuantizedReader, RowReader, ScaleGrid, ScaleReader, gather, packed_rows, shifted,
    unpacked_integers, words,
};
use super::{Format, ModuleTensors, QuantScheme, nvfp4, positive_size};
use crate::Config;
use crate::patterns::matches_module;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Section, Sections, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["compressed-tensors", "compressed_tensors"],
    settings: SETTINGS,
    read,
    declared,
    variant,
};

const SETTINGS: &[Setting] = &[
    LAYOUT,
    Sections("config_groups", GROUP),
    Section(
        "kv_cache_scheme attention_input_activations",
        QUANTIZATION_ARGS,
    ),
    // Dense weights may have zeros anywhere.
    Section(
        "sparsity_config",
        &[
            OneOf("format", "dense"),
            Any("global_sparsity ignore registry_requires_subclass sparsity_structure targets"),
        ],
    ),
    OneOf(
        "quantization_status",
        "initialized calibration frozen compressed decompressed",
    ),
    Any("version global_compression_ratio run_compressed dequantize use_optimized_inference"),
    Unsupported("transform_config", "rotates activations"),
    Unsupported(
        "moe_sparsity_config",
        "stands in for experts that were removed",
    ),
];

const LAYOUT: Setting = OneOf(
    "format",
    "dense fakequant int-quantized float-quantized naive-quantized pack-quantized \
     nvfp4-pack-quantized mixed-precision",
);

/// An entry of `config_groups`.
pub const GROUP: &[Setting] = &[
    LAYOUT,
    Any("targets"),
    Section(
        "weights",
        &[OneOf("num_bits", "4 8"), AllOf(QUANTIZATION_ARGS)],
    ),
    Section("input_activations output_activations", QUANTIZATION_ARGS),
];

/// All keys of [`QuantizationArgs`].
pub const QUANTIZATION_ARGS: &[Setting] = &[
    OneOf("type", "int float"),
    OneOf(
        "strategy",
        "tensor channel group block token tensor_group attn_head",
    ),
    OneOf("actorder", "weight static group dynamic true"),
    OneOf("dynamic", "true local"),
    Any(
        "num_bits symmetric group_size block_structure scale_dtype zp_dtype observer \
         observer_kwargs",
    ),
];

/// How weights or activations are quantized.
#[derive(Deserialize)]
#[serde(default)]
pub struct QuantizationArgs {
    pub num_bits: usize,
    r#type: String,
    pub symmetric: bool,
    group_size: i64,
}

pub enum NumberType {
    Int,
    Float,
}

impl Default for QuantizationArgs {
    fn default() -> Self {
        Self {
            num_bits: 8,
            r#type: "int".into(),
            symmetric: true,
            group_size: -1,
        }
    }
}

impl QuantizationArgs {
    pub fn number_type(&self) -> NumberType {
        if self.r#type == "float" {
            NumberType::Float
        } else {
            NumberType::Int
        }
    }

    pub fn group_size(&self) -> Option<usize> {
        positive_size(self.group_size)
    }
}

/// The entry of `config_groups` that covers a module.
pub fn config_group(config: &Config, module: &str) -> Result<Option<Config>> {
    let groups = config.section("config_groups")?.unwrap_or_default();
    for name in groups.entries().keys() {
        let group = groups.section(name)?.unwrap_or_default();
        group.one_or_many::<String>("targets")?;
    }
    let position = group_position(config, module);
    match position.and_then(|position| groups.entries().keys().nth(position)) {
        Some(name) => groups.section(name),
        None => Ok(None),
    }
}

fn group_position(config: &Config, module: &str) -> Option<usize> {
    let groups = config.entries().get("config_groups")?.as_object()?;
    let mut chosen = None;
    for (position, group) in groups.values().enumerate() {
        let targets = match &group["targets"] {
            Value::Array(targets) => targets.as_slice(),
            target => std::slice::from_ref(target),
        };
        let mut targets = targets.iter().filter_map(Value::as_str);
        // A match by name takes precedence over a match by class.
        if targets
            .any(|target| chosen.is_none() && target == "Linear" || matches_module(target, module))
        {
            chosen = Some(position);
        }
    }
    chosen
}

fn variant(config: &Config, module: &str) -> Option<usize> {
    Some(group_position(config, module).map_or(0, |position| position + 1))
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let Some(weights) = config_group(config, module)?
        .unwrap_or_default()
        .section("weights")?
    else {
        return Ok(QuantScheme::DENSE);
    };
    let block = weights
        .get::<Vec<usize>>("block_structure")
        .ok()
        .flatten()
        .and_then(|sizes| sizes.last().copied());
    let args: QuantizationArgs = weights.deserialize()?;
    let group = args.group_size().or(block);
    let form = match (args.num_bits, args.number_type()) {
        (4, NumberType::Float) => return Ok(QuantScheme::new(Form::Codebook, group, Float::E4m3)),
        (8, NumberType::Float) => Form::Fp8,
        (bits @ (4 | 8), NumberType::Int) if args.symmetric => Form::symmetric(bits as u8),
        (bits @ (4 | 8), NumberType::Int) => Form::with_zeros(bits as u8),
        _ => return Err(weights.invalid("num_bits", "4 or 8")),
    };
    let permuted = weights
        .raw("actorder")
        .is_some_and(|order| order == "group" || order == "dynamic" || order == true);
    Ok(QuantScheme {
        permuted,
        ..QuantScheme::new(form, group, Float::Bf16)
    })
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let codes = match module.get("weight_packed") {
        Some(codes) => codes,
        None if module.weight_dtype() == Some(Dtype::I8) => module.require("weight")?,
        None => return Ok(None),
    };
    module.skip(&["weight_shape"]);
    let scales = module.require("weight_scale")?;
    let zeros = module.get("weight_zero_point");
    let grid = ScaleGrid::of(module, &scales)?;
    let g_idx = module.get("weight_g_idx");
    let declared = match &module.checkpoint.declared {
        method if method.is(&FORMAT) => module.declared(),
        // ModelOpt's configs have `config_groups` too.
        other => declared(&other.config, module.name).ok(),
    };
    if zeros.is_none() && declared.is_some_and(|scheme| scheme.form.has_zeros()) {
        module.require("weight_zero_point")?;
    }
    if g_idx.is_none() && declared.is_some_and(|scheme| scheme.permuted && grid.columns > 1) {
        module.require("weight_g_idx")?;
    }
    let quantized = match codes.dtype {
        Dtype::I8 => unpacked_integers(
            grid,
            codes.with_shape(&[module.outputs, module.inputs])?,
            scales,
            zeros,
            128,
            8,
        )?,
        Dtype::I32 => packed_integers(module, grid, codes, scales, zeros, declared)?,
        Dtype::U8 if scales.dtype == Dtype::Float(Float::E4m3) => {
            let global = nvfp4::GlobalScale::Divisor(module.require("weight_global_scale")?);
            let quantized = nvfp4::quantized(
                module,
                codes,
                ScaleReader::on(grid, scales)?.without_zeros(zeros),
                global,
            )?;
            return QuantizedReader { g_idx, ..quantized }
                .into_stored(module, "compressed-tensors nvfp4");
        }
        _ => return Err(module.unknown()),
    };
    QuantizedReader { g_idx, ..quantized }.into_stored(module, "compressed-tensors")
}

/// Zero points that are packed along the outputs.
fn packed_zeros(zeros: Tensor, num_groups: usize, bits: u8) -> RowReader<u8> {
    let pack_factor = 32 / usize::from(bits);
    let mask = (1 << bits) - 1;
    Box::new(move |rows| {
        let first = rows.start / pack_factor;
        let end = rows.end.div_ceil(pack_factor);
        let packed = zeros.integers(first * num_groups..end * num_groups)?;
        Ok(gather(rows, num_groups, |row, group| {
            let word = packed[(row / pack_factor - first) * num_groups + group];
            let shift = row % pack_factor * usize::from(bits);
            (word >> shift & mask) as u8
        }))
    })
}

fn packed_integers(
    module: &ModuleTensors,
    grid: ScaleGrid,
    codes: Tensor,
    scales: Tensor,
    zeros: Option<Tensor>,
    declared: Option<QuantScheme>,
) -> Result<QuantizedReader> {
    let fits = |bits: &u8| codes.shape.last() == Some(&words(module.inputs, *bits));
    let bits = match [4, 8].into_iter().find(fits) {
        Some(bits) => bits,
        None if declared.is_none() => return Err(module.unknown()),
        // The shape check below then reports the mismatch.
        None => 4,
    };
    let codes = packed_rows(
        codes.with_shape(&[module.outputs, words(module.inputs, bits)])?,
        bits,
        module.inputs,
    );
    let zeros = match zeros {
        Some(zeros) if zeros.dtype == Dtype::I32 => {
            let zeros = zeros.with_shape(&[words(module.outputs, bits), grid.columns])?;
            Some(packed_zeros(zeros, grid.columns, bits))
        }
        Some(zeros) => {
            let zeros = zeros.with_shape(&scales.shape)?;
            Some(grid.rows(move |cells| shifted(&zeros, cells, 1 << (bits - 1), bits)))
        }
        None => None,
    };
    Ok(QuantizedReader::integers(
        bits,
        codes,
        ScaleReader::on(grid, scales)?,
        zeros,
    ))
}
