//! The ways in which compressed-tensors stores a weight, and what its config says of each.

use std::borrow::Cow;

use ops::{Float, Form, Weight, WeightSpec};
use serde_json::{Value, json};

use crate::tensor::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// A scale for each row, and for each token's activations.
    W8A8,
    W8A16,
    /// As `W8A8`.
    Fp8,
    /// A scale and a zero for each group.
    W4A16 {
        group: usize,
    },
    /// NVFP4 weights. The levels must be FP4's, over a scale for the whole weight.
    Nvfp4,
}

/// The end of its name, its type, its shape and its bytes.
type Part<'a> = (&'static str, Dtype, Vec<usize>, Cow<'a, [u8]>);

impl Scheme {
    /// `float` is the model's own type, to which other libraries convert scales as they load them.
    pub fn spec(self, outputs: usize, inputs: usize, float: Float) -> WeightSpec {
        let (form, group, scale) = match self {
            Self::W8A8 | Self::W8A16 => (Form::symmetric(8), inputs, float),
            Self::Fp8 => (Form::Fp8, inputs, float),
            Self::W4A16 { group } => (Form::with_zeros(4), group, float),
            Self::Nvfp4 => (Form::Codebook, 16, Float::E4m3),
        };
        WeightSpec::quantized(outputs, inputs, form, group, scale)
    }

    /// Whether a `quantization_config` is, key for key, one that `config` gives. Other tools write
    /// more keys. `quantize --force` knows earlier releases' folders by this, so it must go on
    /// taking what they wrote.
    pub(super) fn wrote(config: &Value) -> bool {
        let group = config["config_groups"]["group_0"]["weights"]["group_size"]
            .as_u64()
            .unwrap_or_default() as usize;
        let schemes = [
            Self::W8A8,
            Self::W8A16,
            Self::Fp8,
            Self::W4A16 { group },
            Self::Nvfp4,
        ];
        schemes
            .into_iter()
            .any(|scheme| scheme.config(&config["ignore"]) == *config)
    }

    pub(super) fn config(self, ignore: &Value) -> Value {
        let numbers = |bits: u8, kind: &str, strategy: &str, group: Option<usize>| {
            json!({
                "num_bits": bits, "type": kind, "strategy": strategy, "group_size": group,
                "symmetric": strategy != "group", "dynamic": strategy == "token",
            })
        };
        let per_token = |kind| numbers(8, kind, "token", None);
        let (format, mut weights, inputs) = match self {
            Self::W8A8 => (
                "int-quantized",
                numbers(8, "int", "channel", None),
                per_token("int"),
            ),
            Self::W8A16 => (
                "pack-quantized",
                numbers(8, "int", "channel", None),
                Value::Null,
            ),
            Self::Fp8 => (
                "float-quantized",
                numbers(8, "float", "channel", None),
                per_token("float"),
            ),
            Self::W4A16 { group } => (
                "pack-quantized",
                numbers(4, "int", "group", Some(group)),
                Value::Null,
            ),
            Self::Nvfp4 => (
                "nvfp4-pack-quantized",
                numbers(4, "float", "tensor_group", Some(16)),
                Value::Null,
            ),
        };
        if self == Self::Nvfp4 {
            weights["scale_dtype"] = "torch.float8_e4m3fn".into();
        }
        json!({
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": format,
            "config_groups": {
                "group_0": {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": inputs},
            },
            "ignore": ignore,
        })
    }

    pub(super) fn tensors(self, weight: &Weight) -> Vec<Part<'_>> {
        let WeightSpec {
            outputs,
            inputs,
            form,
            scale,
            ..
        } = weight.spec;
        let groups = weight.spec.groups();
        let mut parts: Vec<Part> = vec![(
            "weight_scale",
            Dtype::Float(scale),
            vec![outputs, groups],
            scale.encode_all(&weight.scales).into(),
        )];
        let packed = |dtype: Dtype| {
            let bytes = (inputs * form.bits())
                .div_ceil(8)
                .next_multiple_of(dtype.bytes());
            let rows = weight
                .codes
                .chunks(inputs)
                .flat_map(|row| pack(row, form.bits(), bytes));
            (
                "weight_packed",
                dtype,
                vec![outputs, bytes / dtype.bytes()],
                rows.collect(),
            )
        };
        match self {
            Self::W8A8 => {
                parts.push((
                    "weight",
                    Dtype::I8,
                    vec![outputs, inputs],
                    weight.codes.iter().map(|code| code ^ 128).collect(),
                ));
            }
            Self::Fp8 => parts.push((
                "weight",
                Dtype::Float(Float::E4m3),
                vec![outputs, inputs],
                (&weight.codes).into(),
            )),
            Self::W8A16 | Self::W4A16 { .. } => {
                let shape = [outputs, inputs]
                    .into_iter()
                    .flat_map(|size| (size as i64).to_le_bytes());
                parts.extend([
                    packed(Dtype::I32),
                    ("weight_shape", Dtype::I64, vec![2], shape.collect()),
                ]);
            }
            Self::Nvfp4 => {
                // The third level is FP4's 1.
                let divisor = Float::F32.encode_all(&[weight.common.levels[2].recip()]);
                parts.extend([
                    packed(Dtype::U8),
                    (
                        "weight_global_scale",
                        Dtype::Float(Float::F32),
                        vec![1],
                        divisor.into(),
                    ),
                ]);
            }
        }
        if form.has_zeros() {
            // Zeros are packed down the columns, eight rows to a word.
            let words = weight.zeros.chunks(8 * groups).flat_map(|rows| {
                (0..groups).flat_map(move |group| {
                    pack(
                        &Vec::from_iter(rows[group..].iter().step_by(groups).copied()),
                        4,
                        4,
                    )
                })
            });
            parts.push((
                "weight_zero_point",
                Dtype::I32,
                vec![outputs.div_ceil(8), groups],
                words.collect(),
            ));
        }
        parts
    }
}

/// The lowest bits first, padded to `len` bytes.
fn pack(codes: &[u8], bits: usize, len: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = match bits {
        8 => codes.into(),
        _ => codes
            .chunks(2)
            .map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4)
            .collect(),
    };
    bytes.resize(len, 0);
    bytes
}
