//! GPTQ: codes of four or eight bits packed along the inputs, which may be quantized out of order.

use ops::{Float, Form, Result, Stored};

use super::quantized::{Quantized, Rows, Scales, trim, unpack, words};
use super::{Format, Module, Scheme, declared_group};
use crate::Config;
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format { methods: &["gptq", "gptq_marlin", "auto_gptq"], read, declared };

fn declared(config: &Config, _module: &str) -> Result<Scheme> {
    let bits = Some(config.or("bits", 4usize)? as u8)
        .filter(|bits| matches!(bits, 4 | 8))
        .ok_or_else(|| config.invalid("bits", "4 or 8"))?;
    let form = if config.or("sym", true)? { Form::symmetric(bits) } else { Form::with_zeros(bits) };
    Ok(Scheme {
        permuted: config.or("desc_act", false)?,
        ..Scheme::new(form, declared_group(config, "group_size")?, Float::F16)
    })
}

fn read(module: &Module) -> Result<Option<Stored>> {
    let Some(codes) = module.get("qweight") else {
        return Ok(None);
    };
    let (config, inputs) = (&module.checkpoint.quantization, module.inputs);
    let version =
        config.get::<String>("checkpoint_format")?.or(config.get("format")?).unwrap_or_default().to_lowercase();
    if matches!(&*version, "marlin" | "bitblas") {
        return Err(module.unsupported(format_args!("GPTQ's {version} layout")));
    }
    let bits = match (2..=8)
        .rev()
        .filter(|&bits| codes.shape.first() == Some(&words(inputs, bits)))
        .min_by_key(|bits| bits % 4)
    {
        Some(bits @ (4 | 8)) => bits,
        Some(bits) if config.raw("bits") == Some(&bits.into()) => {
            return Err(module.unsupported(format_args!("{bits}-bit GPTQ")));
        }
        _ => 4,
    };
    let codes = module.expect(codes, Dtype::I32, &[words(inputs, bits), module.outputs])?;
    let scales = Scales::by_column(module, module.require("scales")?)?;
    let zeros = module.expect(
        module.require("qzeros")?,
        Dtype::I32,
        &[inputs.div_ceil(scales.group), words(module.outputs, bits)],
    )?;
    let group_of_input = if config.or("desc_act", false)? && scales.group < inputs {
        Some(module.require("g_idx")?)
    } else {
        module.get("g_idx")
    };
    let codes: Rows<u8> = Box::new(move |rows| {
        let columns = codes.columns(rows.clone())?;
        Ok(trim(unpack(columns, bits), codes.shape[0] * 32 / usize::from(bits), inputs))
    });
    // The first version stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows.
    let borrows = config.raw("meta").is_some_and(|meta| meta["quantizer"].to_string().contains("gptqmodel"));
    let is_first_version = version != "gptq_v2";
    let zeros = read_zeros(zeros, bits, [is_first_version && borrows, is_first_version && !borrows]);
    let quantized = Quantized::integers(bits, codes, scales, Some(zeros));
    Quantized { group_of_input, ..quantized }.into_stored(module, "gptq")
}

fn read_zeros(tensor: Tensor, bits: u8, [add_to_words, add_to_each]: [bool; 2]) -> Rows<u8> {
    let (per_word, mask) = (32 / usize::from(bits), (1u32 << bits) - 1);
    let ones = u32::from(add_to_words) * (u32::MAX / mask);
    Box::new(move |rows| {
        let mut zeros = Vec::new();
        for row in rows.clone() {
            let (words, shift) = (tensor.word_column(row / per_word)?, row % per_word * usize::from(bits));
            zeros.extend(
                words
                    .into_iter()
                    .map(|word| ((word.wrapping_add(ones) >> shift & mask) + u32::from(add_to_each)) as u8),
            );
        }
        Ok(zeros)
    })
}
