//! GGUF's quantization types. A tensor of blocks has a row of bytes for each output, and the type's
//! name as its dtype.

mod fields;
mod i_quants;
mod k_quants;
mod simple;
mod ternary;

use std::sync::{Arc, OnceLock};

use ops::{Common, Float, Form, Result, Stored, Superblock, Weight, WeightSpec, bail};

use super::quantized::{QuantizedReader, ScaleReader};
use super::{Format, ModuleTensors, QuantScheme, fp8, misshapen};
use crate::Config;
use crate::tensor::{Dtype, StoredAs, Tensor};

pub const FORMAT: Format = Format {
    methods: &["gguf"],
    settings: &[],
    read,
    declared,
    variant: |_, _| None,
};

pub struct BlockType {
    pub name: &'static str,
    pub weights: usize,
    pub bytes: usize,
    scales: Scales,
    /// Adds one block's codes, scales and offsets.
    unpack: fn(&[u8], &mut Weight),
}

enum Scales {
    OneLevel {
        form: Form,
        group: usize,
        dtype: Float,
        levels: [f32; 16],
    },
    TwoLevels(Superblock),
}

/// By `ggml_type`.
pub const BLOCK_TYPES: [(u64, BlockType); 25] = [
    (2, simple::Q4_0),
    (3, simple::Q4_1),
    (6, simple::Q5_0),
    (7, simple::Q5_1),
    (8, simple::Q8_0),
    (10, k_quants::Q2_K),
    (11, k_quants::Q3_K),
    (12, k_quants::Q4_K),
    (13, k_quants::Q5_K),
    (14, k_quants::Q6_K),
    (16, i_quants::IQ2_XXS),
    (17, i_quants::IQ2_XS),
    (18, i_quants::IQ3_XXS),
    (19, i_quants::IQ1_S),
    (20, simple::IQ4_NL),
    (21, i_quants::IQ3_S),
    (22, i_quants::IQ2_S),
    (23, i_quants::IQ4_XS),
    (29, i_quants::IQ1_M),
    (34, ternary::TQ1_0),
    (35, ternary::TQ2_0),
    (39, simple::MXFP4),
    (40, simple::NVFP4),
    (41, simple::Q1_0),
    (42, simple::Q2_0),
];

impl BlockType {
    pub fn of(dtype: Dtype) -> Option<Self> {
        let mut types = BLOCK_TYPES.into_iter().map(|(_, block_type)| block_type);
        types.find(|block_type| dtype == Dtype::Other(block_type.name))
    }

    const fn two_levels(
        name: &'static str,
        superblock: Superblock,
        unpack: fn(&[u8], &mut Weight),
    ) -> Self {
        Self {
            name,
            weights: Superblock::INPUTS,
            bytes: superblock.bytes(),
            scales: Scales::TwoLevels(superblock),
            unpack,
        }
    }

    fn spec(&self, outputs: usize, inputs: usize) -> WeightSpec {
        match self.scales {
            Scales::OneLevel {
                form, group, dtype, ..
            } => WeightSpec::quantized(outputs, inputs, form, group, dtype),
            Scales::TwoLevels(superblock) => {
                WeightSpec::in_superblocks(outputs, inputs, superblock)
            }
        }
    }

    fn levels(&self) -> [f32; 16] {
        match self.scales {
            Scales::OneLevel { levels, .. } => levels,
            Scales::TwoLevels(superblock) => superblock.levels(),
        }
    }

