//! GGUF's block quantization types. Such a tensor has a row of bytes for each output, and the
//! type's name as its dtype.

use std::sync::Arc;

use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec, ZeroPoint, bail};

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
    form: Form,
    group: usize,
    /// K-quants multiply two levels of scales, which needs f32.
    scale: Float,
    levels: [i8; 16],
    /// Adds one block's codes, scales and offsets.
    unpack: fn(&[u8], &mut Weight),
}

const fn with_offsets(bits: u8) -> Form {
    Form::Affine {
        bits,
        zero: ZeroPoint::Fixed(0),
        offset: true,
    }
}

const Q4_0: BlockType = BlockType {
    name: "gguf Q4_0",
    weights: 32,
    bytes: 18,
    form: Form::symmetric(4),
    group: 32,
    scale: Float::F16,
    levels: [0; 16],
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(nibbles(&block[2..], 16));
    },
};
const Q4_1: BlockType = BlockType {
    name: "gguf Q4_1",
    bytes: 20,
    form: with_offsets(4),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.offsets.push(read_f16(&block[2..]));
        out.codes.extend(nibbles(&block[4..], 16));
    },
    ..Q4_0
};
const Q5_0: BlockType = BlockType {
    name: "gguf Q5_0",
    bytes: 22,
    form: Form::symmetric(8),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes
            .extend(five_bits(&block[2..]).map(|code| code + (128 - 16)));
    },
    ..Q4_0
};
const Q5_1: BlockType = BlockType {
    name: "gguf Q5_1",
    bytes: 24,
    form: with_offsets(8),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.offsets.push(read_f16(&block[2..]));
        out.codes.extend(five_bits(&block[4..]));
    },
    ..Q4_0
};
const Q8_0: BlockType = BlockType {
    name: "gguf Q8_0",
    bytes: 34,
    form: Form::symmetric(8),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(block[2..].iter().map(|code| code ^ 128));
    },
    ..Q4_0
};
const Q4_K: BlockType = BlockType {
    name: "gguf Q4_K",
    weights: 256,
    bytes: 144,
    form: with_offsets(4),
    scale: Float::F32,
    unpack: |block, out| {
        scales_and_minimums(block, out);
        out.codes.extend(nibbles(&block[16..], 32));
    },
    ..Q4_0
};
const Q5_K: BlockType = BlockType {
    name: "gguf Q5_K",
    bytes: 176,
    form: with_offsets(8),
    unpack: |block, out| {
        scales_and_minimums(block, out);
        let high = |index: usize| block[16 + index % 32] >> (index / 32) & 1;
        out.codes.extend(
            nibbles(&block[48..], 32)
                .enumerate()
                .map(|(index, low)| high(index) << 4 | low),
        );
    },
    ..Q4_K
};
const Q6_K: BlockType = BlockType {
    name: "gguf Q6_K",
    bytes: 210,
    form: Form::symmetric(8),
    group: 16,
    unpack: |block, out| {
        out.scales.extend(
            block[192..208]
                .iter()
                .map(|&scale| read_f16(&block[208..]) * f32::from(scale as i8)),
        );
        let high =
            |index: usize| block[128 + index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2) & 3;
        out.codes.extend(
            nibbles(&block[..128], 64)
                .enumerate()
                .map(|(index, low)| (high(index) << 4 | low) + (128 - 32)),
        );
    },
    ..Q4_K
};
const IQ4_NL: BlockType = BlockType {
    name: "gguf IQ4_NL",
    form: Form::Codebook,
    levels: [
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    ],
    ..Q4_0
};
const IQ4_XS: BlockType = BlockType {
    name: "gguf IQ4_XS",
    weights: 256,
    bytes: 136,
    scale: Float::F32,
    unpack: |block, out| {
        let high = |group: usize| block[2 + group / 4] >> (group % 4 * 2) & 3;
        let scales = nibbles(&block[4..8], 1)
            .enumerate()
            .map(|(group, low)| f32::from(high(group) << 4 | low) - 32.0);
        out.scales
            .extend(scales.map(|scale| read_f16(block) * scale));
        out.codes.extend(nibbles(&block[8..], 16));
    },
    ..IQ4_NL
};
const MXFP4: BlockType = BlockType {
    name: "gguf MXFP4",
    bytes: 17,
    scale: Float::Bf16,
    // Twice E2M1's values, so the scale is halved.
    levels: [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
    unpack: |block, out| {
        out.scales.push(2f64.powi(i32::from(block[0]) - 128) as f32);
        out.codes.extend(nibbles(&block[1..], 16));
    },
    ..IQ4_NL
};

/// By `ggml_type`.
pub const BLOCK_TYPES: [(u64, BlockType); 11] = [
    (2, Q4_0),
    (3, Q4_1),
    (6, Q5_0),
    (7, Q5_1),
    (8, Q8_0),
    (12, Q4_K),
    (13, Q5_K),
    (14, Q6_K),
    (20, IQ4_NL),
    (23, IQ4_XS),
    (39, MXFP4),
];

fn read_f16(bytes: &[u8]) -> f32 {
    Float::F16.decode(u16::from_le_bytes([bytes[0], bytes[1]]).into())
}

/// For each run of bytes, the low nibbles and then the high ones.
fn nibbles(bytes: &[u8], run: usize) -> impl Iterator<Item = u8> {
    bytes.chunks(run).flat_map(|run| {
        run.iter()
            .map(|byte| byte & 15)
            .chain(run.iter().map(|byte| byte >> 4))
    })
}

fn five_bits(bytes: &[u8]) -> impl Iterator<Item = u8> {
    nibbles(&bytes[4..], 16)
        .enumerate()
        .map(|(index, low)| (bytes[index / 8] >> (index % 8) & 1) << 4 | low)
}

/// A K-quant's 6-bit scales and minimums. For the last four groups, the low four bits are a
/// nibble, and the high two are the top bits of the first four groups' bytes.
fn scales_and_minimums(block: &[u8], out: &mut Weight) {
    const SCALE: usize = 0;
    const MINIMUM: usize = 1;
    let six_bits = |field: usize, group: usize| {
        let byte = block[4 + 4 * field + group % 4];
        if group < 4 {
            f32::from(byte & 63)
        } else {
            let low = block[8 + group] >> (4 * field) & 15;
            f32::from(byte >> 6 << 4 | low)
        }
    };
    out.scales
        .extend((0..8).map(|group| read_f16(block) * six_bits(SCALE, group)));
    out.offsets
        .extend((0..8).map(|group| -read_f16(&block[2..]) * six_bits(MINIMUM, group)));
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
    let mut spec = WeightSpec::quantized(
        module.outputs,
        module.inputs,
        block_type.form,
        block_type.group,
        block_type.scale,
    );
    spec.permuted = tensor.input_order.is_some();
    let common = Arc::new(Common {
        order: tensor.input_order.as_deref().map(Vec::from),
        levels: block_type.levels.map(f32::from),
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
