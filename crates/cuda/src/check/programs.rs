//! The programs that `tokenmill doctor` checks.

use ops::{Float, Form, KvCacheDtype, Superblock, WeightSpec, ZeroPoint};

use crate::format::Format;
use crate::kernels::Program;

/// Together they cover every path through the kernel sources.
pub fn representative_programs() -> Vec<Program> {
    let format = |form, group: usize, scale| Format {
        form,
        group,
        scale,
        superblock: None,
        runs_on: false,
        is_aligned: group.is_multiple_of(8),
    };
    let in_superblocks = |superblock| {
        Format::of(&WeightSpec::in_superblocks(
            1,
            Superblock::INPUTS,
            superblock,
        ))
    };
    let formats = [
        format(Form::Dense(Float::Bf16), 0, Float::F32),
        format(Form::Dense(Float::F16), 0, Float::F32),
        format(Form::symmetric(8), 0, Float::F32),
        format(Form::with_zeros(8), 32, Float::Bf16),
        format(Form::Fp8, 0, Float::F32),
        format(Form::Fp8, 128, Float::F32),
        format(Form::with_zeros(4), 128, Float::F16),
        format(
            Form::Affine {
                bits: 5,
                zero: ZeroPoint::Fixed(16),
                offset: true,
            },
            24,
            Float::Bf16,
        ),
        format(Form::Codebook, 16, Float::E4m3),
        Format {
            runs_on: true,
            ..format(Form::Codebook, 64, Float::F32)
        },
        Format {
            runs_on: true,
            is_aligned: false,
            ..format(Form::Codebook, 64, Float::F32)
        },
        format(Form::Binary, 128, Float::E8m0),
        in_superblocks(Superblock::Q2K),
        in_superblocks(Superblock::Q3K),
        in_superblocks(Superblock::Q4K),
        in_superblocks(Superblock::Q6K),
        in_superblocks(Superblock::Iq4Xs),
    ];
    let heads = [
        (128, KvCacheDtype::Bf16),
        (128, KvCacheDtype::Fp8),
        (64, KvCacheDtype::Bf16),
        (72, KvCacheDtype::Bf16),
        (256, KvCacheDtype::Bf16),
        (256, KvCacheDtype::Fp8),
        (512, KvCacheDtype::Bf16),
    ];
    let mut programs = formats.map(Program::Gemm).to_vec();
    for (dim, cache) in heads {
        programs.push(Program::Attention {
            dim,
            cache,
            is_mla: false,
        });
    }
    for dim in [48, 576] {
        programs.push(Program::Attention {
            dim,
            cache: KvCacheDtype::Bf16,
            is_mla: true,
        });
    }
    for (key_dim, value_dim, decays_by_channel) in
        [(128, 128, false), (22, 40, false), (40, 22, true)]
    {
        programs.push(Program::GatedDeltaNet {
            key_dim,
            value_dim,
            conv_kernel_size: 4,
            decays_by_channel,
        });
    }
    for (head_dim, state_size) in [(64, 128), (22, 40)] {
        programs.push(Program::Mamba2 {
            head_dim,
            state_size,
            conv_kernel_size: 4,
        });
    }
    programs.push(Program::Mamba { state_size: 14 });
    for (kernel_size, dilation, is_gated) in [(3, 1, true), (4, 3, false)] {
        programs.push(Program::Conv1d {
            kernel_size,
            dilation,
            is_gated,
        });
    }
    programs.extend([128, 22].map(|dim| Program::Indexer { dim }));
    programs.push(Program::Common);
    programs
}
