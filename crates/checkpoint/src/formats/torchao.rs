//! torchao's tensor subclasses. Safetensors files keep a subclass as `_weight_*` tensors and a
//! description in their metadata, and the pickle container lays its subclasses out in the same way.

use ops::{Float, Form, Result, Stored, ZeroPoint, bail};
use serde_json::Value;

use super::nvfp4::{self, GlobalScale};
use super::quantized::{
    QuantizedReader, RowReader, ScaleGrid, ScaleReader, columns, gather, integer_form, kernel_bits,
    nibbles, reordered, signed_nibbles, unpacked_integers,
};
use super::{Format, ModuleTensors, QuantScheme, fp8, misshapen, mxfp4, torch_cpu_int4};
use crate::Config;
use crate::settings::Setting;
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["torchao"],
    settings: SETTINGS,
    read,
    declared,
    variant: |_, _| Some(0),
};

/// The recipe is not checked, since each tensor's description gives its format.
const SETTINGS: &[Setting] = &[Setting::Any(
    "quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights",
)];

const TINYGEMM: Form = Form::Affine {
    bits: 4,
    zero: ZeroPoint::Fixed(8),
    offset: true,
};

fn declared(config: &Config, _module: &str) -> Result<QuantScheme> {
    let recipe = config
        .raw("quant_type")
        .map(Value::to_string)
        .unwrap_or_default()
        .to_lowercase();
    let digits = recipe.split("\"group_size\":").nth(1).and_then(|rest| {
        rest.split(|character: char| !character.is_ascii_digit())
            .next()
    });
    let group = digits
        .and_then(|digits| digits.parse().ok())
        .filter(|&size| size > 0);
    let narrow_bits = (1..8).find(|bits| recipe.contains(&format!("int{bits}")));
    let scheme = if recipe.contains("nvfp4") {
        nvfp4::SCHEME
    } else if recipe.contains("mxweight") || recipe.contains("mxfpinference") {
        let weights = recipe.split("\"weight_dtype\"").nth(1).unwrap_or_default();
        let weights = weights.split('}').next().unwrap_or_default();
        if weights.contains("float4") {
            mxfp4::SCHEME
        } else {
            fp8::MXFP8
        }
    } else if let Some(bits) = narrow_bits {
        if recipe.contains("intx") {
            QuantScheme::new(integer_form(bits, true), group, Float::Bf16)
        } else {
            QuantScheme::new(TINYGEMM, group.or(Some(128)), Float::Bf16)
        }
    } else if recipe.contains("float8") {
        QuantScheme::new(Form::Fp8, None, Float::F32)
    } else if recipe.contains("int8") {
        QuantScheme::new(Form::symmetric(8), group, Float::Bf16)
    } else {
        return Err(config.invalid("quant_type", "a recipe for integers, float8, MX or NVFP4"));
    };
    Ok(QuantScheme {
        input_scaled: recipe.contains("smoothquant") || recipe.contains("awq"),
        ..scheme
    })
}

/// One subclass: its description, and where its tensors are.
struct Subclass<'a> {
    module: &'a ModuleTensors<'a>,
    description: &'a Value,
    prefix: String,
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    // Stacked experts are a bare parameter, not a module's `weight`.
    let is_bare = module.checkpoint.metadata(module.name).is_some();
    let (parent, parameter) = match module.name.rsplit_once('.') {
        Some(parts) if is_bare => parts,
        _ => (module.name, "weight"),
    };
    let description = module.checkpoint.metadata(&[parent, parameter].join("."));
    let description = description
        .and_then(|text| crate::parse_json("a tensor's description", text).ok())
        .unwrap_or_default();
    let mut subclass = Subclass {
        module,
        description: &description,
        prefix: [parent, "._", parameter, "_"].concat(),
    };
    if matches!(subclass.class(), "" | "Tensor") && subclass.get("qdata").is_none() {
        return Ok(None);
    }
    // torchao's v1 layouts wrap the weight once for each transform of the activations.
    let mut divisor = None;
    while subclass.attribute("original_weight_tensor").is_object() {
        if subclass.class() == "WeightTensorWithLinearActivationScaleMetadata" {
            divisor = Some(subclass.require("scale")?);
        }
        subclass.skip(&["scale", "zero_point"]);
        subclass = subclass.inner("original_weight_tensor");
    }
    subclass.skip(&[
        "act_quant_scale",
        "act_quant_zero_point",
        "act_per_tensor_scale",
    ]);
    let mut quantized = subclass.weight()?;
    let factor = subclass.get("act_pre_scale");
    let divides = divisor.is_some();
    if let Some(tensor) = divisor.or(factor) {
        let tensor = tensor.with_shape(&[module.inputs])?;
        quantized.input_scale = Some(Box::new(move || read_input_scale(&tensor, divides)));
    }
    quantized.into_stored(module, "torchao")
}

