//! GPTQ (arXiv:2210.17323): 4- or 8-bit codes packed along the inputs, with or without act-order.

use ops::{Float, Form, Result, Stored};

use super::per_module::{self, ModuleSettings};
use super::quantized::{QuantizedReader, RowReader, ScaleReader, trim, unpack, words};
use super::{Format, ModuleTensors, QuantScheme, auto_round, declared_group_size};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Sections, Unsupported};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["gptq", "gptq_marlin", "auto_gptq"],
    settings: SETTINGS,
    read,
    declared,
    variant: per_module::variant,
};

pub const SETTINGS: &[Setting] = &[
    // The planar format differs from the second version only at widths that are not supported.
    OneOf("format checkpoint_format", "gptq gptq_v2 gptq_p"),
    OneOf("method", "gptq awq"),
    Any("wbits lm_head"),
    AllOf(MODULE),
    Sections("dynamic", MODULE),
    AllOf(auto_round::RECIPE),
];

/// The keys that `dynamic` may override for a module.
const MODULE: &[Setting] = &[
    Any("bits group_size sym desc_act"),
    OneOf("pack_dtype", "int32"),
    Unsupported("rotation", "rotates activations"),
    Unsupported("adapter", "adds a low-rank correction from another file"),
    Unsupported(
        "activation",
        "asks for GPTQModel's 4- and 8-bit activation streams",
    ),
    Unsupported("is_marlin_format", "asks for Marlin's layout"),
    AllOf(RECIPE),
];

/// Calibration and kernel options of AutoGPTQ, GPTQModel and transformers.
pub const RECIPE: &[Setting] = &[Any(
    "
    act_group_aware backend batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset device disable_exllama disable_exllamav2
    exllama_config fallback foem gptaq hessian hyb_act max_input_length meta model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    mse pack_impl pad_token_id static_groups tokenizer true_sequential use_cuda_fp16 use_exllama",
)];

/// How `qzeros` stores the zero points.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ZeroEncoding {
    Plain,
    MinusOne,
    /// GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from its
    /// neighbour.
    MinusOneWithBorrow,
}

impl ZeroEncoding {
    fn of(config: &Config) -> Result<Self> {
        let is_v1 = |key| -> Result<Option<bool>> {
            Ok(config
                .get::<String>(key)?
                .map(|name| !matches!(&*name.to_lowercase(), "gptq_v2" | "gptq_p")))
        };
        let is_minus_one = if auto_round::FORMAT.is_declared(config) {
            auto_round::stores_zeros_minus_one(config)?
        } else {
            match (is_v1("checkpoint_format")?, is_v1("format")?) {
                // transformers would go by the first, and GPTQModel by the second.
                (Some(first), Some(second)) if first != second => {
                    return Err(config.invalid("format", "the same as checkpoint_format"));
                }
                (first, second) => first.or(second).unwrap_or(true),
            }
        };
        let borrows = config
            .raw("meta")
            .is_some_and(|meta| meta["quantizer"].to_string().contains("gptqmodel"));
        Ok(match (is_minus_one, borrows) {
            (false, _) => Self::Plain,
            (true, false) => Self::MinusOne,
            (true, true) => Self::MinusOneWithBorrow,
        })
    }
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let settings = ModuleSettings::of(config, module)?;
    let bits = match settings.or("bits", config.or("wbits", 4usize)?)? {
        bits @ (4 | 8) => bits as u8,
        16 => return Ok(QuantScheme::DENSE),
        _ => return Err(settings.config_for("bits").invalid("bits", "4 or 8")),
    };
    let form = if settings.or("sym", true)? {
        Form::symmetric(bits)
    } else {
        Form::with_zeros(bits)
    };
    let group = declared_group_size(settings.config_for("group_size"), "group_size")?;
    Ok(QuantScheme {
        permuted: settings.or("desc_act", false)?,
        ..QuantScheme::new(form, group, Float::F16)
    })
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let Some(codes) = module.get("qweight") else {
        return Ok(None);
    };
    let config = &module.checkpoint.declared.config;
    let inputs = module.inputs;
    let settings = ModuleSettings::of(config, module.name)?;
    // Several widths can fit the shape of a small tensor, so the supported ones come first.
    let fitting_bits = (2..=8)
        .rev()
        .filter(|&bits| codes.shape.first() == Some(&words(inputs, bits)))
        .min_by_key(|bits| bits % 4);
    let bits = match fitting_bits {
        Some(bits @ (4 | 8)) => bits,
        Some(bits) if settings.config_for("bits").raw("bits") == Some(&bits.into()) => {
            return Err(module.unsupported(format_args!("{bits}-bit GPTQ")));
        }
        _ => 4,
    };
    let codes = module.expect(codes, Dtype::I32, &[words(inputs, bits), module.outputs])?;
    let scales = ScaleReader::by_column(module, module.require("scales")?)?;
    let zeros = module.expect(
        module.require("qzeros")?,
        Dtype::I32,
        &[inputs.div_ceil(scales.group), words(module.outputs, bits)],
    )?;
    let g_idx = if settings.or("desc_act", false)? && scales.group < inputs {
        Some(module.require("g_idx")?)
    } else {
        module.get("g_idx")
    };
    let codes: RowReader<u8> = Box::new(move |rows| {
        let columns = codes.columns(rows.clone())?;
        Ok(trim(
            unpack(columns, bits),
            codes.shape[0] * 32 / usize::from(bits),
            inputs,
        ))
    });
    let zeros = read_zeros(zeros, bits, ZeroEncoding::of(config)?);
    let quantized = QuantizedReader::integers(bits, codes, scales, Some(zeros));
    QuantizedReader { g_idx, ..quantized }.into_stored(module, "gptq")
}

fn read_zeros(tensor: Tensor, bits: u8, encoding: ZeroEncoding) -> RowReader<u8> {
    let pack_factor = 32 / usize::from(bits);
    let mask = (1u32 << bits) - 1;
    let (word_addend, zero_addend) = match encoding {
        ZeroEncoding::Plain => (0, 0),
        ZeroEncoding::MinusOne => (0, 1),
        // A 1 in every field of the word.
        ZeroEncoding::MinusOneWithBorrow => (u32::MAX / mask, 0),
    };
    Box::new(move |rows| {
        let mut zeros = Vec::new();
        for row in rows.clone() {
            let words = tensor.word_column(row / pack_factor)?;
            let shift = row % pack_factor * usize::from(bits);
            zeros.extend(words.into_iter().map(|word| {
                let zero = word.wrapping_add(word_addend) >> shift & mask;
                (zero + zero_addend) as u8
            }));
        }
        Ok(zeros)
    })
}
