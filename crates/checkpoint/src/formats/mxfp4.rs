//! MXFP4: FP4 codes in blocks of 32, each with a power of two for its scale.

use ops::{E2M1, Float, Form, Result, Stored};

use super::quantized::{QuantizedReader, ScaleGrid, ScaleReader, packed_rows};
use super::{Format, ModuleTensors, QuantScheme, misshapen};
use crate::Config;
use crate::settings::Setting;
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["mxfp4"],
    settings: &[Setting::Any("dequantize")],
    read,
    declared,
    variant: |_, _| None,
};

const BLOCK: usize = 32;
pub const SCHEME: QuantScheme = QuantScheme::new(Form::Codebook, Some(BLOCK), Float::Bf16);

fn declared(_: &Config, module: &str) -> Result<QuantScheme> {
    Ok(if module.contains(".experts.") {
        SCHEME
    } else {
        QuantScheme::DENSE
    })
}

/// The codes as `[outputs, bytes]`, and the scales' exponents.
fn find(module: &ModuleTensors) -> Result<Option<(Tensor, Tensor)>> {
    let outputs = module.outputs;
    if let Some(codes) = module.get("blocks") {
        let blocks = module.inputs.div_ceil(BLOCK);
        let mut codes = module.expect(codes, Dtype::U8, &[outputs, blocks, BLOCK / 2])?;
        codes.shape = vec![outputs, blocks * BLOCK / 2];
        return Ok(Some((codes, module.require("scales")?)));
    }
    // DeepSeek-V4's, Ling's and MiMo's have the names of FP8 weights.
    if !matches!(module.weight_dtype(), Some(Dtype::U8 | Dtype::I8)) {
        return Ok(None);
    }
    let mut suffixes = ["scale", "weight_scale", "weight_scale_inv"].into_iter();
    let Some(suffix) = suffixes.find(|suffix| module.dtype(suffix) == Some(Dtype::U8)) else {
        return Ok(None);
    };
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let codes = codes.with_shape(&[outputs, module.inputs.div_ceil(2)])?;
    Ok(Some((codes, module.require(suffix)?)))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let Some((codes, exponents)) = find(module)? else {
        return Ok(None);
    };
    let shape = [module.outputs, module.inputs.div_ceil(BLOCK)];
    let exponents = module.expect(exponents, Dtype::U8, &shape)?;
    let grid = ScaleGrid::of_blocks(module, &exponents, 1, BLOCK)
        .ok_or_else(|| misshapen(&exponents, &shape))?;
    let scales = ScaleReader::from_exponents(grid, exponents);
    let levels = || {
        Ok(std::array::from_fn(|code| {
            if code < 8 {
                E2M1[code]
            } else {
                -E2M1[code - 8]
            }
        }))
    };
    QuantizedReader {
        levels: Some(Box::new(levels)),
        ..QuantizedReader::new(Form::Codebook, packed_rows(codes, 4, module.inputs), scales)
    }
    .into_stored(module, "mxfp4")
}