fn read_input_scale(tensor: &Tensor, divides: bool) -> Result<Vec<f32>> {
    let mut scales = tensor.floats(0..tensor.len())?;
    if divides {
        for scale in &mut scales {
            *scale = scale.recip();
        }
    }
    if scales.iter().any(|scale| !scale.is_finite()) {
        bail!(
            "not-finite",
            "{tensor} divides by zero; quantize the model again"
        );
    }
    Ok(scales)
}

/// The weights that share a scale.
#[derive(Clone, Copy)]
struct BlockSize {
    rows: usize,
    columns: usize,
}

/// Readers for tinygemm's `scale_and_zero`, which is `[groups, rows, 2]`.
struct ScalesAndZeros {
    tensor: Tensor,
    groups: usize,
    rows: usize,
}

impl ScalesAndZeros {
    fn scales(&self) -> RowReader<f32> {
        columns(self.tensor.clone(), self.groups, self.rows * 2, |row| {
            row * 2
        })
    }

    /// These zeros are floats that are added after scaling.
    fn offsets(&self) -> RowReader<f32> {
        columns(self.tensor.clone(), self.groups, self.rows * 2, |row| {
            row * 2 + 1
        })
    }

    fn with_codes(&self, codes: RowReader<u8>, group: usize) -> Result<QuantizedReader> {
        let scales = ScaleReader {
            group,
            float: self.tensor.float()?,
            read: self.scales(),
        };
        Ok(QuantizedReader {
            offsets: Some(self.offsets()),
            ..QuantizedReader::new(TINYGEMM, codes, scales)
        })
    }
}

