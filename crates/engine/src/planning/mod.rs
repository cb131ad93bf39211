//! From options to a plan, or to the changes that would give one.

mod hardware;
mod remedies;
mod report;

use checkpoint::{Folder, OnLoad, Quantization};
pub use hardware::Host;
use models::Architecture;
use ops::{Result, error};
use plan::{Plan, Wishes};
pub use report::PlanReport;

use crate::findings::{Findings, Severity};
use crate::model::{Model, tokenizer_folder};
use crate::{Device, Options};

/// A model, and a machine to fit it on.
pub struct Planner {
    pub model: Model,
    /// The tokenizer's folder, where it is not the model's.
    other_folder: Option<Folder>,
    pub host: Host,
}

/// Holds the flags against what the model can do.
pub fn check_wishes(model: &Architecture, options: &Options, findings: &mut Findings) {
    let (context, ranks, heads) = (&model.context, options.tensor_parallel_size, model.heads.query);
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
    if options.max_num_seqs == 0 || options.max_num_batched_tokens == 0 || options.max_model_len == Some(0) {
        findings.add(
            Severity::Error,
            [error!("bad-flag", "--max-num-seqs, --max-num-batched-tokens and --max-model-len must be at least 1")],
        );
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
        Some(Self { model, other_folder, host })
    }

    pub fn tokenizer_folder(&self) -> &Folder {
        self.other_folder.as_ref().unwrap_or(&self.model.folder)
    }

    fn attempt(&self, options: &Options, mapped: bool) -> Result<Plan> {
        let wishes = Wishes {
            length: options.max_model_len,
            sequences: options.max_num_seqs,
            step_tokens: options.max_num_batched_tokens,
            ranks: options.tensor_parallel_size,
            kv_float: options.kv_cache_dtype,
            kv_bytes: options.kv_cache_memory_bytes,
        };
        let quantization = options
            .quantization
            .as_deref()
            .and_then(Quantization::named)
            .filter(|_| self.model.stored_quantization().is_none());
        let source = OnLoad { source: &self.model.survey, quantization, float: options.dtype };
        Plan::new(&self.model.architecture, &source, &wishes, &self.host.hardware(options, mapped)?)
    }

    pub fn report(&self, options: &Options, findings: &mut Findings) -> Result<PlanReport> {
        let mut plan = self.attempt(options, false)?;
        // Mapped pages count as resident, so a limit that the user set could not be kept.
        let may_map =
            options.device == Device::Cpu && options.memory_limit.is_none() && options.memory_utilization.is_none();
        if plan.room == 0 && may_map && options.weight_cache.is_some() && self.model.checkpoint.is_some() {
            plan = Some(self.attempt(options, true)?).filter(|mapped| mapped.fits).unwrap_or(plan);
        }
        let remedies = if plan.fits { Vec::new() } else { self.remedies(options, &plan) };
        let report = PlanReport::new(&self.model, &self.host, options, plan, remedies);
        report.add_notices(findings);
        Ok(report)
    }
}

/// Plans a model without reading its weights, or even having them. A plan that does not fit is no error.
pub fn plan(options: &Options) -> Result<PlanReport> {
    let mut findings = Findings::default();
    let planner = Planner::open(options, false, &mut findings);
    let report = findings.settle(planner)?.report(options, &mut findings)?;
    findings.settle(Some(report))
}
