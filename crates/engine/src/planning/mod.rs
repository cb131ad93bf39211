//! From options to a plan, or to the changes that would give one.

mod draft;
mod hardware;
mod remedies;
mod report;

use std::cell::RefCell;

use checkpoint::{Folder, OnLoad, Quantization};
pub use draft::Draft;
pub use hardware::Host;
use models::{Architecture, Task};
use ops::{Result, error};
use plan::{Counts, Plan, Wishes};
pub use report::PlanReport;

use crate::findings::{Findings, Severity};
use crate::model::{Model, tokenizer_folder};
use crate::{Device, Options, WeightCache};

type CountKey = (usize, Option<Quantization>, Option<usize>, usize);

/// A model, and a machine to fit it on.
pub struct Planner {
    pub model: Model,
    /// The tokenizer's folder, where it is not the model's.
    other_folder: Option<Folder>,
    pub host: Host,
    pub draft: Option<Box<Draft>>,
    /// By ranks, quantization, the largest picture and the step. Remedies change nothing else that is counted.
    counted: RefCell<Vec<(CountKey, Counts)>>,
}

fn step_tokens(model: &Architecture, options: &Options) -> usize {
    let whole = if model.is_encoder() { options.max_model_len.unwrap_or(model.context.length) } else { 0 };
    options.step_tokens().max(whole)
}

/// Holds the flags against what the model can do.
pub fn check_wishes(model: &Architecture, options: &Options, findings: &mut Findings) {
    let (context, ranks, heads) = (&model.context, options.tensor_parallel_size, model.most_ranks());
    if let Some(length) = options.max_model_len.filter(|&length| length > context.length) {
        let (limit, source) = (context.length, &context.source);
        let (severity, advice) = match (context.is_hard, options.allow_long_max_model_len) {
            (true, _) => (Severity::Error, "Lower it"),
            (false, true) => (Severity::Warning, "Answers past that length are likely to be poor"),
            (false, false) => {
                (Severity::Error, "Lower it, add --rope-scaling, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to try anyway")
            }
        };
        findings.add(
            severity,
            [error!(
                "too-long",
                "--max-model-len {length} is more than the model's {limit} tokens ({source}). {advice}"
            )],
        );
    }
    if !(1..=heads).contains(&ranks) {
        findings.add(
            Severity::Error,
            [error!(
                "bad-flag",
                "--tensor-parallel-size is {ranks}, but must be from 1 to the model's {heads} attention heads"
            )],
        );
    }
    let (stages, replicas, layers) = (options.pipeline_parallel_size, options.data_parallel_size, model.layer_count());
    let has_draft =
        options.speculation.as_ref().is_some_and(|speculation| speculation.draft_options(options, 1).is_some());
    let refusals = [
        (
            !(1..=layers).contains(&stages),
            format!("--pipeline-parallel-size is {stages}, but must be from 1 to the model's {layers} layers"),
        ),
        (stages > 1 && (!model.can_be_parted() || model.task != Task::Generate), "this model cannot be cut into pipeline stages, since it pools or its layers share more than the residual stream; use --tensor-parallel-size".into()),
(model.task != Task::Generate && options.speculation.is_some(), "--speculative-config is for models that generate; leave it out".into()),
(replicas == 0, "--data-parallel-size must be at least 1".into()),
        (
            has_draft && (stages > 1 || replicas > 1 || options.cluster.is_some()),
            "a draft model cannot run with stages, replicas or mpirun; use the ngram method".into(),
        ),
    ];
    findings.add(
        Severity::Error,
        refusals.into_iter().filter(|(holds, _)| *holds).map(|(_, message)| error!("bad-flag", "{message}")),
    );
    if options.max_num_seqs == 0 || options.step_tokens() == 0 || options.max_model_len == Some(0) {
        findings.add(
            Severity::Error,
            [error!("bad-flag", "--max-num-seqs, --max-num-batched-tokens and --max-model-len must be at least 1")],
        );
    }
    if matches!(options.device, Device::Cuda { .. }) && step_tokens(model, options) > cuda::MOST_ROWS {
        findings.add(
            Severity::Error,
            [error!("bad-flag", "--max-num-batched-tokens may be at most {} on a card", cuda::MOST_ROWS)],
        );
    }
    if matches!(options.device, Device::Cuda { .. }) && options.dtype == Some(ops::Float::F32) {
        findings.add(
            Severity::Notice,
            [error!("no-effect", "--dtype float32 has no effect: a card multiplies in bfloat16")],
        );
    }
    if options.max_num_batched_tokens.is_some_and(|tokens| tokens < step_tokens(model, options)) {
        findings.add(
            Severity::Notice,
            [error!(
                "no-effect",
                "--max-num-batched-tokens has no effect below the context: an encoder reads a prompt whole"
            )],
        );
    }
    if options.device == Device::Cpu && options.enforce_eager {
        findings.add(Severity::Notice, [error!("no-effect", "--enforce-eager has no effect: a CPU has no graphs")]);
    }
    if options.device == Device::Cpu && options.cpu_offload_bytes > 0 {
        findings.add(
            Severity::Notice,
            [error!("no-effect", "--cpu-offload-gb has no effect: on a CPU the weights are already in host memory")],
        );
    }
}

