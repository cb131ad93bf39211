//! GGUF's block quantization types. Such a tensor has a row of bytes for each output, and the
//! type's name as its dtype.

mod fields;
mod i_quants;
mod k_quants;
mod simple;
mod ternary;

use std::sync::Arc;

use ops::{Common, Float, Form, Result, Stored, Superblock, Weight, WeightSpec, bail};

use super::{Format, ModuleTensors, QuantScheme};
use crate::Config;
use crate::tensor::Dtype;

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
    let Some((_, block_type)) = BLOCK_TYPES
        .into_iter()
        .find(|(_, block_type)| dtype == Some(Dtype::Other(block_type.name)))
    else {
        return Ok(None);
    };
    let tensor = module.require("weight")?;
    let width = tensor.shape[tensor.shape.len() - 1];
    let mut logical = tensor.clone();
    logical.shape = vec![
        tensor.len() / width,
        width / block_type.bytes * block_type.weights,
    ];
    logical.with_shape(&[module.outputs, module.inputs])?;
    let mut spec = block_type.spec(module.outputs, module.inputs);
    spec.permuted = tensor.input_order.is_some();
    let common = Arc::new(Common {
        order: tensor.input_order.as_deref().map(Vec::from),
        levels: block_type.levels(),
        ..Common::default()
    });
    Ok(Some(Stored::new(
        block_type.name,
        spec,
        move |rows, spec| {
            let codes = Vec::with_capacity(rows.len() * spec.inputs);
            let mut weight = Weight {
                common: common.clone(),
                ..Weight::new(spec, codes, Vec::new())
            };
            for block in tensor.rows(&rows, width)?.chunks_exact(block_type.bytes) {
                (block_type.unpack)(block, &mut weight);
            }
            let is_finite = weight
                .scales
                .iter()
                .chain(&weight.offsets)
                .chain(&weight.super_scales)
                .chain(&weight.super_offsets)
                .all(|value| value.is_finite());
            if !is_finite {
                bail!(
                    "not-finite",
                    "{tensor} has a scale that is not a number; download or quantize it again"
                );
            }
            Ok(weight)
        },
    )))
}
