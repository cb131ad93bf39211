//! torchao's tensor subclasses. Safetensors files keep a subclass as `_weight_*` tensors and a
//! description in their metadata, and the pickle container lays its subclasses out in the same way.

use ops::{Float, Form, Result, Stored, Zero, bail};
use serde_json::Value;

use super::quantized::{
    Grid, Quantized, Rows, Scales, columns, gather, packed_rows, plain_integers,
};
use super::{Format, Module, Scheme, fp8, misshapen, torch_cpu_int4};
use crate::Config;
use crate::settings::Setting;
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["torchao"],
    settings: SETTINGS,
    read,
    declared,
};

/// The recipe is not held against a list, since each tensor's own description says what it is.
const SETTINGS: &[Setting] = &[Setting::Any(
    "quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights",
)];

const TINYGEMM: Form = Form::Affine {
    bits: 4,
    zero: Zero::Fixed(8),
    offset: true,
};

fn declared(config: &Config, _module: &str) -> Result<Scheme> {
    let recipe = config
        .raw("quant_type")
        .map(Value::to_string)
        .unwrap_or_default()
        .to_lowercase();
    let digits = recipe
        .split("\"group_size\":")
        .nth(1)
        .and_then(|rest| rest.split(|letter: char| !letter.is_ascii_digit()).next());
    let group = digits
        .and_then(|digits| digits.parse().ok())
        .filter(|&size| size > 0);
    let scheme = match () {
        () if ["int2", "int3", "int4"]
            .iter()
            .any(|narrow| recipe.contains(narrow)) =>
        {
            Scheme::new(TINYGEMM, group.or(Some(128)), Float::Bf16)
        }
        () if recipe.contains("float8") => Scheme::new(Form::Fp8, None, Float::F32),
        () if recipe.contains("int8") => Scheme::new(Form::symmetric(8), group, Float::Bf16),
        () => return Err(config.invalid("quant_type", "an int8, int4 or float8 recipe")),
    };
    Ok(Scheme {
        input_scaled: recipe.contains("smoothquant") || recipe.contains("awq"),
        ..scheme
    })
}

/// One subclass: its description, and where its tensors are.
struct Subclass<'a> {
    module: &'a Module<'a>,
    description: &'a Value,
    prefix: String,
}

