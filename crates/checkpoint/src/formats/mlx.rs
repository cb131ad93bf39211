//! MLX: codes packed along the inputs in `weight`, with `scales` and, in the affine mode, `biases`.

use ops::{Float, Form, Result, Stored};

use super::nvfp4::{self, GlobalScale};
use super::packing::Packing;
use super::per_module::{self, ModuleSettings};
use super::quantized::{QuantizedReader, ScaleGrid, ScaleReader, kernel_bits, packed_rows};
use super::{Format, ModuleTensors, QuantScheme, declared_group_size, fp8, misshapen, mxfp4};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf, Sections};
use crate::tensor::Dtype;

pub const FORMAT: Format = Format {
    methods: &["mlx"],
    settings: &[AllOf(MODULE), Sections("quantized_layers", MODULE)],
    read,
    declared,
    variant: per_module::variant,
};

const MODULE: &[Setting] = &[
    OneOf("mode", "affine mxfp4 mxfp8 nvfp4"),
    OneOf("bits", "1 2 3 4 5 6 8 16"),
    Any("group_size global_scale"),
];

const WIDTHS: [u8; 7] = [1, 2, 3, 4, 5, 6, 8];

fn declared(config: &Config, module: &str) -> Result<QuantScheme> {
    // A module's own settings replace all of the model's.
    let settings = ModuleSettings::of(config, module)?;
    let config = settings.overrides().unwrap_or(config);
    Ok(match config.or("mode", String::new())?.as_str() {
        "mxfp4" => mxfp4::SCHEME,
        "mxfp8" => fp8::MXFP8,
        "nvfp4" => nvfp4::SCHEME,
        _ => match config.or("bits", 4usize)? {
            bits @ ..=8 => QuantScheme::new(
                Form::with_offsets(kernel_bits(bits as u8)),
                declared_group_size(config, "group_size")?.or(Some(64)),
                Float::Bf16,
            ),
            _ => QuantScheme::DENSE,
        },
    })
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let is_marked = module.dtype("scales").is_some() || module.checkpoint.declared.is(&FORMAT);
    if module.weight_dtype() != Some(Dtype::I32) || !is_marked {
        return Ok(None);
    }
    let &ModuleTensors {
        outputs, inputs, ..
    } = module;
    let codes = module.weight().ok_or_else(|| module.unknown())?;
    let mut scales = module.require("scales")?;
    let declared_bits = module.declared().map(|scheme| scheme.form.bits() as u8);
    let words = |bits| Packing::stream(bits).words(inputs);
    let mut widths = declared_bits
        .into_iter()
        .filter(|&bits| bits <= 8)
        .chain(WIDTHS);
    // If none fits, the shape check reports it.
    let bits = widths
        .find(|&bits| codes.shape.last() == Some(&words(bits)))
        .or(declared_bits)
        .unwrap_or(4);
    let codes = codes.with_shape(&[outputs, words(bits)])?;
    let groups = scales.shape.last().copied().unwrap_or(1);
    let group = module.group_size(&scales, groups)?;
    let grid = ScaleGrid::of_blocks(module, &scales, 1, group)
        .ok_or_else(|| misshapen(&scales, &[outputs, groups]))?;
    let unpacked = |codes| packed_rows(codes, Packing::stream(bits), inputs);

    // Bytes are E4M3 or E8M0, which only the group size tells apart.
    let (quantized, format) = match (scales.dtype, bits, group) {
        (Dtype::U8, 4, nvfp4::BLOCK) => {
            scales.dtype = Dtype::Float(Float::E4m3);
            let scales = ScaleReader::on(grid, scales)?;
            let global = module.get("global_scale").map(GlobalScale::Maximum);
            (
                nvfp4::quantized(unpacked(codes), scales, global)?,
                "mlx nvfp4",
            )
        }
        (Dtype::U8, 4, mxfp4::BLOCK) => {
            let scales = ScaleReader::on(grid, scales)?;
            (
                nvfp4::quantized(unpacked(codes), scales, None)?,
                "mlx mxfp4",
            )
        }
        (Dtype::U8, 8, mxfp4::BLOCK) => {
            let scales = ScaleReader::on(grid, scales)?;
            let codes = fp8::checked_rows(codes);
            (QuantizedReader::new(Form::Fp8, codes, scales), "mlx mxfp8")
        }
        (Dtype::Float(_), ..) => {
            let biases = module.expect(module.require("biases")?, scales.dtype, &scales.shape)?;
            let form = Form::with_offsets(kernel_bits(bits));
            let quantized = QuantizedReader {
                offsets: Some(ScaleReader::on(grid, biases)?.read),
                ..QuantizedReader::new(form, unpacked(codes), ScaleReader::on(grid, scales)?)
            };
            (quantized, "mlx")
        }
        _ => return Err(module.unknown()),
    };
    quantized.into_stored(module, format)
}