impl<'a> Subclass<'a> {
    fn class(&self) -> &'a str {
        self.description["_type"].as_str().unwrap_or_default()
    }

    fn attribute(&self, name: &str) -> &'a Value {
        &self.description["_data"][name]
    }

    fn inner(&self, name: &str) -> Self {
        Self {
            module: self.module,
            description: self.attribute(name),
            prefix: format!("{}{name}.", self.prefix),
        }
    }

    fn get(&self, name: &str) -> Option<Tensor> {
        self.module
            .checkpoint
            .tensor(&[&self.prefix, name].concat())
            .cloned()
    }

    fn require(&self, name: &str) -> Result<Tensor> {
        self.get(name).ok_or_else(|| {
            self.module
                .checkpoint
                .missing(&format!("{}{name}", self.prefix))
        })
    }

    /// A tensor that is required only if the description lists it.
    fn optional(&self, name: &str) -> Result<Option<Tensor>> {
        let names = self.description["_tensor_data_names"].as_array();
        if names.is_some_and(|names| names.contains(&name.into())) {
            return self.require(name).map(Some);
        }
        Ok(self.get(name))
    }

    fn skip(&self, names: &[&str]) {
        for name in names {
            self.get(name);
        }
    }

    fn block_size(&self) -> Option<BlockSize> {
        let [rows, columns] = self.attribute("block_size").as_array()?.last_chunk()?;
        let size = |value: &Value| {
            value
                .as_u64()
                .filter(|&size| size > 0)
                .map(|size| size as usize)
        };
        Some(BlockSize {
            rows: size(rows)?,
            columns: size(columns)?,
        })
    }

    /// The scales may have lost their shape, so the subclass's own block size comes first.
    fn grid(&self, scales: &Tensor) -> Result<ScaleGrid> {
        self.block_size()
            .and_then(|block| ScaleGrid::of_blocks(self.module, scales, block.rows, block.columns))
            .map_or_else(|| ScaleGrid::of(self.module, scales), Ok)
    }

    fn weight(&self) -> Result<QuantizedReader> {
        let storage = self.inner("tensor_impl");
        match (self.class(), storage.class()) {
            ("Int8Tensor" | "IntxUnpackedToInt8Tensor", _) => {
                let dtype = &self.attribute("target_dtype")["_data"];
                let bits = (1..8).find(|bits| *dtype == format!("int{bits}"));
                self.integers(self, "qdata", bits.unwrap_or(8), true)
            }
            ("MXTensor", _) => self.mx(),
            ("NVFP4Tensor", _) => self.nvfp4(),
            ("Float8Tensor", _) => self.float8(self, "qdata"),
            ("Int4Tensor", _) => self.int4_plain(),
            ("Int4TilePackedTo4dTensor", _) => {
                self.int4_tiled(self.require("qdata")?, self.require("scale_and_zero")?)
            }
            ("Int4OpaqueTensor", _) if self.get("qzeros").is_none() => {
                self.int4_cpu(self.require("qdata")?, self.require("scale_and_zero")?)
            }
            (_, "Int4CPUAQTTensorImpl") => self.int4_cpu(
                storage.require("packed_weight")?,
                storage.require("scale_and_zero")?,
            ),
            (_, "PlainAQTTensorImpl" | "QDQTensorImpl") => {
                let quant_min = self.attribute("quant_min").as_i64();
                let quant_max = self.attribute("quant_max").as_i64();
                let dtype = storage.require("int_data")?.dtype;
                let is_signed = quant_min.map_or(dtype != Dtype::U8, |min| min < 0);
                let is_narrow = match (quant_min, quant_max) {
                    (Some(min), Some(max)) if is_signed => min >= -8 && max < 8,
                    (Some(_), Some(max)) => max < 16,
                    _ => false,
                };
                self.integers(
                    &storage,
                    "int_data",
                    if is_narrow { 4 } else { 8 },
                    is_signed,
                )
            }
            (_, "Float8AQTTensorImpl") if storage.attribute("transposed") != true => {
                self.float8(&storage, "float8_data")
            }
            (_, "TensorCoreTiledAQTTensorImpl") => self.int4_tiled(
                storage.require("packed_weight")?,
                storage.require("scale_and_zero")?,
            ),
            ("", _) => Err(self
                .module
                .unsupported("torchao tensors without the metadata that describes them")),
            (class, storage) => Err(self
                .module
                .unsupported(format!("torchao's {class} {storage}").trim_end())),
        }
    }

    fn float8(&self, storage: &Self, codes: &str) -> Result<QuantizedReader> {
        let scales = storage.require("scale")?;
        Ok(QuantizedReader::new(
            Form::Fp8,
            fp8::codes(self.module, storage.require(codes)?)?,
            ScaleReader::on(self.grid(&scales)?, scales)?,
        ))
    }

    fn mx(&self) -> Result<QuantizedReader> {
        let codes = self.require("qdata")?;
        let scales = self.block_scales(Dtype::U8)?;
        let dtype = self.attribute("elem_dtype");
        match dtype["_data"].as_str().or(dtype.as_str()) {
            Some("float4_e2m1fn_x2") => {
                nvfp4::quantized(nibbles(self.module, codes)?, scales, None)
            }
            Some("float8_e4m3fn") => {
                let codes = fp8::codes(self.module, codes)?;
                Ok(QuantizedReader::new(Form::Fp8, codes, scales))
            }
            other => Err(self.module.unsupported(format_args!(
                "torchao's MXTensor of {:.80}",
                other.unwrap_or("no type")
            ))),
        }
    }

    fn nvfp4(&self) -> Result<QuantizedReader> {
        let codes = nibbles(self.module, self.require("qdata")?)?;
        let scales = self.block_scales(Dtype::Float(Float::E4m3))?;
        let global = self.optional("per_tensor_scale")?;
        nvfp4::quantized(codes, scales, global.map(GlobalScale::Factor))
    }

    /// The scales of MX and NVFP4 tensors. Swizzled ones lie in tiles of 128 rows by 4 groups, as
    /// Blackwell's tensor cores read them.
    fn block_scales(&self, dtype: Dtype) -> Result<ScaleReader> {
        let module = self.module;
        let mut scales = self.require("scale")?;
        let group = self
            .attribute("block_size")
            .as_u64()
            .filter(|&size| size > 0);
        let Some(group) = group.filter(|_| scales.dtype == dtype) else {
            return Err(module.unknown());
        };
        let group = group as usize;
        let groups = module.inputs.div_ceil(group);
        if self.attribute("is_swizzled_scales") != true {
            let grid = ScaleGrid::of_blocks(module, &scales, 1, group);
            let grid = grid.ok_or_else(|| misshapen(&scales, &[module.outputs, groups]))?;
            return ScaleReader::on(grid, scales);
        }
        let tiles_in_row = groups.div_ceil(4);
        let shape = [module.outputs.div_ceil(128) * 32, tiles_in_row * 16];
        if scales.len() != shape[0] * shape[1] {
            return Err(misshapen(&scales, &shape));
        }
        if dtype == Dtype::U8 {
            scales.dtype = Dtype::Float(Float::E8m0);
        }
        let index = move |row: usize, group: usize| {
            let tile = row / 128 * tiles_in_row + group / 4;
            tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4
        };
        Ok(ScaleReader {
            group,
            float: scales.float()?,
            read: reordered(move || scales.floats(0..scales.len()), groups, index),
        })
    }

    fn integers(
        &self,
        storage: &Self,
        codes: &str,
        bits: u8,
        is_signed: bool,
    ) -> Result<QuantizedReader> {
        let codes = storage
            .require(codes)?
            .with_shape(&[self.module.outputs, self.module.inputs])?;
        let scales = storage.require("scale")?;
        let grid = self.grid(&scales)?;
        let middle = 1 << (bits - 1);
        if matches!(codes.dtype, Dtype::Float(_) | Dtype::Other(_)) {
            return Err(self.module.unknown());
        }
        let zeros = storage.optional("zero_point")?;
        let shift = if is_signed { middle } else { 0 };
        // ZeroPointDomain.FLOAT: the "zero" is added after scaling.
        let has_float_zeros = self.attribute("zero_point_domain")["_data"][0] == 2;
        let offsets = match zeros {
            Some(offsets) if has_float_zeros => offsets,
            zeros => return unpacked_integers(grid, codes, scales, zeros, shift, bits),
        };
        if offsets.len() != scales.len() || offsets.dtype != scales.dtype {
            return Err(misshapen(&offsets, &scales.shape));
        }
        let form = Form::Affine {
            bits: kernel_bits(bits),
            zero: ZeroPoint::Fixed(middle as u8),
            offset: true,
        };
        Ok(QuantizedReader {
            form,
            offsets: Some(ScaleReader::on(grid, offsets)?.read),
            ..unpacked_integers(grid, codes, scales, None, shift, bits)?
        })
    }

    /// Two signed codes a byte, with scales and offsets `[groups, outputs]`.
    fn int4_plain(&self) -> Result<QuantizedReader> {
        let codes = signed_nibbles(self.module, self.require("qdata")?)?;
        let scales = self.require("scale")?;
        let offsets =
            self.module
                .expect(self.require("zero_point")?, scales.dtype, &scales.shape)?;
        let offsets = Some(ScaleReader::by_column(self.module, offsets)?.read);
        Ok(QuantizedReader {
            offsets,
            ..QuantizedReader::new(
                TINYGEMM,
                codes,
                ScaleReader::by_column(self.module, scales)?,
            )
        })
    }

    fn int4_cpu(&self, codes: Tensor, scale_and_zero: Tensor) -> Result<QuantizedReader> {
        let &ModuleTensors {
            outputs, inputs, ..
        } = self.module;
        let group = self
            .block_size()
            .ok_or_else(|| self.module.unknown())?
            .columns;
        if outputs % 2 != 0 || inputs % 2 != 0 {
            return Err(self.module.unknown());
        }
        let codes = self
            .module
            .expect(codes, Dtype::U8, &[outputs, inputs / 2])?;
        let groups = inputs.div_ceil(group);
        let tensor = scale_and_zero.with_shape(&[groups, outputs, 2])?;
        let params = ScalesAndZeros {
            tensor,
            groups,
            rows: outputs,
        };
        let codes = torch_cpu_int4::codes(codes, group, params.scales(), params.offsets());
        params.with_codes(codes, group)
    }

    /// The tensor-core layout: tiles of 8 outputs by 16 inputs, in the order in which a GPU's
    /// threads hold them. Both dimensions may be padded.
    fn int4_tiled(&self, codes: Tensor, scale_and_zero: Tensor) -> Result<QuantizedReader> {
        let &ModuleTensors {
            outputs, inputs, ..
        } = self.module;
        let group = self
            .block_size()
            .ok_or_else(|| self.module.unknown())?
            .columns;
        let tiles = outputs.div_ceil(8);
        let groups = inputs.div_ceil(group);
        let (spans, words) = match codes.shape[..] {
            [rows, spans, 32, words]
                if rows == tiles && spans * words * 32 >= inputs && codes.dtype == Dtype::I32 =>
            {
                (spans, words)
            }
            _ => return Err(misshapen(&codes, &[tiles, inputs.div_ceil(128), 32, 4])),
        };
        match scale_and_zero.shape[..] {
            [count, rows, 2] if count >= groups && rows == tiles * 8 => {}
            _ => return Err(misshapen(&scale_and_zero, &[groups, tiles * 8, 2])),
        }
        let codes: RowReader<u8> = Box::new(move |rows| {
            let first = rows.start / 8;
            let bytes = codes.rows(&(first..rows.end.div_ceil(8)), spans * 32 * words)?;
            Ok(gather(rows, inputs, |row, input| {
                let span = input / 32 / words;
                let word = input / 32 % words;
                let thread = row % 8 * 4 + input % 8 / 2;
                let nibble = input % 32 / 8 + input % 2 * 4;
                let tile = row / 8 - first;
                let word_index = ((tile * spans + span) * 32 + thread) * words + word;
                bytes[word_index * 4 + nibble / 2] >> (nibble % 2 * 4) & 15
            }))
        });
        let params = ScalesAndZeros {
            tensor: scale_and_zero,
            groups,
            rows: tiles * 8,
        };
        params.with_codes(codes, group)
    }
}