    /// A tensor of this type, with stacked matrices as one of all their rows. `scale` multiplies a
    /// codebook's levels.
    pub fn matrix(self, tensor: Tensor, scale: Option<Tensor>) -> Stored {
        let width = tensor.shape[tensor.shape.len() - 1];
        let mut spec = self.spec(tensor.len() / width, width / self.bytes * self.weights);
        spec.permuted = tensor.input_order.is_some();
        let common = OnceLock::new();
        Stored::new(self.name, spec, move |rows, spec| {
            let common = common.get_or_init(|| self.common(&tensor, scale.as_ref()));
            let codes = Vec::with_capacity(rows.len() * spec.inputs);
            let mut weight = Weight {
                common: common.clone()?,
                ..Weight::new(spec, codes, Vec::new())
            };
            for block in tensor.rows(&rows, width)?.chunks_exact(self.bytes) {
                (self.unpack)(block, &mut weight);
            }
            let is_finite = weight
                .scales
                .iter()
                .chain(&weight.offsets)
                .chain(&weight.super_scales)
                .chain(&weight.super_offsets)
                .chain(&weight.common.levels)
                .all(|value| value.is_finite());
            if !is_finite {
                bail!(
                    "not-finite",
                    "{tensor} has a scale that is not a number; download or quantize it again"
                );
            }
            Ok(weight)
        })
    }

    /// llama.cpp's quantizer takes some tables for matrices, such as DeepSeek-V4's position biases.
    pub fn vector(self, tensor: Tensor, len: usize) -> Result<Stored> {
        let matrix = self.matrix(tensor.clone(), None);
        let is_plain = matches!(tensor.stored_as, StoredAs::Plain);
        if !is_plain || matrix.spec.outputs * matrix.spec.inputs != len {
            return Err(misshapen(&tensor, &[len]));
        }
        Ok(Stored::dense([len, 1], Float::F32, move |rows| {
            Ok(matrix.values()?[rows].into())
        }))
    }

    fn common(&self, tensor: &Tensor, scale: Option<&Tensor>) -> Result<Arc<Common>> {
        let factor = read_scale(scale)?;
        Ok(Arc::new(Common {
            order: tensor.input_order.as_deref().map(Vec::from),
            levels: self.levels().map(|level| level * factor),
            ..Common::default()
        }))
    }
}

fn declared(_: &Config, _module: &str) -> Result<QuantScheme> {
    bail!(
        "unknown-format",
        "only a GGUF file's tensors say how it is quantized; give the file, without --load-format \
         dummy"
    )
}

fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let dtype = module.weight_dtype();
    if dtype == Some(Dtype::Float(Float::E4m3))
        && FORMAT.is_declared(&module.checkpoint.declared.config)
    {
        return read_fp8(module);
    }
    let Some(block_type) = dtype.and_then(BlockType::of) else {
        return Ok(None);
    };
    let mut tensor = module.weight().ok_or_else(|| module.unknown())?;
    // Any other type's stays unread, and so is refused.
    let scale = if block_type.name == simple::NVFP4.name {
        find_scale(module)?
    } else {
        None
    };
    let stored = block_type.matrix(tensor.clone(), scale);
    tensor.shape = vec![stored.spec.outputs, stored.spec.inputs];
    tensor.with_shape(&[module.outputs, module.inputs])?;
    Ok(Some(stored))
}

fn read_fp8(module: &ModuleTensors) -> Result<Option<Stored>> {
    let codes = fp8::codes(module, module.weight().ok_or_else(|| module.unknown())?)?;
    let scale = find_scale(module)?;
    let scales = ScaleReader {
        group: module.inputs,
        float: Float::F32,
        read: Box::new(move |rows| Ok(vec![read_scale(scale.as_ref())?; rows.len()])),
    };
    QuantizedReader::new(Form::Fp8, codes, scales).into_stored(module, "gguf F8_E4M3")
}

fn find_scale(module: &ModuleTensors) -> Result<Option<Tensor>> {
    let scale = module.get("scale");
    scale.map(|scale| scale.with_shape(&[1])).transpose()
}

/// The converter leaves out a scale of 1.
fn read_scale(scale: Option<&Tensor>) -> Result<f32> {
    scale.map_or(Ok(1.0), |scale| Ok(scale.floats(0..1)?[0]))
}
