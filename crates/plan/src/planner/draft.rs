//! Plans the draft model, whose memory the large one must leave free.

use checkpoint::Quantization;
use config::Options;
use models::Architecture;
use ops::{BLOCK_TOKENS, Error, Result, bail};

use super::{PlanReport, Planner};
use crate::Plan;
use crate::diagnostics::Diagnostics;

/// The tokens that a draft model's cache holds, unless the user asks for more.
const USUAL_LENGTH: usize = 8192;
/// Models of one family may pad their tokenizer's vocabulary by this many tokens.
const PADDING: usize = 1024;

pub struct DraftPlan {
    pub planner: Planner,
    pub options: Options,
    pub report: PlanReport,
}

impl DraftPlan {
    /// `length` is the large model's context.
    pub fn plan(
        options: Options,
        target: &Architecture,
        length: usize,
        needs_weights: bool,
    ) -> Result<Self> {
        Self::attempt(options, target, length, needs_weights).map_err(Self::blame)
    }

    pub fn blame(error: Error) -> Error {
        Error::new(
            error.code,
            format!("the draft model of --speculative-config: {error}"),
        )
    }

    fn attempt(
        mut options: Options,
        target: &Architecture,
        length: usize,
        needs_weights: bool,
    ) -> Result<Self> {
        let mut diagnostics = Diagnostics::default();
        let planner = Planner::open(&options, needs_weights, &mut diagnostics);
        let mut planner = diagnostics.settle(planner)?;
        let model = &mut planner.model;
        let own = model.architecture.vocab_size;
        let other = target.vocab_size;
        if own.abs_diff(other) > PADDING {
            bail!(
                "draft-mismatch",
                "it has {own} tokens and the model {other}; choose one with the same tokenizer"
            );
        }
        if model.architecture.is_recurrent() {
            bail!(
                "draft-mismatch",
                "it has recurrent layers, which cannot go back after a wrong guess; use the ngram \
                 method"
            );
        }
        // Rounding a draft changes no output, and halves its time.
        if options.quantization.is_none() && model.stored_quantization().is_none() {
            options.quantization = Some("int8".into());
            model.on_load = Some(Quantization::Int8);
        }
        let usual = USUAL_LENGTH.min(model.architecture.context.length);
        options.max_model_len = Some(options.max_model_len.unwrap_or(usual).min(length));
        let mut plan = planner.fit(&options, false)?;
        plan.num_blocks = blocks(&plan, plan.max_model_len);
        let report = PlanReport::new(&planner, &options, plan, Vec::new());
        Ok(Self {
            planner,
            options,
            report,
        })
    }

    /// Beside a large model with a context of `length`, if that is known.
    pub fn bytes(&self, length: Option<usize>) -> u64 {
        let plan = &self.report.plan;
        let rank = &self.report.plan.ranks[0];
        let length = length.map_or(plan.max_model_len, |length| length.min(plan.max_model_len));
        let graphs = if self.options.device != config::Device::Cpu && self.options.uses_graphs() {
            cuda::GRAPH_BYTES
        } else {
            0
        };
        graphs
            + rank.weights_bytes
            + rank.scratch_bytes
            + blocks(plan, length) as u64 * rank.block_bytes
    }
}

/// A draft's windows free nothing, since it must be able to go back.
fn blocks(plan: &Plan, length: usize) -> usize {
    length.div_ceil(BLOCK_TOKENS) * plan.ranks[0].cache.groups.windows.len()
}
