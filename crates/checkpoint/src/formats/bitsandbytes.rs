//! bitsandbytes: NF4 and FP4 in blocks over the flattened weight (QLoRA, arXiv:2305.14314), and
//! per-channel int8 (LLM.int8, arXiv:2208.07339).

use std::sync::OnceLock;

use ops::{Float, Form, Result, Stored, bail};
use serde::Deserialize;

use super::quantized::{
    QuantizedReader, RowReader, ScaleGrid, ScaleReader, gather, unpacked_integers,
};
use super::{Format, ModuleTensors, QuantScheme, misshapen};
use crate::settings::Setting::{self, Any, OneOf};
use crate::tensor::{Dtype, Tensor};
use crate::{Config, decode_text};

pub const FORMAT: Format = Format {
    methods: &["bitsandbytes"],
    settings: SETTINGS,
    read,
    declared,
    variant: |_, _| Some(0),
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
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5,
    -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24,
    0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

fn declared(config: &Config, _module: &str) -> Result<QuantScheme> {
    let is_int8 = config.or("load_in_8bit", false)?;
    Ok(if is_int8 {
        QuantScheme::new(Form::symmetric(8), None, Float::F32)
    } else {
        QuantScheme::new(Form::Codebook, Some(64), Float::F32)
    })
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    if let Some(absmax) = module.get("SCB") {
        return read_int8(module, absmax);
    }
    for (quant_type, format) in [("nf4", "bitsandbytes nf4"), ("fp4", "bitsandbytes fp4")] {
        let name = format!("weight.quant_state.bitsandbytes__{quant_type}");
        if let Some(quant_state) = module.get(&name) {
            return read_4bit(module, quant_state)?.into_stored(module, format);
        }
    }
    if module.get("weight.absmax").is_some() {
        return Err(module
            .checkpoint
            .missing(&format!("{}.weight.quant_state.*", module.name)));
    }
    Ok(None)
}

fn read_int8(module: &ModuleTensors, absmax: Tensor) -> Result<Option<Stored>> {
    let codes = module.expect(
        module.require("weight")?,
        Dtype::I8,
        &[module.outputs, module.inputs],
    )?;
    let absmax = absmax.with_shape(&[module.outputs])?;
    let layout = module.get("weight_format");
    let mut quantized = unpacked_integers(
        ScaleGrid::of(module, &absmax)?,
        codes,
        absmax.clone(),
        None,
        128,
        8,
    )?;
    quantized.scales.read = Box::new(move |rows| {
        if let Some(layout) = &layout
            && layout.read(0..layout.len())?.iter().any(|&byte| byte != 0)
        {
            bail!(
                "unknown-format",
                "{layout} names a layout for one kind of GPU; save the model again with a current \
                 bitsandbytes"
            );
        }
        let absmax = absmax.floats(rows.clone())?;
        Ok(absmax.into_iter().map(|absmax| absmax / 127.0).collect())
    });
    quantized.into_stored(module, "bitsandbytes int8")
}

/// Double quantization: `absmax` is itself stored as 8-bit codes.
struct NestedScales {
    absmax: Tensor,
    quant_map: Tensor,
}

/// The JSON in a `quant_state` tensor.
#[derive(Deserialize)]
struct QuantState {
    shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f64>,
}

fn read_4bit(module: &ModuleTensors, quant_state: Tensor) -> Result<QuantizedReader> {
    let ModuleTensors {
        outputs, inputs, ..
    } = *module;
    let shape = [outputs, inputs];
    let codes = module.require("weight")?;
    // Sharded training stores the same bytes under a float type.
    let width = codes.dtype.bytes();
    if codes.len() * width != (outputs * inputs).div_ceil(2) {
        return Err(misshapen(
            &codes,
            &[(outputs * inputs).div_ceil(2 * width), 1],
        ));
    }
    let absmax = module.require("weight.absmax")?;
    let levels = module.require("weight.quant_map")?.with_shape(&[16])?;
    // `quant_state` has the block size too, but it is tensor data, and a plan reads only headers.
    let block = (4..=12)
        .map(|power| 1 << power)
        .find(|&block| (outputs * inputs).div_ceil(block) == absmax.len());
    let block: usize =
        block.ok_or_else(|| misshapen(&absmax, &[(outputs * inputs).div_ceil(64)]))?;
    let nested = match absmax.dtype {
        Dtype::U8 => Some(NestedScales {
            absmax: module.require("weight.nested_absmax")?,
            quant_map: module
                .require("weight.nested_quant_map")?
                .with_shape(&[256])?,
        }),
        _ => None,
    };
    // A block may span two rows. Kernels support that for groups of 64, and smaller blocks repeat
    // their scales instead.
    let runs_on = block >= 64 && inputs > 64 && inputs % 64 != 0;
    let group = if runs_on {
        64
    } else {
        block.min(1 << inputs.trailing_zeros())
    };
    let all_scales = OnceLock::new();
    let mut groups_per_row = inputs.div_ceil(group);
    if runs_on {
        groups_per_row += 1;
    }
    let scales: RowReader<f32> = Box::new(move |rows| {
        let all_scales = all_scales
            .get_or_init(|| block_scales(&quant_state, shape, block, &absmax, nested.as_ref()))
            .as_ref()
            .map_err(Clone::clone)?;
        Ok(gather(rows, groups_per_row, |row, index| {
            all_scales[((row * inputs + index * group) / block).min(all_scales.len() - 1)]
        }))
    });
    let codes: RowReader<u8> = Box::new(move |rows| {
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
    Ok(QuantizedReader {
        runs_on,
        levels: Some(Box::new(levels)),
        ..QuantizedReader::new(
            Form::Codebook,
            codes,
            ScaleReader {
                group,
                float: Float::F32,
                read: scales,
            },
        )
    })
}

fn block_scales(
    quant_state: &Tensor,
    shape: [usize; 2],
    block: usize,
    absmax: &Tensor,
    nested: Option<&NestedScales>,
) -> Result<Vec<f32>> {
    let bytes = quant_state.read(0..quant_state.len().min(1 << 16))?;
    let json = Config::parse(&quant_state.name, &decode_text(&quant_state.name, bytes)?)?;
    let state: QuantState = json.deserialize()?;
    if state.shape != shape {
        return Err(json.invalid("shape", &format!("{shape:?}, as config.json says")));
    }
    if shape.iter().product::<usize>().div_ceil(state.blocksize) != absmax.len() {
        return Err(json.invalid("blocksize", &format!("{block}, as absmax says")));
    }
    let Some(nested) = nested else {
        return absmax.floats(0..absmax.len());
    };
    let nested_blocksize = state.nested_blocksize.unwrap_or(256);
    let offset = state.nested_offset.map_or(f32::NAN, |offset| offset as f32);
    if !offset.is_finite() {
        return Err(json.invalid("nested_offset", "a finite number"));
    }
    let num_nested_blocks = absmax.len().div_ceil(nested_blocksize);
    let nested_absmax = nested
        .absmax
        .clone()
        .with_shape(&[num_nested_blocks])?
        .floats(0..num_nested_blocks)?;
    let quant_map = nested.quant_map.floats(0..256)?;
    let codes = absmax.read(0..absmax.len())?;
    let scales = codes.into_iter().enumerate().map(|(index, code)| {
        quant_map[usize::from(code)] * nested_absmax[index / nested_blocksize] + offset
    });
    Ok(scales.collect())
}
