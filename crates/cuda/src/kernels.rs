//! The kernels' sources, each compiled for one format or one kind of head when a model first needs
//! it.

use std::sync::PoisonError;

use ops::{Float, Result};

use crate::Gpu;
use crate::ffi::driver::Function;
use crate::ffi::nvrtc;
use crate::jobs::{self, ROW_THREADS, SAMPLE_THREADS};
use crate::layout::Format;

/// Keeps compiled kernels between runs. Whatever is wrong with an entry must make it absent.
pub trait KernelCache: Send + Sync {
    /// `identity` covers all that shapes the code.
    fn find(&self, identity: &str) -> Option<Vec<u8>>;

    fn keep(&self, identity: &str, label: String, code: &[u8]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    Common,
    Project(Format),
    Attend {
        dim: usize,
        cache: Float,
        is_mla: bool,
    },
    Recur {
        key_dim: usize,
        value_dim: usize,
        taps: usize,
    },
}

macro_rules! sources {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../kernels/", $file))),*) };
}

/// A constant may serve only some formats.
const UNUSED_IS_FINE: &str = "--diag-suppress=177";
const HEADER: [&str; 2] = ["ptx.cuh", sources!("ptx.cuh")];

impl Program {
    fn source(self) -> String {
        let (settings, body) = match self {
            Self::Common => (Vec::new(), sources!("rows.cu", "experts.cu", "sample.cu")),
            Self::Project(format) => (format.settings(), sources!("weights.cuh", "project.cu")),
            Self::Recur {
                key_dim,
                value_dim,
                taps,
            } => (
                vec![
                    ("KEY_DIM", key_dim as u32),
                    ("VALUE_DIM", value_dim as u32),
                    ("TAPS", taps as u32),
                ],
                sources!("delta.cu"),
            ),
            Self::Attend { dim, cache, is_mla } => {
                let many = crate::attention::many_queries(dim) as u32;
                (
                    vec![
                        ("DIM", dim as u32),
                        ("CACHE", jobs::type_of(cache)),
                        ("MANY_QUERIES", many),
                        ("LATENT", is_mla.into()),
                    ],
                    sources!("attention.cu"),
                )
            }
        };
        let settings: String = settings
            .iter()
            .map(|(name, value)| format!("#define {name} {value}u\n"))
            .collect();
        format!(
            "#include \"ptx.cuh\"\n{settings}{}{}{body}",
            jobs::declarations(),
            sources!("common.cuh")
        )
    }

    fn options(architecture: &str) -> Vec<String> {
        vec![
            format!("--gpu-architecture={architecture}"),
            "--std=c++17".into(),
            UNUSED_IS_FINE.into(),
        ]
    }

    /// What the assembler says of each kernel's registers and spills. It needs no GPU.
    pub fn assemble(self, architecture: &str) -> Result<String> {
        let options = [
            Self::options(architecture),
            vec!["--ptxas-options=-v".into()],
        ]
        .concat();
        nvrtc::compile(&self.source(), HEADER, &options).map(|(_, log)| log)
    }
}

#[derive(Clone, Copy, Hash)]
pub struct Kernel {
    pub function: Function,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// Gives a kernel of the program by its name, threads and bytes of dynamic shared memory.
pub fn load(
    gpu: &Gpu,
    program: Program,
    cache: Option<&dyn KernelCache>,
) -> Result<impl Fn(&str, u32, u32) -> Result<Kernel> + use<>> {
    let context = gpu.context;
    let mut modules = gpu.modules.lock().unwrap_or_else(PoisonError::into_inner);
    let module = match modules.get(&program) {
        Some(&module) => module,
        None => {
            let source = program.source();
            let options = Program::options(&gpu.architecture());
            let identity = format!("{} {options:?} {} {source}", nvrtc::version()?, HEADER[1]);
            let module = match cache
                .and_then(|cache| cache.find(&identity))
                .and_then(|code| context.module(&code).ok())
            {
                Some(module) => module,
                None => {
                    let (code, _) = nvrtc::compile(&source, HEADER, &options)?;
                    cache.iter().for_each(|cache| {
                        cache.keep(
                            &identity,
                            format!("kernels for {}: {program:?}", gpu.architecture()),
                            &code,
                        )
                    });
                    context.module(&code)?
                }
            };
            *modules.entry(program).or_insert(module)
        }
    };
    Ok(move |name: &str, threads, shared_bytes| {
        Ok(Kernel {
            function: context.function(module, name, shared_bytes)?,
            threads,
            shared_bytes,
        })
    })
}

/// Those that every model needs.
pub struct CommonKernels {
    pub move_rows: Kernel,
    pub prepare: Kernel,
    pub angles: Kernel,
    pub exchange: Kernel,
    pub route: Kernel,
    pub sort_assignments: Kernel,
    pub mix_experts: Kernel,
    pub sample: Kernel,
}

impl CommonKernels {
    pub fn load(gpu: &Gpu, cache: Option<&dyn KernelCache>) -> Result<Self> {
        let kernel = load(gpu, Program::Common, cache)?;
        Ok(Self {
            move_rows: kernel("move_rows", ROW_THREADS, 0)?,
            prepare: kernel("prepare", ROW_THREADS, 0)?,
            angles: kernel("angles", 64, 0)?,
            exchange: kernel("exchange", ROW_THREADS, 0)?,
            route: kernel("route", 32, 0)?,
            sort_assignments: kernel(
                "sort_assignments",
                ROW_THREADS,
                8 * crate::experts::MOST_EXPERTS as u32,
            )?,
            mix_experts: kernel("mix_experts", ROW_THREADS, 0)?,
            sample: kernel("sample", SAMPLE_THREADS, 0)?,
        })
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Common => f.write_str("common"),
            Self::Project(format) => format.fmt(f),
            Self::Attend { dim, cache, is_mla } => {
                write!(
                    f,
                    "attention, {} {} of {dim}",
                    cache.name(),
                    if *is_mla { "latents" } else { "heads" }
                )
            }
            Self::Recur {
                key_dim, value_dim, ..
            } => write!(f, "delta rule, heads of {key_dim} by {value_dim}"),
        }
    }
}
