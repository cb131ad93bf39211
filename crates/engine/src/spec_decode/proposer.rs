//! The interface between the engine core and a source of draft tokens.

use std::collections::HashMap;

use config::CHEAP_ROWS;
use scheduler::RequestId;

pub trait Proposer: Send {
    /// Draft tokens for a step that decodes these requests and has no prefill.
    fn propose(&mut self, requests: &[DraftRequest]) -> HashMap<RequestId, Vec<u32>>;

    /// Takes the outcome of a step without prefill, with a result for each of its requests.
    fn record_step(&mut self, seconds: f64, results: &[DraftResult]);

    fn remove_request(&mut self, id: RequestId);
}

/// A decoding request, as a proposer sees it.
pub struct DraftRequest<'a> {
    pub id: RequestId,
    /// The prompt and the output.
    pub tokens: &'a [u32],
    pub num_output_tokens: usize,
    pub max_draft_tokens: usize,
    pub cache_salt: &'a str,
    /// Sorted. Empty where all are allowed.
    pub allowed_token_ids: &'a [u32],
    pub logit_bias: &'a [(u32, f32)],
}

/// How one request's draft fared in verification.
pub struct DraftResult {
    pub id: RequestId,
    pub num_draft_tokens: usize,
    pub num_accepted: usize,
}

impl DraftRequest<'_> {
    /// The most tokens to draft for it. A batch's requests share the rows that are nearly free.
    pub fn draft_limit(&self, num_speculative_tokens: usize, batch_size: usize) -> usize {
        let spare_rows = (CHEAP_ROWS / batch_size).saturating_sub(1);
        spare_rows
            .min(num_speculative_tokens)
            .min(self.max_draft_tokens)
    }
}