fn read(module: &Module) -> Result<Option<Stored>> {
    // Stacked experts are a parameter in their own right, and not a module's `weight`.
    let parameter = module
        .checkpoint
        .metadata(module.name)
        .and(module.name.rsplit_once('.'))
        .unwrap_or((module.name, "weight"));
    let description = module
        .checkpoint
        .metadata(&format!("{}.{}", parameter.0, parameter.1));
    let description = description
        .and_then(|text| crate::parse_json("a tensor's description", text).ok())
        .unwrap_or_default();
    let mut subclass = Subclass {
        module,
        description: &description,
        prefix: format!("{}._{}_", parameter.0, parameter.1),
    };
    if matches!(subclass.class(), "" | "Tensor") && subclass.get("qdata").is_none() {
        return Ok(None);
    }
    // The first version wraps the weight once for each thing that it does to activations.
    let mut divisor = None;
    while subclass.attribute("original_weight_tensor").is_object() {
        if subclass.class() == "WeightTensorWithLinearActivationScaleMetadata" {
            divisor = Some(subclass.require("scale")?);
        }
        subclass.skip(&["scale", "zero_point"]);
        subclass = subclass.inner("original_weight_tensor");
    }
    subclass.skip(&["act_quant_scale", "act_quant_zero_point"]);
    let mut quantized = subclass.weight()?;
    if let Some((tensor, divides)) = divisor
        .map(|tensor| (tensor, true))
        .or(subclass.get("act_pre_scale").map(|tensor| (tensor, false)))
    {
        let tensor = tensor.with_shape(&[module.inputs])?;
        quantized.input_scale = Some(Box::new(move || {
            let scales = tensor
                .floats(0..tensor.len())?
                .into_iter()
                .map(|scale| if divides { scale.recip() } else { scale });
            let scales: Vec<f32> = scales.collect();
            if scales.iter().any(|scale| !scale.is_finite()) {
                bail!(
                    "not-finite",
                    "{tensor} divides by zero; quantize the model again"
                );
            }
            Ok(scales)
        }));
    }
    quantized.into_stored(module, "torchao")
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
            .tensor(&format!("{}{name}", self.prefix))
            .cloned()
    }

    fn require(&self, name: &str) -> Result<Tensor> {
        self.get(name).ok_or_else(|| {
            self.module
                .checkpoint
                .missing(&format!("{}{name}", self.prefix))
        })
    }

    fn skip(&self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.get(name)));
    }

    /// Rows and columns that share a scale.
    fn block(&self) -> Option<[usize; 2]> {
        let sizes = self
            .attribute("block_size")
            .as_array()?
            .last_chunk::<2>()?
            .each_ref();
        let [rows, columns] = sizes.map(|size| {
            size.as_u64()
                .filter(|&size| size > 0)
                .map(|size| size as usize)
        });
        Some([rows?, columns?])
    }

    /// The scales may have lost their shape, so the subclass's own block size comes first.
    fn grid(&self, scales: &Tensor) -> Result<Grid> {
        self.block()
            .and_then(|block| Grid::of_blocks(self.module, scales, block))
            .map_or_else(|| Grid::of(self.module, scales), Ok)
    }

    fn weight(&self) -> Result<Quantized> {
        let storage = self.inner("tensor_impl");
        match (self.class(), storage.class()) {
            ("Int8Tensor" | "IntxUnpackedToInt8Tensor", _) => {
                let is_narrow = matches!(
                    self.attribute("target_dtype")["_data"].as_str(),
                    Some("int1" | "int2" | "int3" | "int4")
                );
                self.integers(self, "qdata", if is_narrow { 4 } else { 8 }, true)
            }
            ("Float8Tensor", _) => self.floats(self, "qdata"),
            ("Int4Tensor", _) => self.packed_pairs(),
            ("Int4TilePackedTo4dTensor", _) => {
                self.tiled(self.require("qdata")?, self.require("scale_and_zero")?)
            }
            ("Int4OpaqueTensor", _) if self.get("qzeros").is_none() => {
                self.for_cpu(self.require("qdata")?, self.require("scale_and_zero")?)
            }
            (_, "Int4CPUAQTTensorImpl") => self.for_cpu(
                storage.require("packed_weight")?,
                storage.require("scale_and_zero")?,
            ),
            (_, "PlainAQTTensorImpl" | "QDQTensorImpl") => {
                let least = self.attribute("quant_min").as_i64();
                let most = self.attribute("quant_max").as_i64();
                let is_signed = least
                    .map_or(storage.require("int_data")?.dtype != Dtype::U8, |least| {
                        least < 0
                    });
                let is_narrow = least.zip(most).is_some_and(|(least, most)| {
                    if is_signed {
                        least >= -8 && most < 8
                    } else {
                        most < 16
                    }
                });
                self.integers(
                    &storage,
                    "int_data",
                    if is_narrow { 4 } else { 8 },
                    is_signed,
                )
            }
            (_, "Float8AQTTensorImpl") if storage.attribute("transposed") != true => {
                self.floats(&storage, "float8_data")
            }
            (_, "TensorCoreTiledAQTTensorImpl") => self.tiled(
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

    fn floats(&self, storage: &Self, codes: &str) -> Result<Quantized> {
        let scales = storage.require("scale")?;
        Ok(Quantized::new(
            Form::Fp8,
            fp8::codes(self.module, storage.require(codes)?)?,
            Scales::on(self.grid(&scales)?, scales)?,
        ))
    }

    fn integers(
        &self,
        storage: &Self,
        codes: &str,
        bits: u8,
        is_signed: bool,
    ) -> Result<Quantized> {
        let codes = storage
            .require(codes)?
            .with_shape(&[self.module.outputs, self.module.inputs])?;
        let scales = storage.require("scale")?;
        let grid = self.grid(&scales)?;
        let middle = 1 << (bits - 1);
        if matches!(codes.dtype, Dtype::Float(_) | Dtype::Other(_)) {
            return Err(self.module.unknown());
        }
        let is_listed = self.description["_tensor_data_names"]
            .as_array()
            .is_some_and(|names| names.contains(&"zero_point".into()));
        let zeros = if is_listed {
            Some(storage.require("zero_point")?)
        } else {
            storage.get("zero_point")
        };
        let shift = if is_signed { middle } else { 0 };
        // ZeroPointDomain.FLOAT: the "zero" is added after scaling.
        let Some(offsets) = zeros
            .clone()
            .filter(|_| self.attribute("zero_point_domain")["_data"][0] == 2)
        else {
            return plain_integers(grid, [codes, scales], zeros, shift, bits);
        };
        if offsets.len() != scales.len() || offsets.dtype != scales.dtype {
            return Err(misshapen(&offsets, &scales.shape));
        }
        let form = Form::Affine {
            bits,
            zero: Zero::Fixed(middle as u8),
            offset: true,
        };
        Ok(Quantized {
            form,
            offsets: Some(Scales::on(grid, offsets)?.read),
            ..plain_integers(grid, [codes, scales], None, shift, bits)?
        })
    }

    /// Two signed codes a byte, with scales and offsets `[groups, outputs]`.
    fn packed_pairs(&self) -> Result<Quantized> {
        let Module {
            outputs, inputs, ..
        } = *self.module;
        let codes = self
            .require("qdata")?
            .with_shape(&[outputs, inputs.div_ceil(2)])?;
        let scales = self.require("scale")?;
        let offsets =
            self.module
                .expect(self.require("zero_point")?, scales.dtype, &scales.shape)?;
        if codes.dtype.bytes() != 1 {
            return Err(self.module.unknown());
        }
        let signed = packed_rows(codes, 4, inputs);
        let codes: Rows<u8> =
            Box::new(move |rows| Ok(signed(rows)?.into_iter().map(|code| code ^ 8).collect()));
        let offsets = Some(Scales::by_column(self.module, offsets)?.read);
        Ok(Quantized {
            offsets,
            ..Quantized::new(TINYGEMM, codes, Scales::by_column(self.module, scales)?)
        })
    }

    fn for_cpu(&self, codes: Tensor, pairs: Tensor) -> Result<Quantized> {
        let &Module {
            outputs, inputs, ..
        } = self.module;
        let group = self.block().ok_or_else(|| self.module.unknown())?[1];
        if outputs % 2 != 0 || inputs % 2 != 0 {
            return Err(self.module.unknown());
        }
        let codes = self
            .module
            .expect(codes, Dtype::U8, &[outputs, inputs / 2])?;
        let groups = inputs.div_ceil(group);
        let pairs = pairs.with_shape(&[groups, outputs, 2])?;
        let half = |which: usize| {
            columns(pairs.clone(), groups, outputs * 2, move |row| {
                row * 2 + which
            })
        };
        let codes = torch_cpu_int4::codes(codes, group, half(0), half(1));
        let scales = Scales {
            group,
            float: pairs.float()?,
            read: half(0),
        };
        Ok(Quantized {
            offsets: Some(half(1)),
            ..Quantized::new(TINYGEMM, codes, scales)
        })
    }

    /// The order in which a GPU's threads hold tiles of 8 outputs by 16 inputs. Both dimensions may
    /// be padded.
    fn tiled(&self, codes: Tensor, pairs: Tensor) -> Result<Quantized> {
        let &Module {
            outputs, inputs, ..
        } = self.module;
        let group = self.block().ok_or_else(|| self.module.unknown())?[1];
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
        if !matches!(pairs.shape[..], [count, rows, 2] if count >= groups && rows == tiles * 8) {
            return Err(misshapen(&pairs, &[groups, tiles * 8, 2]));
        }
        let codes: Rows<u8> = Box::new(move |rows| {
            let first = rows.start / 8;
            let bytes = codes.rows(&(first..rows.end.div_ceil(8)), spans * 32 * words)?;
            Ok(gather(rows, inputs, |row, input| {
                let span = input / 32 / words;
                let word = input / 32 % words;
                let thread = row % 8 * 4 + input % 8 / 2;
                let nibble = input % 32 / 8 + input % 2 * 4;
                bytes[((((row / 8 - first) * spans + span) * 32 + thread) * words + word) * 4
                    + nibble / 2]
                    >> (nibble % 2 * 4)
                    & 15
            }))
        });
        let half = |which: usize| {
            columns(pairs.clone(), groups, tiles * 16, move |row| {
                row * 2 + which
            })
        };
        Ok(Quantized {
            offsets: Some(half(1)),
            ..Quantized::new(
                TINYGEMM,
                codes,
                Scales {
                    group,
                    float: pairs.float()?,
                    read: half(0),
                },
            )
        })
    }
}
