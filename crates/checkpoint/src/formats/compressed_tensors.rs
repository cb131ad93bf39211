//! compressed-tensors, as llm-compressor writes it: plain int8, packed integers and NVFP4.

use ops::{Float, Form, Result, Stored};

use super::quantized::{
    Grid, Quantized, Rows, Scales, gather, packed_rows, plain_integers, shifted, words,
};
use super::{Format, Module, Scheme, declared_group, nvfp4};
use crate::Config;
use crate::patterns::matches_module;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Section, Sections, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["compressed-tensors", "compressed_tensors"],
    settings: SETTINGS,
    read,
    declared,
};

const SETTINGS: &[Setting] = &[
    LAYOUT,
    Sections("config_groups", GROUP),
    Section("kv_cache_scheme attention_input_activations", NUMBERS),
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
    Section("weights", &[OneOf("num_bits", "4 8"), AllOf(NUMBERS)]),
    Section("input_activations output_activations", NUMBERS),
];

/// The library's `QuantizationArgs`.
pub const NUMBERS: &[Setting] = &[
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

/// The entry of `config_groups` that covers a module.
pub fn config_group(config: &Config, module: &str) -> Result<Option<Config>> {
    let groups = config.section("config_groups")?.unwrap_or_default();
    let mut chosen = None;
    for name in groups.entries().keys() {
        let group = groups.section(name)?.unwrap_or_default();
        let targets: Vec<String> = group.one_or_many("targets")?;
        // A module's own name outranks its class.
        if targets.iter().any(|target| matches_module(target, module))
            || chosen.is_none() && targets.iter().any(|target| target == "Linear")
        {
            chosen = Some(group);
        }
    }
    Ok(chosen)
}

fn declared(config: &Config, module: &str) -> Result<Scheme> {
    let Some(weights) = config_group(config, module)?
        .unwrap_or_default()
        .section("weights")?
    else {
        return Ok(Scheme::DENSE);
    };
    let block = weights
        .get::<Vec<usize>>("block_structure")
        .ok()
        .flatten()
        .and_then(|sizes| sizes.last().copied());
    let group = declared_group(&weights, "group_size")?.or(block);
    let is_float = weights.or("type", String::new())? == "float";
    let form = match (
        weights.or("num_bits", 8usize)?,
        is_float,
        weights.or("symmetric", true)?,
    ) {
        (4, true, _) => return Ok(Scheme::new(Form::Codebook, group, Float::E4m3)),
        (8, true, _) => Form::Fp8,
        (bits @ (4 | 8), false, true) => Form::symmetric(bits as u8),
        (bits @ (4 | 8), false, false) => Form::with_zeros(bits as u8),
        _ => return Err(weights.invalid("num_bits", "4 or 8")),
    };
    let permuted = weights
        .raw("actorder")
        .is_some_and(|order| order == "group" || order == "dynamic" || order == true);
    Ok(Scheme {
        permuted,
        ..Scheme::new(form, group, Float::Bf16)
    })
}

fn read(module: &Module) -> Result<Option<Stored>> {
    let codes = match module.get("weight_packed") {
        Some(codes) => codes,
        None if module.weight_dtype() == Some(Dtype::I8) => module.require("weight")?,
        None => return Ok(None),
    };
    module.skip(&["weight_shape"]);
    let scales = module.require("weight_scale")?;
    let zeros = module.get("weight_zero_point");
    let grid = Grid::of(module, &scales)?;
    let group_of_input = module.get("weight_g_idx");
    let declared = declared(&module.checkpoint.quantization, module.name).ok();
    if zeros.is_none() && declared.is_some_and(|scheme| scheme.form.has_zeros()) {
        module.require("weight_zero_point")?;
    }
    if group_of_input.is_none()
        && declared.is_some_and(|scheme| scheme.permuted && grid.columns > 1)
    {
        module.require("weight_g_idx")?;
    }
    let quantized = match codes.dtype {
        Dtype::I8 => plain_integers(
            grid,
            [codes.with_shape(&[module.outputs, module.inputs])?, scales],
            zeros,
            128,
            8,
        )?,
        Dtype::I32 => packed_integers(module, grid, [codes, scales], zeros, declared)?,
        Dtype::U8 if scales.dtype == Dtype::Float(Float::E4m3) => {
            let global = nvfp4::GlobalScale::Divisor(module.require("weight_global_scale")?);
            let quantized = nvfp4::quantized(
                module,
                codes,
                Scales::on(grid, scales)?.without_zeros(zeros),
                global,
            )?;
            return Quantized {
                group_of_input,
                ..quantized
            }
            .into_stored(module, "compressed-tensors nvfp4");
        }
        _ => return Err(module.unknown()),
    };
    Quantized {
        group_of_input,
        ..quantized
    }
    .into_stored(module, "compressed-tensors")
}

fn packed_integers(
    module: &Module,
    grid: Grid,
    [codes, scales]: [Tensor; 2],
    zeros: Option<Tensor>,
    declared: Option<Scheme>,
) -> Result<Quantized> {
    let bits = match [4, 8]
        .into_iter()
        .find(|&bits| codes.shape.last() == Some(&words(module.inputs, bits)))
    {
        Some(bits) => bits,
        None if declared.is_none() => return Err(module.unknown()),
        None => 4,
    };
    let codes = packed_rows(
        codes.with_shape(&[module.outputs, words(module.inputs, bits)])?,
        bits,
        module.inputs,
    );
    let zeros = zeros.map(|zeros| -> Result<Rows<u8>> {
        if zeros.dtype != Dtype::I32 {
            let zeros = zeros.with_shape(&scales.shape)?;
            return Ok(grid.rows(move |cells| shifted(&zeros, cells, 1 << (bits - 1), bits)));
        }
        let zeros = zeros.with_shape(&[words(module.outputs, bits), grid.columns])?;
        let per_word = 32 / usize::from(bits);
        Ok(Box::new(move |rows| {
            let first = rows.start / per_word;
            let packed =
                zeros.integers(first * grid.columns..rows.end.div_ceil(per_word) * grid.columns)?;
            Ok(gather(rows, grid.columns, |row, group| {
                (packed[(row / per_word - first) * grid.columns + group]
                    >> (row % per_word * usize::from(bits))
                    & ((1 << bits) - 1)) as u8
            }))
        }))
    });
    let zeros = zeros.transpose()?;
    Ok(Quantized::integers(
        bits,
        codes,
        Scales::on(grid, scales)?,
        zeros,
    ))
}
