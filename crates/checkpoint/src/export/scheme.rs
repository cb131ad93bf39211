//! compressed-tensors' quantization schemes: their tensors, and their entries in the config.

use std::borrow::Cow;

use ops::{Float, Form, Weight, WeightSpec};
use serde_json::{Value, json};

use crate::tensor::Dtype;

/// transformers finds the experts' config group by the word `experts` in a pattern.
const EXPERT_TARGETS: &str = r"re:.*\.experts\.\d+\..*";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Per-channel weights, and dynamic per-token activations.
    W8A8,
    W8A16,
    /// As `W8A8`.
    Fp8,
    /// A scale for each group, and a zero point unless it is symmetric.
    W4A16 {
        group_size: usize,
        symmetric: bool,
    },
    /// NVFP4 weights. The levels must be FP4's, times a global scale.
    Nvfp4,
}

/// One of the tensors of a quantized module.
pub(super) struct Parameter<'a> {
    pub suffix: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Cow<'a, [u8]>,
}

impl Scheme {
    /// `float` is the model's dtype, to which other libraries convert scales as they load them.
    pub fn spec(self, outputs: usize, inputs: usize, float: Float) -> WeightSpec {
        let (form, group_size, scale) = match self {
            Self::W8A8 | Self::W8A16 => (Form::symmetric(8), inputs, float),
            Self::Fp8 => (Form::Fp8, inputs, float),
            Self::W4A16 {
                group_size,
                symmetric: true,
            } => (Form::symmetric(4), group_size, float),
            Self::W4A16 { group_size, .. } => (Form::with_zeros(4), group_size, float),
            Self::Nvfp4 => (Form::Codebook, 16, Float::E4m3),
        };
        WeightSpec::quantized(outputs, inputs, form, group_size, scale)
    }

    pub fn num_bits(self) -> usize {
        match self {
            Self::W8A8 | Self::W8A16 | Self::Fp8 => 8,
            Self::W4A16 { .. } | Self::Nvfp4 => 4,
        }
    }

    /// Whether a `quantization_config` is, key for key, one that `config` gives. Other tools write
    /// more keys. `quantize --force` knows earlier releases' folders by this, so it must go on
    /// taking what they wrote.
    pub(super) fn wrote(config: &Value) -> bool {
        let find = |name: &str, target: &str| {
            let group = &config["config_groups"][name];
            let group_size = group["weights"]["group_size"].as_u64().unwrap_or_default() as usize;
            let symmetric = target == EXPERT_TARGETS;
            let int4 = Self::W4A16 {
                group_size,
                symmetric,
            };
            [Self::W8A8, Self::W8A16, Self::Fp8, int4, Self::Nvfp4]
                .into_iter()
                .find(|scheme| scheme.config_group(target) == *group)
        };
        let experts = find("group_1", EXPERT_TARGETS);
        find("group_0", "Linear")
            .is_some_and(|scheme| scheme.config(experts, &config["ignore"]) == *config)
    }

    pub(super) fn config(self, experts: Option<Self>, ignore: &Value) -> Value {
        let mut format = self.format();
        let mut groups = json!({"group_0": self.config_group("Linear")});
        if let Some(experts) = experts {
            groups["group_1"] = experts.config_group(EXPERT_TARGETS);
            if experts.format() != format {
                format = "mixed-precision";
            }
        }
        json!({
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": format,
            "config_groups": groups,
            "ignore": ignore,
        })
    }

