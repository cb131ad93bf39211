//! Plans the draft model, whose memory the target model must leave free.

use config::{Device, Options};
use models::Architecture;
use ops::{BLOCK_TOKENS, Error, Result, bail};

use super::{PlanReport, Planner};
use crate::Plan;
use crate::diagnostics::Diagnostics;

/// The tokens that a draft model's cache holds, unless the user asks for more.
const DEFAULT_MAX_MODEL_LEN: usize = 8192;
/// Models of one family may pad their tokenizer's vocabulary by this many tokens.
const MAX_VOCAB_PADDING: usize = 1024;

pub struct DraftPlan {
    pub planner: Planner,
    pub options: Options,
    pub report: PlanReport,
}

impl DraftPlan {
    /// Says in an error that it is the draft model's.
    pub fn blame(error: Error) -> Error {
        Error::new(
            error.code,
            format!("the draft model of --speculative-config: {error}"),
        )
    }

    pub(super) fn new(
        mut options: Options,
        target: &Architecture,
        target_len: usize,
        needs_weights: bool,
    ) -> Result<Self> {
        let mut diagnostics = Diagnostics::default();
        let planner = Planner::open(&mut options, needs_weights, &mut diagnostics);
        let planner = diagnostics.into_result(planner)?;
        let model = &planner.model;
        let draft_vocab = model.architecture.vocab_size;
        let target_vocab = target.vocab_size;
        if draft_vocab.abs_diff(target_vocab) > MAX_VOCAB_PADDING {
            bail!(
                "draft-mismatch",
                "it has {draft_vocab} tokens and the model {target_vocab}; choose one with the \
                 same tokenizer"
            );
        }
        if model.architecture.is_recurrent() {
            bail!(
                "draft-mismatch",
                "it has recurrent layers, which cannot roll back a rejected draft token; use the \
                 ngram method"
            );
        }
        // Quantizing a draft model changes no output, and halves its time.
        if options.quantization.is_none() && model.stored_quantization().is_none() {
            options.quantization = Some("int8".into());
        }
        let default_len = DEFAULT_MAX_MODEL_LEN.min(model.architecture.context.length);
        options.max_model_len = Some(options.max_model_len.unwrap_or(default_len).min(target_len));
        let config = planner.resolve(&options)?;
        let mut plan = planner.fit(&config, false)?;
        plan.num_blocks = blocks(&plan, plan.max_model_len);
        let report = PlanReport::new(&planner, &options, config, plan, Vec::new());
        Ok(Self {
            planner,
            options,
            report,
        })
    }

    /// Its memory beside a target model with a context of `length`, if that is known.
    pub fn bytes(&self, length: Option<usize>) -> u64 {
        let plan = &self.report.plan;
        let rank = &plan.ranks[0];
        let config = &self.report.config;
        let length = length.map_or(plan.max_model_len, |length| length.min(plan.max_model_len));
        let graphs = if config.device != Device::Cpu && config.use_cuda_graphs {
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

/// A draft model's sliding windows free no blocks, since it must be able to roll back.
fn blocks(plan: &Plan, length: usize) -> usize {
    length.div_ceil(BLOCK_TOKENS) * plan.ranks[0].cache.groups.windows.len()
}
