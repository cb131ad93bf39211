//! Holds kernels against another back end on small cases. One that is wrong gives way to a simpler
//! one, or stops the start.

mod cases;
mod mixers;
mod products;

use std::fmt;

use cases::Case;
use ops::{Backend, Float, Form, GatedDeltaHeads, Offload, Result, Zero, bail};

use crate::graphs::Graphs;
use crate::kernels::Program;
use crate::layout::Format;
use crate::project::Route;
use crate::{Cuda, Gpu, Settings, Sizes};

const SIZES: Sizes = Sizes {
    total: None,
    workspace: 8 << 20,
    largest_tensor: 0,
    offload: 0,
    largest_offloaded: 1 << 20,
};
const PRODUCT_ROUTES: [Route; 3] = [Route::FewRows, Route::Tiles, Route::Library];

pub struct Verdict {
    pub name: String,
    /// The largest difference, as a share of the value's size and the typical one's.
    pub error: f32,
    pub limit: f32,
    /// Whether a failure has a simpler way round it, which has passed.
    pub has_fallback: bool,
}

impl Verdict {
    pub fn is_pass(&self) -> bool {
        self.error <= self.limit
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: off by {:.4}, where {} is allowed",
            self.name, self.error, self.limit
        )
    }
}

fn distance(ours: &[Vec<f32>], theirs: &[Vec<f32>]) -> f32 {
    let of_one = |(ours, theirs): (&Vec<f32>, &Vec<f32>)| {
        let typical = (theirs.iter().map(|value| value * value).sum::<f32>() / theirs.len() as f32)
            .sqrt()
            .max(1e-9);
        let errors = ours
            .iter()
            .zip(theirs)
            .map(|(a, b)| ((a - b).abs() / (typical + b.abs())).min(f32::INFINITY));
        errors.fold(
            if ours.len() == theirs.len() {
                0.0
            } else {
                f32::INFINITY
            },
            f32::max,
        )
    };
    ours.iter().zip(theirs).map(of_one).fold(0.0, f32::max)
}

struct Examiner<'a, R> {
    /// A back end of its own, so that the cases take nothing from a plan.
    subject: Cuda,
    reference: &'a dyn Fn() -> Result<R>,
    distrusted: Vec<Route>,
    verdicts: Vec<Verdict>,
}

impl<'a, R: Backend> Examiner<'a, R> {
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
            distrusted: Vec::new(),
            verdicts: Vec::new(),
        })
    }

    /// Without the routes that have failed, and without `avoided`.
    fn error(&mut self, case: Case, avoided: &[Route], expected: &[Vec<f32>]) -> Result<f32> {
        self.subject.distrusted = [&self.distrusted, avoided].concat();
        let wants_graphs = matches!(case, Case::Steps) && self.subject.trusts(Route::Graphs);
        self.subject.queue.graphs = wants_graphs.then(Graphs::default);
        let results = case.run(&mut self.subject, false)?;
        self.subject.queue.status()?;
        let error = distance(&results, expected);
        // Ranks must all come to the same verdict.
        let member = self.subject.queue.member.as_ref();
        member.map_or(Ok(error), |member| {
            member
                .agree(0, error.to_bits().into())
                .map(|(_, bits)| f32::from_bits(bits as u32))
        })
    }

    /// On a failure, gives up one list of `fallbacks` after another until the case passes.
    fn examine(
        &mut self,
        name: String,
        case: Case,
        avoided: &[Route],
        fallbacks: &[&[Route]],
    ) -> Result<()> {
        let expected = case.run(&mut (self.reference)()?, true)?;
        let is_narrow =
            self.subject.settings.rounds_activations && !avoided.contains(&Route::Library);
        let mut verdict = Verdict {
            name,
            error: self.error(case, avoided, &expected)?,
            limit: case.limit(is_narrow),
            has_fallback: false,
        };
        for routes in fallbacks {
            if !verdict.is_pass() && !verdict.has_fallback {
                self.distrusted.extend(*routes);
                verdict.has_fallback = self.error(case, avoided, &expected)? <= verdict.limit;
            }
        }
        self.verdicts.push(verdict);
        Ok(())
    }

    fn offload(&mut self) -> Result<()> {
        self.subject.offload = Offload::new(u64::MAX);
        self.examine("weights on the host".into(), Case::Chain, &[], &[])?;
        self.subject.offload = Offload::new(0);
        Ok(())
    }

    fn program(&mut self, program: Program, with_simple: bool) -> Result<()> {
        match program {
            Program::Common => {
                for (name, case) in [
                    ("rows and angles", Case::Rows),
                    ("picks", Case::Picks),
                    ("draws", Case::Draws),
                ] {
                    self.examine(name.into(), case, &[], &[])?;
                }
            }
            Program::Project(format) => {
                let has_library = matches!(format.form, Form::Dense(_))
                    || format.narrow_type().is_some() && self.subject.settings.rounds_activations;
                let runs = [
                    (
                        "few rows",
                        11,
                        &PRODUCT_ROUTES[2..],
                        Some(Route::FewRows),
                        true,
                    ),
                    ("tiles", 70, &PRODUCT_ROUTES[2..], Some(Route::Tiles), true),
                    (
                        "cuBLASLt",
                        40,
                        &[],
                        Some(Route::Library),
                        has_library && self.subject.queue.blas.is_some(),
                    ),
                    ("simple", 19, &PRODUCT_ROUTES, None, with_simple),
                ];
                for (name, rows, avoided, route, _) in runs.into_iter().filter(|run| run.4) {
                    // One that has been given up would only test what replaces it.
                    if route.is_some_and(|route| self.distrusted.contains(&route)) {
                        continue;
                    }
                    let fallbacks: &[&[Route]] = if route.is_some() {
                        &[route.as_slice(), &PRODUCT_ROUTES]
                    } else {
                        &[]
                    };
                    self.examine(
                        format!("{format}, {name}"),
                        Case::Products { format, rows },
                        avoided,
                        fallbacks,
                    )?;
                }
            }
            Program::Recur {
                key_dim,
                value_dim,
                taps,
            } => {
                let heads = GatedDeltaHeads {
                    key: 2,
                    value: 4,
                    key_dim,
                    value_dim,
                    conv_kernel_size: taps,
                };
                self.examine(program.to_string(), Case::GatedDeltaNet(heads), &[], &[])?;
            }
            Program::Attend { dim, cache, is_mla } => {
                let name = program.to_string();
                let case = Case::Attention { dim, cache, is_mla };
                self.examine(name.clone(), case, &[], &[&[Route::Attention]])?;
                if with_simple {
                    self.examine(format!("{name}, simple"), case, &[Route::Attention], &[])?;
                }
            }
        }
        Ok(())
    }
}

