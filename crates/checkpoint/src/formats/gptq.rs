//! GPTQ (arXiv:2210.17323): codes of 2 to 8 bits packed along the inputs, with or without act-order.

use ops::{Float, Result, Stored};

use super::packing::{Packing, WordLayout};
use super::per_module::{self, ModuleSettings};
use super::quantized::{QuantizedReader, RowReader, ScaleReader, integer_form, reordered};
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
    /// GPTQModel subtracts the ones from whole words where it can, so a zero point of 0 borrows
    /// from its neighbour.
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
        Ok(match (is_minus_one, is_from_gptqmodel(config)) {
            (false, _) => Self::Plain,
            (true, false) => Self::MinusOne,
            (true, true) => Self::MinusOneWithBorrow,
        })
    }
}

fn is_from_gptqmodel(config: &Config) -> bool {
    config
        .raw("meta")
        .is_some_and(|meta| meta["quantizer"].to_string().contains("gptqmodel"))
}

fn packing(config: &Config, bits: u8) -> Packing {
    let is_planar = ["format", "checkpoint_format"]
        .into_iter()
        .filter_map(|key| config.raw(key)?.as_str())
        .any(|format| format.eq_ignore_ascii_case("gptq_p"));
    // GPTQModel has no other layout for 5 to 7 bits. AutoRound has only the stream.
    let layout = if is_planar || bits > 4 && is_from_gptqmodel(config) {
        WordLayout::Planar
    } else {
        WordLayout::Stream
    };
    Packing { bits, layout }
}

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    let settings = ModuleSettings::of(config, module)?;
    let bits = match settings.or("bits", config.or("wbits", 4usize)?)? {
        bits @ 2..=8 => bits as u8,
        16 => return Ok(QuantScheme::DENSE),
        _ => return Err(settings.config_for("bits").invalid("bits", "from 2 to 8")),
    };
    let form = integer_form(bits, !settings.or("sym", true)?);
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
    let declared_bits = settings
        .or("bits", 4usize)
        .ok()
        .filter(|bits| (2..=8).contains(bits));
    let declared_bits = declared_bits.map_or(4, |bits| bits as u8);
    // Several widths can fit a small tensor. If none does, the shape check reports it.
    let packing = [declared_bits, 4, 8, 2, 3]
        .map(|bits| packing(config, bits))
        .into_iter()
        .find(|packing| codes.shape.first() == Some(&packing.words(inputs)))
        .unwrap_or_else(|| packing(config, declared_bits));
    let codes = module.expect(codes, Dtype::I32, &[packing.words(inputs), module.outputs])?;
    let scales = ScaleReader::by_column(module, module.require("scales")?)?;
    let zeros = module.expect(
        module.require("qzeros")?,
        Dtype::I32,
        &[inputs.div_ceil(scales.group), packing.words(module.outputs)],
    )?;
    let g_idx = if settings.or("desc_act", false)? && scales.group < inputs {
        Some(module.require("g_idx")?)
    } else {
        module.get("g_idx")
    };
    let codes: RowReader<u8> = Box::new(move |rows| {
        let columns = codes.columns(rows.clone())?;
        Ok(packing.unpack(columns, codes.shape[0] * 4, inputs))
    });
    let encoding = ZeroEncoding::of(config)?;
    let outputs = module.outputs;
    let groups = zeros.shape[0];
    let zeros = reordered(
        move || read_zeros(&zeros, outputs, packing, encoding),
        groups,
        move |row, group| group * outputs + row,
    );
    let quantized = QuantizedReader::integers(packing.bits, codes, scales, Some(zeros));
    QuantizedReader { g_idx, ..quantized }.into_stored(module, "gptq")
}

/// What earlier releases of GPTQModel subtract from each three words of 3-bit zero points. It is
/// not a 1 in each field.
const EARLY_3_BIT_OFFSETS: [u32; 3] = [0x2492_4924, 0x9249_2492, 0x4924_9249];

/// `[groups, outputs]`.
fn read_zeros(
    tensor: &Tensor,
    outputs: usize,
    packing: Packing,
    encoding: ZeroEncoding,
) -> Result<Vec<u8>> {
    let bytes = tensor.read(0..tensor.len())?;
    let row_bytes = tensor.shape[1] * 4;
    let max_code = u8::MAX >> (8 - packing.bits);
    let after_adding = |offsets: &[u32]| {
        let mut bytes = bytes.clone();
        for row in bytes.chunks_exact_mut(row_bytes) {
            for (word, offset) in row.as_chunks_mut().0.iter_mut().zip(offsets.iter().cycle()) {
                *word = u32::from_le_bytes(*word)
                    .wrapping_add(*offset)
                    .to_le_bytes();
            }
        }
        packing.unpack(bytes, row_bytes, outputs)
    };
    let plus_one = |mask: u8| {
        let zeros = after_adding(&[]).into_iter();
        Vec::from_iter(zeros.map(|zero| zero.wrapping_add(1) & mask))
    };
    Ok(match encoding {
        ZeroEncoding::Plain => after_adding(&[]),
        ZeroEncoding::MinusOne => plus_one(u8::MAX),
        // A 1 in every field of the word.
        _ if packing.bits.is_power_of_two() => after_adding(&[u32::MAX / u32::from(max_code)]),
        // Zero points lie around the middle of their range only when they are read rightly.
        _ if packing == Packing::stream(3) => {
            let spread = |zeros: &Vec<u8>| -> u64 {
                let squares = zeros
                    .iter()
                    .map(|&zero| (2 * zero).abs_diff(max_code).pow(2));
                squares.map(u64::from).sum()
            };
            let early = after_adding(&EARLY_3_BIT_OFFSETS);
            std::cmp::min_by_key(plus_one(max_code), early, spread)
        }
        ZeroEncoding::MinusOneWithBorrow => plus_one(max_code),
    })
}
