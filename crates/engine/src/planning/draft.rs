//! Plans the draft model, whose memory the large one must leave free.

use checkpoint::Quantization;
use models::Architecture;
use ops::{Error, Result, bail};

use super::{PlanReport, Planner};
use crate::Options;
use crate::findings::Findings;

/// The tokens that a draft model's cache holds, unless the user asks for more.
const USUAL_LENGTH: usize = 16_384;
/// Models of one family may pad their tokenizer's vocabulary by this many tokens.
const PADDING: usize = 1024;

pub struct Draft {
    pub planner: Planner,
    pub options: Options,
    pub report: PlanReport,
}

impl Draft {
    /// `length` is the large model's context.
    pub fn plan(options: Options, target: &Architecture, length: usize, needs_weights: bool) -> Result<Self> {
        Self::attempt(options, target, length, needs_weights).map_err(Self::blame)
    }

    pub fn blame(error: Error) -> Error {
        Error::new(error.code, format!("the draft model of --speculative-config: {error}"))
    }

    fn attempt(mut options: Options, target: &Architecture, length: usize, needs_weights: bool) -> Result<Self> {
        let mut findings = Findings::default();
        let planner = Planner::open(&options, needs_weights, &mut findings);
        let mut planner = findings.settle(planner)?;
        let model = &mut planner.model;
        let (own, other) = (model.architecture.vocabulary, target.vocabulary);
        if own.abs_diff(other) > PADDING {
            bail!("draft-mismatch", "it has {own} tokens and the model {other}; choose one with the same tokenizer");
        }
        // Rounding a draft changes no output, and halves its time.
        if options.quantization.is_none() && model.stored_quantization().is_none() {
            (options.quantization, model.on_load) = (Some("int8".into()), Some(Quantization::Int8));
        }
        options.max_model_len.get_or_insert(USUAL_LENGTH.min(length).min(model.architecture.context.length));
        let mut plan = planner.fit(&options, false)?;
        plan.blocks = plan.blocks_per_request;
        let report = PlanReport::new(&planner.model, &planner.host, &options, plan, Vec::new());
        Ok(Self { planner, options, report })
    }

    pub fn bytes(&self) -> u64 {
        let plan = &self.report.plan;
        plan.ranks.iter().map(|rank| rank.weights_bytes + rank.scratch_bytes + plan.kv_cache_bytes(rank)).sum()
    }
}
