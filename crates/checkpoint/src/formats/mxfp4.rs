//! MXFP4: FP4 codes in blocks of 32, each with a power of two for its scale.

use ops::{Float, Form, Result, Stored};

use super::packing::Packing;
use super::quantized::{ScaleGrid, ScaleReader, packed_rows};
use super::{Format, ModuleTensors, QuantScheme, misshapen, nvfp4};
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

pub const BLOCK: usize = 32;
pub const SCHEME: QuantScheme = QuantScheme::new(Form::Codebook, Some(BLOCK), Float::E8m0);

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
    // compressed-tensors' have the names of packed integers, and others those of FP8 weights.
    let is_packed = module.dtype("weight_packed") == Some(Dtype::U8);
    if !is_packed && !matches!(module.weight_dtype(), Some(Dtype::U8 | Dtype::I8)) {
        return Ok(None);
    }
    let mut suffixes = ["scale", "weight_scale", "weight_scale_inv"].into_iter();
    let Some(suffix) = suffixes.find(|suffix| module.dtype(suffix) == Some(Dtype::U8)) else {
        return Ok(None);
    };
    module.skip(&["weight_shape"]);
    let codes = module.get("weight_packed").or_else(|| module.weight());
    let codes = codes.ok_or_else(|| module.unknown())?;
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
    let scales = ScaleReader::on(grid, exponents)?.without_zeros(module.get("weight_zero_point"));
    let codes = packed_rows(codes, Packing::stream(4), module.inputs);
    nvfp4::quantized(codes, scales, None)?.into_stored(module, "mxfp4")
}
