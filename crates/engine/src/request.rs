//! A request that the input processor has checked, and that the engine core trusts.

use std::sync::Arc;

use budget::Budget;
use ops::{Penalties, Sampling};
use plan::Suppression;
use plan::pooling::PoolingRules;
use text::Guide;

use crate::lora::LoraAdapter;
use crate::prompt::Prompt;

/// One sequence to generate, known to be valid for the engine that made it.
pub struct Request {
    pub(crate) prompt: Prompt,
    /// In a pair of texts, the position of the second's first token.
    pub(crate) second_text: Option<usize>,
    pub(crate) max_tokens: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) params: Arc<ValidatedParams>,
}

/// The sampling parameters that the requests of one call share, merged with the model's defaults.
pub(crate) struct ValidatedParams {
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub logit_bias: Vec<(u32, f32)>,
    /// Sorted. Empty where all are allowed.
    pub allowed_token_ids: Vec<u32>,
    pub suppression: Option<Arc<Suppression>>,
    /// The structured output's start state. Each sequence takes a copy.
    pub guide: Option<Guide>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub pooling: Option<PoolingRules>,

    pub min_tokens: usize,
    pub stop: Arc<[String]>,
    /// The caller's, sorted.
    pub stop_token_ids: Vec<u32>,
    /// The caller's and the model's, sorted.
    pub all_stop_token_ids: Vec<u32>,
    pub include_stop_str_in_output: bool,
    pub skip_special_tokens: bool,
    /// Tool call and reasoning markers, which `skip_special_tokens` leaves in the text.
    pub marker_token_ids: Vec<u32>,
    pub stream: bool,

    /// Includes the tenant.
    pub cache_salt: Arc<str>,
    pub adapter: Option<Arc<LoraAdapter>>,
    pub priority: i64,
    pub data_parallel_rank: Option<usize>,
    pub budget: Budget,
}

impl ValidatedParams {
    /// Whether anything but `max_tokens` can end a sequence.
    pub fn may_stop_early(&self) -> bool {
        !self.all_stop_token_ids.is_empty() || !self.stop.is_empty()
    }

    pub fn has_repetition_penalty(&self) -> bool {
        self.penalties.repetition != 1.0
    }
}
