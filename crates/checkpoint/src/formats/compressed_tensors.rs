//! compressed-tensors, as llm-compressor writes it: plain and packed integers, and NVFP4. The
//! readers of FP8 and MXFP4 take its other tensors.

use ops::{Float, Form, Result, Stored};
use serde::Deserialize;
use serde_json::Value;

use super::packing::{Packing, WordLayout};
use super::quantized::{
    QuantizedReader, RowReader, ScaleGrid, ScaleReader, integer_form, nibbles, packed_rows,
    reordered, shifted, unpacked_integers,
};
use super::{Format, ModuleTensors, QuantScheme, fp8, mxfp4, nvfp4, positive_size};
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
     nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized mixed-precision",
);

/// An entry of `config_groups`.
pub const GROUP: &[Setting] = &[
    LAYOUT,
    // ModelOpt repeats some of its own settings here.
    Any("targets quant_algo"),
    Section(
        "weights",
        &[OneOf("num_bits", "2 3 4 5 6 8"), AllOf(QUANTIZATION_ARGS)],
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
    scale_dtype: String,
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
            scale_dtype: String::new(),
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

    /// Whether it is MXFP4 or MXFP8, whose scales are powers of two.
    pub fn is_mx(&self) -> bool {
        self.r#type == "float"
            && self.group_size() == Some(mxfp4::BLOCK)
            && (self.num_bits == 4 || self.scale_dtype.ends_with("uint8"))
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

/// Whether a group names the module itself, and not only its class.
pub fn names(config: &Config, module: &str) -> Result<bool> {
    let group = config_group(config, module)?.unwrap_or_default();
    let targets = group.one_or_many::<String>("targets")?;
    Ok(targets.iter().any(|target| matches_module(target, module)))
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
        (4, _) if args.is_mx() => return Ok(mxfp4::SCHEME),
        (8, _) if args.is_mx() => return Ok(fp8::MXFP8),
        (4, NumberType::Float) => return Ok(QuantScheme::new(Form::Codebook, group, Float::E4m3)),
        (8, NumberType::Float) => Form::Fp8,
        (bits @ (2..=6 | 8), NumberType::Int) => integer_form(bits as u8, !args.symmetric),
        _ => return Err(weights.invalid("num_bits", "4 or 8 for floats")),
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
        Dtype::I8 => {
            let codes = codes.with_shape(&[module.outputs, module.inputs])?;
            let bits = unpacked_bits(module, declared)?;
            unpacked_integers(grid, codes, scales, zeros, 1 << (bits - 1), bits)?
        }
        Dtype::I32 => packed_integers(module, grid, codes, scales, zeros, declared)?,
        Dtype::U8 if scales.dtype == Dtype::Float(Float::E4m3) => {
            let global = nvfp4::GlobalScale::Divisor(module.require("weight_global_scale")?);
            let scales = ScaleReader::on(grid, scales)?.without_zeros(zeros);
            let quantized = nvfp4::quantized(nibbles(module, codes)?, scales, Some(global))?;
            return QuantizedReader { g_idx, ..quantized }
                .into_stored(module, "compressed-tensors nvfp4");
        }
        _ => return Err(module.unknown()),
    };
    QuantizedReader { g_idx, ..quantized }.into_stored(module, "compressed-tensors")
}

/// W4A8 has a byte for each 4-bit code, so only the config tells their width.
fn unpacked_bits(module: &ModuleTensors, declared: Option<QuantScheme>) -> Result<u8> {
    let Some(Form::Affine {
        bits: bits @ ..8, ..
    }) = declared.map(|scheme| scheme.form)
    else {
        return Ok(8);
    };
    let config = &module.checkpoint.declared.config;
    let group = config_group(config, module.name)?.unwrap_or_default();
    let format = group.raw("format").or(config.raw("format"));
    // A config that calls for packed codes did not come with these.
    let is_foreign = !module.checkpoint.declared.is(&FORMAT)
        || format.is_some_and(|format| format == "pack-quantized");
    Ok(if is_foreign { 8 } else { bits })
}

/// Zero points that are packed along the outputs.
fn packed_zeros(zeros: Tensor, outputs: usize, packing: Packing) -> RowReader<u8> {
    let groups = zeros.shape[1];
    let read = move || Ok(packing.unpack(zeros.columns(0..groups)?, zeros.shape[0] * 4, outputs));
    reordered(read, groups, move |row, group| group * outputs + row)
}

fn packed_integers(
    module: &ModuleTensors,
    grid: ScaleGrid,
    codes: Tensor,
    scales: Tensor,
    zeros: Option<Tensor>,
    declared: Option<QuantScheme>,
) -> Result<QuantizedReader> {
    let declared_bits = declared.map(|scheme| scheme.form.bits().min(8) as u8);
    let mut packings = declared_bits
        .into_iter()
        .chain([4, 8, 2, 3, 5, 6])
        .flat_map(|bits| {
            [WordLayout::Stream, WordLayout::Padded].map(|layout| Packing { bits, layout })
        });
    let fits = |packing: &Packing| codes.shape.last() == Some(&packing.words(module.inputs));
    // If none fits, the shape check reports it.
    let packing = packings.find(fits).or(declared_bits.map(Packing::stream));
    let packing = packing.ok_or_else(|| module.unknown())?;
    let bits = packing.bits;
    let codes = codes.with_shape(&[module.outputs, packing.words(module.inputs)])?;
    let zeros = match zeros {
        Some(zeros) if zeros.dtype == Dtype::I32 => {
            let zeros = zeros.with_shape(&[packing.words(module.outputs), grid.columns])?;
            Some(packed_zeros(zeros, module.outputs, packing))
        }
        Some(zeros) => {
            let zeros = zeros.with_shape(&scales.shape)?;
            Some(grid.rows(move |cells| shifted(&zeros, cells, 1 << (bits - 1), bits)))
        }
        None => None,
    };
    Ok(QuantizedReader::integers(
        bits,
        packed_rows(codes, packing, module.inputs),
        ScaleReader::on(grid, scales)?,
        zeros,
    ))
}