    fn format(self) -> &'static str {
        match self {
            Self::W8A8 => "int-quantized",
            Self::W8A16 | Self::W4A16 { .. } => "pack-quantized",
            Self::Fp8 => "float-quantized",
            Self::Nvfp4 => "nvfp4-pack-quantized",
        }
    }

    fn config_group(self, target: &str) -> Value {
        let kind = match self {
            Self::Fp8 | Self::Nvfp4 => "float",
            _ => "int",
        };
        let args = |strategy: &str, group_size: Option<usize>, symmetric: bool| {
            json!({
                "num_bits": self.num_bits(), "type": kind, "strategy": strategy,
                "group_size": group_size, "symmetric": symmetric, "dynamic": strategy == "token",
            })
        };
        let mut weights = match self {
            Self::W8A8 | Self::W8A16 | Self::Fp8 => args("channel", None, true),
            Self::W4A16 {
                group_size,
                symmetric,
            } => args("group", Some(group_size), symmetric),
            Self::Nvfp4 => args("tensor_group", Some(16), true),
        };
        if self == Self::Nvfp4 {
            weights["scale_dtype"] = "torch.float8_e4m3fn".into();
        }
        let input_activations = match self {
            Self::W8A8 | Self::Fp8 => args("token", None, true),
            _ => Value::Null,
        };
        json!({
            "targets": [target],
            "format": self.format(),
            "weights": weights,
            "input_activations": input_activations,
        })
    }

    pub(super) fn tensors(self, weight: &Weight) -> Vec<Parameter<'_>> {
        let spec = weight.spec;
        let mut parameters = vec![Parameter {
            suffix: "weight_scale",
            dtype: Dtype::Float(spec.scale),
            shape: vec![spec.outputs, spec.groups()],
            bytes: spec.scale.encode_all(&weight.scales).into(),
        }];
        let shape = vec![spec.outputs, spec.inputs];
        match self {
            Self::W8A8 => parameters.push(Parameter {
                suffix: "weight",
                dtype: Dtype::I8,
                shape,
                bytes: weight.codes.iter().map(|code| code ^ 128).collect(),
            }),
            Self::Fp8 => parameters.push(Parameter {
                suffix: "weight",
                dtype: Dtype::Float(Float::E4m3),
                shape,
                bytes: (&weight.codes).into(),
            }),
            Self::W8A16 | Self::W4A16 { .. } => {
                parameters.push(packed_weight(weight, Dtype::I32));
                parameters.push(Parameter {
                    suffix: "weight_shape",
                    dtype: Dtype::I64,
                    shape: vec![2],
                    bytes: shape
                        .iter()
                        .flat_map(|&size| (size as i64).to_le_bytes())
                        .collect(),
                });
            }
            Self::Nvfp4 => {
                // The third level is FP4's 1.
                let global_scale = weight.common.levels[2].recip();
                parameters.push(packed_weight(weight, Dtype::U8));
                parameters.push(Parameter {
                    suffix: "weight_global_scale",
                    dtype: Dtype::Float(Float::F32),
                    shape: vec![1],
                    bytes: Float::F32.encode_all(&[global_scale]).into(),
                });
            }
        }
        if spec.form.has_zeros() {
            parameters.push(packed_zero_points(weight));
        }
        parameters
    }
}

fn packed_weight(weight: &Weight, dtype: Dtype) -> Parameter<'static> {
    let WeightSpec {
        outputs,
        inputs,
        form,
        ..
    } = weight.spec;
    let row_bytes = (inputs * form.bits())
        .div_ceil(8)
        .next_multiple_of(dtype.bytes());
    let rows = weight.codes.chunks(inputs);
    Parameter {
        suffix: "weight_packed",
        dtype,
        shape: vec![outputs, row_bytes / dtype.bytes()],
        bytes: rows
            .flat_map(|row| pack(row, form.bits(), row_bytes))
            .collect(),
    }
}

/// Zero points are packed down the columns, eight rows to a word.
fn packed_zero_points(weight: &Weight) -> Parameter<'static> {
    let groups = weight.spec.groups();
    let mut bytes = Vec::new();
    for rows in weight.zeros.chunks(8 * groups) {
        for group in 0..groups {
            let column: Vec<u8> = rows[group..].iter().step_by(groups).copied().collect();
            bytes.extend(pack(&column, 4, 4));
        }
    }
    Parameter {
        suffix: "weight_zero_point",
        dtype: Dtype::I32,
        shape: vec![weight.spec.outputs.div_ceil(8), groups],
        bytes: bytes.into(),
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