impl Planner {
    pub fn open(options: &Options, needs_weights: bool, findings: &mut Findings) -> Option<Self> {
        let model = Model::open(
            findings.attempt(Folder::open(&options.model, &options.hub))?,
            options,
            needs_weights,
            findings,
        )?;
        check_wishes(&model.architecture, options, findings);
        let other_folder = findings.attempt(tokenizer_folder(options))?;
        let host = findings.attempt(Host::measure(
            options,
            other_folder.as_ref().unwrap_or(&model.folder),
            &model.architecture,
        ))?;
        let threads = host.threads_per_rank(options);
        let draft = options.speculation.as_ref().and_then(|speculation| speculation.draft_options(options, threads));
        let length = options.max_model_len.unwrap_or(model.architecture.context.length);
        let draft = draft.map(|draft| Draft::plan(draft, &model.architecture, length, needs_weights).map(Box::new));
        let draft = findings.attempt(draft.transpose())?;
        Some(Self { model, other_folder, host, draft, counted: RefCell::default() })
    }

    pub fn tokenizer_folder(&self) -> &Folder {
        self.other_folder.as_ref().unwrap_or(&self.model.folder)
    }

    fn draft_bytes(&self, options: &Options) -> u64 {
        self.draft.as_ref().map_or(0, |draft| draft.bytes(options.max_model_len))
    }

    fn fit(&self, options: &Options, mapped: bool) -> Result<Plan> {
        let (Model { architecture, survey, .. }, hardware) =
            (&self.model, self.host.hardware(options, mapped, self.draft_bytes(options))?);
        let quantization = self.model.conversion(options.quantization.as_deref())?;
        let mut architecture = architecture.clone();
        architecture.vision.take_if(|_| options.images.per_prompt == Some(0));
        let picture = architecture.vision.as_mut().map(|vision| {
            vision.most_tokens = vision.most_tokens.min(options.max_model_len.unwrap_or(usize::MAX));
            vision.most_tokens
        });
        let architecture = &architecture;
        let (key, mut counted) = (
            (options.tensor_parallel_size, quantization, picture, step_tokens(architecture, options)),
            self.counted.borrow_mut(),
        );
        let at = counted.iter().position(|(known, _)| *known == key).unwrap_or(counted.len());
        if at == counted.len() {
            let source = OnLoad { source: survey, quantization, float: options.dtype };
            let counts = Counts::new(
                architecture,
                &source,
                &survey.widths,
                &*hardware.footprint,
                [options.pipeline_parallel_size, key.0],
                key.3,
            )?;
            counted.push((key, counts));
        }
        let wishes = Wishes {
            length: options.max_model_len,
            sequences: options.max_num_seqs,
            kv_float: options.kv_cache_dtype,
            kv_bytes: options.kv_cache_memory_bytes,
        };
        Plan::new(architecture, &counted[at].1, &wishes, &hardware)
    }

    /// Falls back on leaving the weights in the cache's file, where all the machine's memory could not hold them.
    fn attempt(&self, options: &Options) -> Result<Plan> {
        let plan = self.fit(options, false)?;
        // Mapped pages count as resident, so a limit that the user set could not be kept.
        let may_map =
            options.device == Device::Cpu && options.memory_limit.is_none() && self.model.checkpoint.is_some();
        let has_room = |cache: &WeightCache| cache.has_room_for(plan.ranks.iter().map(|rank| rank.packed_bytes).sum());
        if plan.room > 0 || !may_map || !options.weight_cache.as_ref().is_some_and(has_room) {
            return Ok(plan);
        }
        let is_too_large = self.fit(&Options { memory_utilization: Some(1.0), ..options.clone() }, false)?.room == 0;
        if is_too_large { self.fit(options, true) } else { Ok(plan) }
    }

    pub fn report(&self, options: &Options, findings: &mut Findings) -> Result<PlanReport> {
        let plan = self.attempt(options)?;
        let remedies = if plan.fits { Vec::new() } else { self.remedies(options) };
        let report = PlanReport::new(self, options, plan, remedies);
        report.add_notices(findings);
        Ok(report)
    }
}

/// Plans a model without reading its weights, or even having them. A plan that does not fit is no error.
pub fn plan(options: &Options) -> Result<PlanReport> {
    let ((options, why), mut findings) = (crate::device::choose(options.clone(), false)?, Findings::default());
    let planner = Planner::open(&options, false, &mut findings);
    let mut report = findings.settle(planner)?.report(&options, &mut findings)?;
    report.device += &why;
    findings.settle(Some(report))
}
