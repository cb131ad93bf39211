//! JIT compilation. Kernels are specialized for a weight format or a head shape, and compiled when
//! a model first needs them.

use std::collections::hash_map::Entry;
use std::sync::PoisonError;

use ops::{Float, KvCacheDtype, Result};

use crate::Gpu;
use crate::ffi::driver::{Context, Function, Module};
use crate::ffi::nvrtc;
use crate::format::Format;
use crate::params::{self, ROW_THREADS, SAMPLE_THREADS};

/// Stores compiled kernels between runs. A damaged entry must count as a miss.
pub trait KernelCache: Send + Sync {
    /// `identity` covers everything that affects the compiled code.
    fn find(&self, identity: &str) -> Option<Vec<u8>>;

    fn keep(&self, identity: &str, label: String, code: &[u8]);
}

/// One NVRTC compilation unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    Common,
    Gemm(Format),
    Attention {
        dim: usize,
        cache: KvCacheDtype,
        is_mla: bool,
    },
    GatedDeltaNet {
        key_dim: usize,
        value_dim: usize,
        conv_kernel_size: usize,
        decays_by_channel: bool,
    },
    Mamba2 {
        head_dim: usize,
        state_size: usize,
        conv_kernel_size: usize,
    },
    Mamba {
        state_size: usize,
    },
    Conv1d {
        kernel_size: usize,
        dilation: usize,
        /// Whether it is LFM2's short convolution.
        is_gated: bool,
    },
    Indexer {
        dim: usize,
    },
}

macro_rules! sources {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../kernels/", $file))),*) };
}

/// Some constants are used only by some formats.
const ALLOW_UNUSED: &str = "--diag-suppress=177";
const HEADER: nvrtc::Header = nvrtc::Header {
    name: "ptx.cuh",
    source: sources!("ptx.cuh"),
};

impl Program {
    fn source(self) -> String {
        let (defines, body) = match self {
            Self::Common => (Vec::new(), sources!("rows.cu", "moe.cu", "sample.cu")),
            Self::Gemm(format) => (
                format.defines(),
                sources!(
                    "codes.cuh",
                    "scales.cuh",
                    "weights.cuh",
                    "epilogue.cuh",
                    "gemm.cu",
                    "embed.cu"
                ),
            ),
            Self::GatedDeltaNet {
                key_dim,
                value_dim,
                conv_kernel_size,
                decays_by_channel,
            } => (
                vec![
                    ("KEY_DIM", key_dim as u32),
                    ("VALUE_DIM", value_dim as u32),
                    ("CONV_KERNEL_SIZE", conv_kernel_size as u32),
                    ("DECAYS_BY_CHANNEL", decays_by_channel.into()),
                ],
                sources!("recurrent.cuh", "gated_delta_net.cu"),
            ),
            Self::Mamba2 {
                head_dim,
                state_size,
                conv_kernel_size,
            } => (
                vec![
                    ("HEAD_DIM", head_dim as u32),
                    ("STATE_SIZE", state_size as u32),
                    ("CONV_KERNEL_SIZE", conv_kernel_size as u32),
                ],
                sources!("recurrent.cuh", "mamba2.cu"),
            ),
            Self::Mamba { state_size } => (
                vec![("STATE_SIZE", state_size as u32)],
                sources!("recurrent.cuh", "mamba.cu"),
            ),
            Self::Conv1d {
                kernel_size,
                dilation,
                is_gated,
            } => (
                vec![
                    ("KERNEL_SIZE", kernel_size as u32),
                    ("DILATION", dilation as u32),
                    ("IS_GATED", is_gated.into()),
                ],
                sources!("recurrent.cuh", "causal_conv1d.cu"),
            ),
            Self::Indexer { dim } => (
                vec![("DIM", dim as u32)],
                sources!("compressor.cu", "indexer.cu"),
            ),
            Self::Attention { dim, cache, is_mla } => {
                let float = match cache {
                    KvCacheDtype::Fp8 => Float::E4m3,
                    _ => Float::Bf16,
                };
                let prefill_queries = crate::attention::prefill_queries(dim) as u32;
                (
                    vec![
                        ("DIM", dim as u32),
                        ("CACHE", params::dtype_of(float)),
                        ("PREFILL_QUERIES", prefill_queries),
                        ("IS_MLA", is_mla.into()),
                    ],
                    sources!("kv_cache.cu", "attention.cu"),
                )
            }
        };
        let defines: String = defines
            .iter()
            .map(|(name, value)| format!("#define {name} {value}u\n"))
            .collect();
        format!(
            "#include \"ptx.cuh\"\n{defines}{}{}{body}",
            params::declarations(),
            sources!("common.cuh")
        )
    }

    fn options(architecture: &str) -> Vec<String> {
        vec![
            format!("--gpu-architecture={architecture}"),
            "--std=c++17".into(),
            ALLOW_UNUSED.into(),
        ]
    }

