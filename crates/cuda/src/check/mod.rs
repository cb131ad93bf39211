//! The startup self-test. It compares kernels with a reference back end on small cases. A kernel
//! that fails is replaced by a simpler one, and if there is none, startup fails.

mod attention;
mod cases;
mod gemm;
mod harness;
mod indexer;
mod moe;
mod programs;
mod recurrent;
mod result;
mod rows;
mod sampler;
mod steps;

use cases::Case;
use ops::{
    Backend, Conv1dShape, Form, GatedDeltaHeads, Mamba2Heads, MambaShape, Offload, Result,
    ShortConvShape, StateSpec, bail,
};
pub use programs::representative_programs;
pub use result::CheckResult;
use result::max_error;

use crate::fast_path::FastPath;
use crate::format::Format;
use crate::graphs::GraphCache;
use crate::kernels::Program;
use crate::tensor_parallel::Vote;
use crate::{Cuda, Gpu, PlannedSizes, Settings};

const SIZES: PlannedSizes = PlannedSizes {
    total: None,
    workspace: 8 << 20,
    largest_tensor: 0,
    offload: 0,
    largest_offloaded: 1 << 20,
};
const GEMM_PATHS: [FastPath; 3] = [
    FastPath::SkinnyGemm,
    FastPath::TiledGemm,
    FastPath::CublasLt,
];

struct SelfTest<'a, R> {
    /// A separate back end, so that the cases use none of the planned memory.
    subject: Cuda,
    reference: &'a dyn Fn() -> Result<R>,
    disabled: Vec<FastPath>,
    results: Vec<CheckResult>,
}

impl<'a, R: Backend> SelfTest<'a, R> {
    fn new(
        gpu: &'static Gpu,
        settings: &Settings,
        reference: &'a dyn Fn() -> Result<R>,
    ) -> Result<Self> {
        let subject = Cuda::new(
            gpu,
            Settings {
                uses_graphs: false,
                ..settings.clone()
            },
            SIZES,
            None,
        )?;
        Ok(Self {
            subject,
            reference,
            disabled: Vec::new(),
            results: Vec::new(),
        })
    }

    /// Runs the case without the paths that have failed, and without `avoided`.
    fn measure_error(
        &mut self,
        case: Case,
        avoided: &[FastPath],
        expected: &[Vec<f32>],
    ) -> Result<f32> {
        self.subject.disabled = [&self.disabled, avoided].concat();
        let wants_graphs =
            matches!(case, Case::RepeatedSteps) && self.subject.is_enabled(FastPath::CudaGraphs);
        self.subject.queue.graphs = wants_graphs.then(GraphCache::default);
        let outputs = case.run(&mut self.subject, false)?;
        self.subject.queue.status()?;
        let error = max_error(&outputs, expected);
        let Some(member) = &self.subject.queue.member else {
            return Ok(error);
        };
        // All ranks must reach the same result. Errors are not negative, so their bits order as
        // they do.
        let worst = member.agree(Vote {
            key: 0,
            size: error.to_bits().into(),
        })?;
        Ok(f32::from_bits(worst.size as u32))
    }

    /// If the case fails, disables each set of `fallbacks` in turn until it passes.
    fn run_case(
        &mut self,
        name: String,
        case: Case,
        avoided: &[FastPath],
        fallbacks: &[&[FastPath]],
    ) -> Result<()> {
        let expected = case.run(&mut (self.reference)()?, true)?;
        let quantizes_inputs =
            self.subject.settings.quantizes_activations && !avoided.contains(&FastPath::CublasLt);
        let mut result = CheckResult {
            name,
            error: self.measure_error(case, avoided, &expected)?,
            limit: case.limit(quantizes_inputs),
            has_fallback: false,
        };
        for paths in fallbacks {
            if !result.is_pass() && !result.has_fallback {
                self.disabled.extend(*paths);
                result.has_fallback = self.measure_error(case, avoided, &expected)? <= result.limit;
            }
        }
        self.results.push(result);
        Ok(())
    }

    fn offload(&mut self) -> Result<()> {
        self.subject.offload = Offload::new(u64::MAX);
        self.run_case("CPU offload".into(), Case::Offload, &[], &[])?;
        self.subject.offload = Offload::new(0);
        Ok(())
    }

    fn cuda_graphs(&mut self) -> Result<()> {
        self.run_case(
            "CUDA graphs".into(),
            Case::RepeatedSteps,
            &[],
            &[&[FastPath::CudaGraphs]],
        )
    }

    fn common(&mut self) -> Result<()> {
        for (name, case) in [
            ("row operations and RoPE", Case::Rows),
            ("column operations", Case::Columns),
            ("head operations and residual streams", Case::Streams),
            ("greedy sampling and logprobs", Case::GreedySampling),
            ("random sampling", Case::RandomSampling),
        ] {
            self.run_case(name.into(), case, &[], &[])?;
        }
        self.run_case("latent MoE".into(), Case::LatentMoe, &[], &[&GEMM_PATHS])
    }

    fn gemm(&mut self, format: Format, with_simple: bool) -> Result<()> {
        let without_cublas = [FastPath::CublasLt];
        self.gemm_path(
            format,
            "skinny GEMM",
            FastPath::SkinnyGemm,
            11,
            &without_cublas,
        )?;
        self.gemm_path(
            format,
            "tiled GEMM",
            FastPath::TiledGemm,
            70,
            &without_cublas,
        )?;
        let is_w8a8 =
            format.quantized_input_type().is_some() && self.subject.settings.quantizes_activations;
        let is_dense = matches!(format.form, Form::Dense(_));
        if (is_dense || is_w8a8) && self.subject.queue.blas.is_some() {
            self.gemm_path(format, "cuBLASLt", FastPath::CublasLt, 40, &[])?;
        }
        if with_simple {
            let case = Case::Gemm { format, rows: 19 };
            self.run_case(format!("{format}, simple GEMM"), case, &GEMM_PATHS, &[])?;
        }
        Ok(())
    }

