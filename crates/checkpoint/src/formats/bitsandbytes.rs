//! bitsandbytes: nf4 and fp4 in blocks over the flattened weight, and row-wise int8.

use std::sync::OnceLock;

use ops::{Float, Form, Result, Stored, bail};

use super::quantized::{Grid, Quantized, Rows, Scales, gather, plain_integers};
use super::{Format, Module, Scheme, misshapen};
use crate::settings::Setting::{self, Any, OneOf};
use crate::tensor::{Dtype, Tensor};
use crate::{Config, decode_text};

pub const FORMAT: Format = Format {
    methods: &["bitsandbytes"],
    settings: SETTINGS,
    read,
    declared,
};

const SETTINGS: &[Setting] = &[
    OneOf("bnb_4bit_quant_type", "nf4 fp4"),
    Any(
        "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype \
         bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload \
         llm_int8_has_fp16_weight llm_int8_threshold",
    ),
];

/// The quantiles of a normal distribution that nf4 uses.
#[rustfmt::skip]
pub const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

fn declared(config: &Config, _module: &str) -> Result<Scheme> {
    let is_int8 = config.or("load_in_8bit", false)?;
    Ok(if is_int8 {
        Scheme::new(Form::symmetric(8), None, Float::F32)
    } else {
        Scheme::new(Form::Codebook, Some(64), Float::F32)
    })
}

fn read(module: &Module) -> Result<Option<Stored>> {
    if let Some(largest) = module.get("SCB") {
        return read_int8(module, largest);
    }
    let state = |(kind, format)| {
        Some((
            module.get(&format!("weight.quant_state.bitsandbytes__{kind}"))?,
            format,
        ))
    };
    match [("nf4", "bitsandbytes nf4"), ("fp4", "bitsandbytes fp4")]
        .into_iter()
        .find_map(state)
    {
        Some((state, format)) => read_codebook(module, state)?.into_stored(module, format),
        None if module.get("weight.absmax").is_some() => Err(module
            .checkpoint
            .missing(&format!("{}.weight.quant_state.*", module.name))),
        None => Ok(None),
    }
}

fn read_int8(module: &Module, largest: Tensor) -> Result<Option<Stored>> {
    let codes = module.expect(
        module.require("weight")?,
        Dtype::I8,
        &[module.outputs, module.inputs],
    )?;
    let largest = largest.with_shape(&[module.outputs])?;
    let layout = module.get("weight_format");
    let mut quantized = plain_integers(
        Grid::of(module, &largest)?,
        [codes, largest.clone()],
        None,
        128,
        8,
    )?;
    quantized.scales.read = Box::new(move |rows| match &layout {
        Some(layout) if layout.read(0..layout.len())?.iter().any(|&byte| byte != 0) => {
            bail!(
                "unknown-format",
                "{layout} names a layout for one kind of GPU; save the model again with a current \
                 bitsandbytes"
            )
        }
        _ => Ok(largest
            .floats(rows.clone())?
            .into_iter()
            .map(|largest| largest / 127.0)
            .collect()),
    });
    quantized.into_stored(module, "bitsandbytes int8")
}

fn read_codebook(module: &Module, state: Tensor) -> Result<Quantized> {
    let shape @ [outputs, inputs] = [module.outputs, module.inputs];
    let codes = module.require("weight")?;
    // Sharded training stores the same bytes under a float type.
    let width = codes.dtype.bytes();
    if codes.len() * width != (outputs * inputs).div_ceil(2) {
        return Err(misshapen(
            &codes,
            &[(outputs * inputs).div_ceil(2 * width), 1],
        ));
    }
    let largest = module.require("weight.absmax")?;
    let levels = module.require("weight.quant_map")?.with_shape(&[16])?;
    // The state names the block size too, but it lies among the data, and plans read only headers.
    let block = (4..=12)
        .map(|power| 1 << power)
        .find(|&block| (outputs * inputs).div_ceil(block) == largest.len());
    let block: usize =
        block.ok_or_else(|| misshapen(&largest, &[(outputs * inputs).div_ceil(64)]))?;
    let nested = match largest.dtype {
        Dtype::U8 => Some([
            module.require("weight.nested_absmax")?,
            module
                .require("weight.nested_quant_map")?
                .with_shape(&[256])?,
        ]),
        _ => None,
    };
    // Blocks run on from one row into the next. Devices follow that in steps of 64; smaller blocks
    // repeat their scales.
    let runs_on = block >= 64 && inputs > 64 && inputs % 64 != 0;
    let group = if runs_on {
        64
    } else {
        block.min(1 << inputs.trailing_zeros())
    };
    let all = OnceLock::new();
    let count = inputs.div_ceil(group) + usize::from(runs_on);
    let scales: Rows<f32> = Box::new(move |rows| {
        let all = all
            .get_or_init(|| block_scales(&state, shape, block, &largest, nested.as_ref()))
            .as_ref()
            .map_err(Clone::clone)?;
        Ok(gather(rows, count, |row, at| {
            all[((row * inputs + at * group) / block).min(all.len() - 1)]
        }))
    });
    let codes: Rows<u8> = Box::new(move |rows| {
        let wanted = rows.start * inputs..rows.end * inputs;
        let per_element = 2 * width;
        let bytes = codes.read(wanted.start / per_element..wanted.end.div_ceil(per_element))?;
        let nibbles: Vec<_> = bytes.iter().map(|byte| [byte >> 4, byte & 15]).collect();
        Ok(nibbles.as_flattened()[wanted.start % per_element..][..wanted.len()].to_vec())
    });
    let levels = move || {
        levels
            .floats(0..16)
            .map(|levels| std::array::from_fn(|code| levels[code]))
    };
    Ok(Quantized {
        runs_on,
        levels: Some(Box::new(levels)),
        ..Quantized::new(
            Form::Codebook,
            codes,
            Scales {
                group,
                float: Float::F32,
                read: scales,
            },
        )
    })
}

fn block_scales(
    state: &Tensor,
    shape: [usize; 2],
    block: usize,
    largest: &Tensor,
    nested: Option<&[Tensor; 2]>,
) -> Result<Vec<f32>> {
    let bytes = state.read(0..state.len().min(1 << 16))?;
    let state = Config::parse(&state.name, &decode_text(&state.name, bytes)?)?;
    if state.require::<Vec<usize>>("shape")? != shape {
        return Err(state.invalid("shape", &format!("{shape:?}, as config.json says")));
    }
    if (shape[0] * shape[1]).div_ceil(state.require("blocksize")?) != largest.len() {
        return Err(state.invalid("blocksize", &format!("{block}, as absmax says")));
    }
    let Some([outer, levels]) = nested else {
        return largest.floats(0..largest.len());
    };
    let outer_block = state.or("nested_blocksize", 256usize)?;
    let offset = state.require::<f64>("nested_offset")? as f32;
    if !offset.is_finite() {
        return Err(state.invalid("nested_offset", "finite"));
    }
    let outer = outer
        .clone()
        .with_shape(&[largest.len().div_ceil(outer_block)])?;
    let outer = outer.floats(0..outer.len())?;
    let levels = levels.floats(0..256)?;
    let codes = largest.read(0..largest.len())?;
    Ok(codes
        .into_iter()
        .enumerate()
        .map(|(at, code)| levels[usize::from(code)] * outer[at / outer_block] + offset)
        .collect())
}