impl Cuda {
    /// Checks each kernel that has been loaded. All ranks must do so together.
    pub fn check<R: Backend>(&mut self, reference: &dyn Fn() -> Result<R>) -> Result<()> {
        let mut examiner = Examiner::new(self.gpu, &self.settings, reference)?;
        let formats = self
            .formats
            .iter()
            .map(|&(format, _)| Program::Project(format));
        for program in formats
            .chain(self.mixers.iter().copied())
            .chain([Program::Common])
        {
            examiner.program(program, false)?;
        }
        if self.queue.conveyor.is_used() {
            examiner.offload()?;
        }
        examiner.subject.queue.member = self.queue.member.clone();
        if let Some(member) = &self.queue.member {
            // NCCL connects in its first collective, and would wait there for good for a rank that
            // has failed to load.
            member.link.all_gather(Vec::new())?;
            examiner.examine(
                "the exchange between GPUs".into(),
                Case::Steps,
                &[Route::Graphs],
                &[],
            )?;
        }
        if self.queue.graphs.is_some() {
            examiner.examine("graphs".into(), Case::Steps, &[], &[&[Route::Graphs]])?;
        }
        for verdict in examiner
            .verdicts
            .iter()
            .filter(|verdict| !verdict.is_pass())
        {
            if !verdict.has_fallback {
                bail!(
                    "wrong-kernel",
                    "it computes wrong numbers ({verdict}); use --device cpu, and please report \
                     what `tokenmill doctor` says"
                );
            }
            tracing::warn!(
                "GPU {} failed a check ({verdict}), so a slower way is used; please report this",
                self.gpu.ordinal
            );
        }
        self.distrusted = std::mem::take(&mut examiner.distrusted);
        if !self.trusts(Route::Graphs) {
            self.queue.graphs = None;
        }
        Ok(())
    }
}

/// Between them they take every path through the sources.
pub fn usual_programs() -> Vec<Program> {
    let format = |form, group: usize, scale| Format {
        form,
        group,
        scale,
        runs_on: false,
        is_aligned: group.is_multiple_of(8),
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
                bits: 4,
                zero: Zero::Fixed(8),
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
    ];
    let heads = [
        (128, Float::Bf16),
        (128, Float::E4m3),
        (64, Float::Bf16),
        (72, Float::Bf16),
        (256, Float::Bf16),
        (256, Float::E4m3),
        (512, Float::Bf16),
    ];
    formats
        .map(Program::Project)
        .into_iter()
        .chain(heads.map(|(dim, cache)| Program::Attend {
            dim,
            cache,
            is_mla: false,
        }))
        .chain([48, 576].map(|dim| Program::Attend {
            dim,
            cache: Float::Bf16,
            is_mla: true,
        }))
        .chain(
            [(128, 128), (22, 40)].map(|(key_dim, value_dim)| Program::Recur {
                key_dim,
                value_dim,
                taps: 4,
            }),
        )
        .chain([Program::Common])
        .collect()
}

/// Checks the programs, simple kernels too, and tells `each` of the verdicts as they come.
pub fn check_gpu<R: Backend>(
    gpu: &'static Gpu,
    settings: &Settings,
    programs: &[Program],
    reference: &dyn Fn() -> Result<R>,
    each: &mut dyn FnMut(Verdict),
) -> Result<()> {
    let mut examiner = Examiner::new(gpu, settings, reference)?;
    for &program in programs {
        examiner.program(program, true)?;
        if program == Program::Common {
            examiner.offload()?;
            examiner.examine("graphs".into(), Case::Steps, &[], &[&[Route::Graphs]])?;
        }
        examiner.verdicts.drain(..).for_each(&mut *each);
        examiner.distrusted.clear();
    }
    Ok(())
}