    /// Compiles without a GPU, and returns ptxas's report of registers and spills.
    pub fn assemble(self, architecture: &str) -> Result<String> {
        let options = [
            Self::options(architecture),
            vec!["--ptxas-options=-v".into()],
        ]
        .concat();
        nvrtc::compile(&self.source(), HEADER, &options).map(|compiled| compiled.log)
    }
}

#[derive(Clone, Copy, Hash)]
pub struct Kernel {
    pub function: Function,
    pub threads: u32,
    pub shared_bytes: u32,
}

pub struct LoadedProgram {
    context: Context,
    module: Module,
}

impl LoadedProgram {
    /// `shared_bytes` is the kernel's dynamic shared memory.
    pub fn kernel(&self, name: &str, threads: u32, shared_bytes: u32) -> Result<Kernel> {
        Ok(Kernel {
            function: self.context.function(self.module, name, shared_bytes)?,
            threads,
            shared_bytes,
        })
    }
}

/// Each program is loaded once per GPU.
pub fn load(gpu: &Gpu, program: Program, cache: Option<&dyn KernelCache>) -> Result<LoadedProgram> {
    let mut modules = gpu.modules.lock().unwrap_or_else(PoisonError::into_inner);
    let module = match modules.entry(program) {
        Entry::Occupied(entry) => *entry.get(),
        Entry::Vacant(entry) => *entry.insert(load_or_compile(gpu, program, cache)?),
    };
    Ok(LoadedProgram {
        context: gpu.context,
        module,
    })
}

fn load_or_compile(gpu: &Gpu, program: Program, cache: Option<&dyn KernelCache>) -> Result<Module> {
    let source = program.source();
    let options = Program::options(&gpu.architecture());
    let identity = format!(
        "{} {options:?} {} {source}",
        nvrtc::version()?,
        HEADER.source
    );
    if let Some(cache) = cache
        && let Some(cubin) = cache.find(&identity)
        && let Ok(module) = gpu.context.load_module(&cubin)
    {
        return Ok(module);
    }
    let cubin = nvrtc::compile(&source, HEADER, &options)?.cubin;
    if let Some(cache) = cache {
        let label = format!("kernels for {}: {program:?}", gpu.architecture());
        cache.keep(&identity, label, &cubin);
    }
    gpu.context.load_module(&cubin)
}

/// The kernels that every model needs.
pub struct CommonKernels {
    pub copy_rows: Kernel,
    pub prepare_input: Kernel,
    pub rope_cos_sin: Kernel,
    pub rotate_heads: Kernel,
    pub gate_heads: Kernel,
    pub mix_streams: Kernel,
    pub all_gather_copy: Kernel,
    pub moe_topk: Kernel,
    pub moe_align_block_size: Kernel,
    pub moe_sum: Kernel,
    pub sample: Kernel,
}

impl CommonKernels {
    pub fn load(gpu: &Gpu, cache: Option<&dyn KernelCache>) -> Result<Self> {
        let module = load(gpu, Program::Common, cache)?;
        Ok(Self {
            copy_rows: module.kernel("copy_rows", ROW_THREADS, 0)?,
            prepare_input: module.kernel("prepare_input", ROW_THREADS, 0)?,
            rope_cos_sin: module.kernel("rope_cos_sin", 64, 0)?,
            rotate_heads: module.kernel("rotate_heads", ROW_THREADS, 0)?,
            gate_heads: module.kernel("gate_heads", ROW_THREADS, 0)?,
            mix_streams: module.kernel("mix_streams", ROW_THREADS, 0)?,
            all_gather_copy: module.kernel("all_gather_copy", ROW_THREADS, 0)?,
            moe_topk: module.kernel("moe_topk", 32, 0)?,
            moe_align_block_size: module.kernel(
                "moe_align_block_size",
                ROW_THREADS,
                8 * crate::moe::MAX_EXPERTS as u32,
            )?,
            moe_sum: module.kernel("moe_sum", ROW_THREADS, 0)?,
            sample: module.kernel("sample", SAMPLE_THREADS, 0)?,
        })
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Common => f.write_str("common"),
            Self::Gemm(format) => format.fmt(f),
            Self::Attention { dim, cache, is_mla } => {
                write!(
                    f,
                    "attention, {} {} of {dim}",
                    cache.name(),
                    if *is_mla { "latents" } else { "heads" }
                )
            }
            Self::GatedDeltaNet {
                key_dim,
                value_dim,
                decays_by_channel,
                ..
            } => {
                let rule = if *decays_by_channel {
                    "Kimi delta attention"
                } else {
                    "delta rule"
                };
                write!(f, "{rule}, heads of {key_dim} by {value_dim}")
            }
            Self::Mamba2 {
                head_dim,
                state_size,
                ..
            } => write!(f, "Mamba2, heads of {state_size} by {head_dim}"),
            Self::Mamba { state_size } => write!(f, "Mamba, states of {state_size}"),
            Self::Conv1d {
                kernel_size,
                is_gated,
                ..
            } => {
                let kind = if *is_gated { "short" } else { "causal" };
                write!(f, "{kind} convolution of {kernel_size}")
            }
            Self::Indexer { dim } => write!(f, "indexer, keys of {dim}"),
        }
    }
}
