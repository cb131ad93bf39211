//! The types with one level of scales.

use ops::{E2M1, Float, Form, IQ4_LEVELS, ZeroPoint};

use super::fields::{fields, join, read_f16};
use super::{BlockType, Scales};

const fn affine(form: Form, group: usize) -> Scales {
    Scales::OneLevel {
        form,
        group,
        dtype: Float::F16,
        levels: [0.0; 16],
    }
}

const fn fp4(group: usize, dtype: Float) -> Scales {
    let mut levels = [0.0; 16];
    let mut code = 0;
    while code < 8 {
        levels[code] = E2M1[code];
        levels[code + 8] = -E2M1[code];
        code += 1;
    }
    Scales::OneLevel {
        form: Form::Codebook,
        group,
        dtype,
        levels,
    }
}

pub const Q1_0: BlockType = BlockType {
    name: "gguf Q1_0",
    weights: 128,
    bytes: 18,
    scales: affine(Form::Binary, 128),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(fields::<128, 1, 1>(&block[2..]));
    },
};

pub const Q2_0: BlockType = BlockType {
    name: "gguf Q2_0",
    weights: 64,
    bytes: 18,
    scales: affine(
        Form::Affine {
            bits: 2,
            zero: ZeroPoint::Fixed(1),
            offset: false,
        },
        64,
    ),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(fields::<64, 2, 1>(&block[2..]));
    },
};

pub const Q4_0: BlockType = BlockType {
    name: "gguf Q4_0",
    weights: 32,
    bytes: 18,
    scales: affine(Form::symmetric(4), 32),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(fields::<32, 4, 16>(&block[2..]));
    },
};

pub const Q4_1: BlockType = BlockType {
    name: "gguf Q4_1",
    weights: 32,
    bytes: 20,
    scales: affine(Form::with_offsets(4), 32),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.offsets.push(read_f16(&block[2..]));
        out.codes.extend(fields::<32, 4, 16>(&block[4..]));
    },
};

pub const Q5_0: BlockType = BlockType {
    name: "gguf Q5_0",
    weights: 32,
    bytes: 22,
    scales: affine(Form::symmetric(5), 32),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(five_bits(&block[2..]));
    },
};

pub const Q5_1: BlockType = BlockType {
    name: "gguf Q5_1",
    weights: 32,
    bytes: 24,
    scales: affine(Form::with_offsets(5), 32),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.offsets.push(read_f16(&block[2..]));
        out.codes.extend(five_bits(&block[4..]));
    },
};

pub const Q8_0: BlockType = BlockType {
    name: "gguf Q8_0",
    weights: 32,
    bytes: 34,
    scales: affine(Form::symmetric(8), 32),
    unpack: |block, out| {
        out.scales.push(read_f16(block));
        out.codes.extend(block[2..].iter().map(|code| code ^ 128));
    },
};

pub const IQ4_NL: BlockType = BlockType {
    name: "gguf IQ4_NL",
    scales: Scales::OneLevel {
        form: Form::Codebook,
        group: 32,
        dtype: Float::F16,
        levels: {
            let mut levels = [0.0; 16];
            let mut code = 0;
            while code < 16 {
                levels[code] = IQ4_LEVELS[code] as f32;
                code += 1;
            }
            levels
        },
    },
    ..Q4_0
};

pub const MXFP4: BlockType = BlockType {
    name: "gguf MXFP4",
    weights: 32,
    bytes: 17,
    scales: fp4(32, Float::E8m0),
    unpack: |block, out| {
        out.scales.push(Float::E8m0.decode(block[0].into()));
        out.codes.extend(fields::<32, 4, 16>(&block[1..]));
    },
};

pub const NVFP4: BlockType = BlockType {
    name: "gguf NVFP4",
    weights: 64,
    bytes: 36,
    scales: fp4(16, Float::E4m3),
    unpack: |block, out| {
        // The scales are unsigned, and llama.cpp reads NaN as 0.
        let decode = |&scale: &u8| match scale {
            0x7f => 0.0,
            _ => Float::E4m3.decode((scale & 0x7f).into()),
        };
        out.scales.extend(block[..4].iter().map(decode));
        out.codes.extend(fields::<64, 4, 8>(&block[4..]));
    },
};

fn five_bits(bytes: &[u8]) -> [u8; 32] {
    join(
        fields::<32, 1, 1>(bytes),
        fields::<32, 4, 16>(&bytes[4..]),
        4,
    )
}