    /// `rows` and `avoided` must make the dispatch take `path`.
    fn gemm_path(
        &mut self,
        format: Format,
        name: &str,
        path: FastPath,
        rows: usize,
        avoided: &[FastPath],
    ) -> Result<()> {
        // The case would only test the path's replacement.
        if self.disabled.contains(&path) {
            return Ok(());
        }
        let case = Case::Gemm { format, rows };
        self.run_case(
            format!("{format}, {name}"),
            case,
            avoided,
            &[&[path], &GEMM_PATHS],
        )
    }

    fn recurrent(&mut self, program: Program, spec: StateSpec) -> Result<()> {
        self.run_case(program.to_string(), Case::Recurrent(spec), &[], &[])
    }

    fn program(&mut self, program: Program, with_simple: bool) -> Result<()> {
        // More than a block of a convolution has threads, and not whole cells.
        let channels = 137;
        match program {
            Program::Common => self.common()?,
            Program::Gemm(format) => self.gemm(format, with_simple)?,
            Program::GatedDeltaNet {
                key_dim,
                value_dim,
                conv_kernel_size,
                decays_by_channel,
            } => {
                let heads = GatedDeltaHeads {
                    key: 2,
                    value: 4,
                    key_dim,
                    value_dim,
                    conv_kernel_size,
                    decays_by_channel,
                };
                self.recurrent(program, StateSpec::GatedDeltaNet(heads))?;
            }
            Program::Mamba2 {
                head_dim,
                state_size,
                conv_kernel_size,
            } => {
                let heads = Mamba2Heads {
                    num_heads: 4,
                    head_dim,
                    n_groups: 2,
                    state_size,
                    conv_kernel_size,
                };
                self.recurrent(program, StateSpec::Mamba2(heads))?;
            }
            Program::Mamba { state_size } => {
                let shape = MambaShape {
                    channels,
                    state_size,
                };
                self.recurrent(program, StateSpec::Mamba(shape))?;
            }
            Program::Conv1d {
                kernel_size,
                dilation,
                is_gated,
            } => {
                let spec = if is_gated {
                    StateSpec::ShortConv(ShortConvShape {
                        channels,
                        conv_kernel_size: kernel_size,
                    })
                } else {
                    StateSpec::CausalConv1d(Conv1dShape {
                        channels,
                        kernel_size,
                        dilation,
                    })
                };
                self.recurrent(program, spec)?;
            }
            Program::Indexer { dim } => {
                self.run_case(program.to_string(), Case::Indexer { dim }, &[], &[])?;
            }
            Program::Attention { dim, cache, is_mla } => {
                let name = program.to_string();
                let case = Case::Attention { dim, cache, is_mla };
                self.run_case(name.clone(), case, &[], &[&[FastPath::FlashAttention]])?;
                if with_simple {
                    self.run_case(
                        format!("{name}, simple"),
                        case,
                        &[FastPath::FlashAttention],
                        &[],
                    )?;
                }
            }
        }
        Ok(())
    }
}

impl Cuda {
    /// Checks each kernel that has been loaded. All ranks must do so together.
    pub fn check<R: Backend>(&mut self, reference: &dyn Fn() -> Result<R>) -> Result<()> {
        let mut test = SelfTest::new(self.gpu, &self.settings, reference)?;
        let formats = self
            .formats
            .iter()
            .map(|&(format, _)| Program::Gemm(format));
        for program in formats
            .chain(self.mixer_programs.iter().copied())
            .chain([Program::Common])
        {
            test.program(program, false)?;
        }
        if self.queue.prefetcher.is_used() {
            test.offload()?;
        }
        test.subject.queue.member = self.queue.member.clone();
        if let Some(member) = &self.queue.member {
            // NCCL connects in its first collective, where it would hang if a rank had failed to
            // load. This barrier fails instead.
            member.group.all_gather(Vec::new())?;
            test.run_case(
                "the all-gather between GPUs".into(),
                Case::RepeatedSteps,
                &[FastPath::CudaGraphs],
                &[],
            )?;
        }
        if self.queue.graphs.is_some() {
            test.cuda_graphs()?;
        }
        for result in test.results.iter().filter(|result| !result.is_pass()) {
            if !result.has_fallback {
                bail!(
                    "wrong-kernel",
                    "it computes wrong numbers ({result}); use --device cpu, and please report \
                     what `tokenmill doctor` says"
                );
            }
            tracing::warn!(
                "GPU {} failed a check ({result}), so a slower fallback is used; please report \
                 this",
                self.gpu.ordinal
            );
        }
        self.disabled = std::mem::take(&mut test.disabled);
        if !self.is_enabled(FastPath::CudaGraphs) {
            self.queue.graphs = None;
        }
        Ok(())
    }
}

/// Checks the programs, including their fallback kernels, and calls `report` with each result.
pub fn check_gpu<R: Backend>(
    gpu: &'static Gpu,
    settings: &Settings,
    programs: &[Program],
    reference: &dyn Fn() -> Result<R>,
    report: &mut dyn FnMut(CheckResult),
) -> Result<()> {
    let mut test = SelfTest::new(gpu, settings, reference)?;
    for &program in programs {
        test.program(program, true)?;
        if program == Program::Common {
            test.offload()?;
            test.cuda_graphs()?;
        }
        for result in test.results.drain(..) {
            report(result);
        }
        test.disabled.clear();
    }
    Ok(())
}
