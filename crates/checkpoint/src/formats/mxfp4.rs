//! MXFP4, as gpt-oss stores its experts: FP4 codes in blocks of 32, each with a power of two for
//! its scale.

use ops::{E2M1, Float, Form, Result, Stored, bail};

use super::quantized::{QuantizedReader, ScaleReader, packed_rows};
use super::{Format, ModuleTensors, QuantScheme};
use crate::Config;
use crate::settings::Setting;
use crate::tensor::Dtype;

pub const FORMAT: Format = Format {
    methods: &["mxfp4"],
    settings: &[Setting::Any("dequantize")],
    read,
    declared,
    variant: |_, _| None,
};

const BLOCK: usize = 32;

fn declared(_: &Config, module: &str) -> Result<QuantScheme> {
    let form = if module.contains(".experts.") {
        Form::Codebook
    } else {
        Form::Dense(Float::Bf16)
    };
    Ok(QuantScheme::new(form, Some(BLOCK), Float::Bf16))
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let Some(codes) = module.get("blocks") else {
        return Ok(None);
    };
    let outputs = module.outputs;
    let blocks = module.inputs.div_ceil(BLOCK);
    let mut codes = module.expect(codes, Dtype::U8, &[outputs, blocks, BLOCK / 2])?;
    codes.shape = vec![outputs, blocks * BLOCK / 2];
    let exponents = module.expect(module.require("scales")?, Dtype::U8, &[outputs, blocks])?;
    let read = move |rows: &_| {
        let stored = exponents.rows(rows, blocks)?;
        if stored.contains(&u8::MAX) {
            bail!(
                "not-finite",
                "{exponents} has a scale that is not a number; download or quantize it again"
            );
        }
        Ok(stored
            .into_iter()
            .map(|exponent| 2f64.powi(i32::from(exponent) - 127) as f32)
            .collect())
    };
    let scales = ScaleReader {
        group: BLOCK,
        float: Float::Bf16,
        read: Box::new(read),
    };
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
