//! The interface between the engine core and a source of draft tokens.

use std::collections::HashMap;

use config::CHEAP_ROWS;
use executor::Executor;
use ops::{Result, SamplingInputs, Slice};
use scheduler::RequestId;

pub trait Proposer: Send {
    /// Draft tokens for a step that decodes these requests and has no prefill. It is called
    /// before every other step too, with no requests.
    fn propose(
        &mut self,
        requests: &[DraftRequest],
        target: &mut dyn Executor,
    ) -> Result<HashMap<RequestId, Vec<u32>>>;

    /// The positions in the target's KV cache that it would like for each request of the next step.
    fn num_lookahead_tokens(&self, _batch_size: usize) -> usize {
        0
    }

    /// Takes the rows of every step that were not rejected.
    fn record_rows(&mut self, _rows: Vec<ComputedRows>) {}

    /// Finishes its writes to the blocks of the last step, which `propose` also does.
    fn catch_up(&mut self, _target: &mut dyn Executor) -> Result<()> {
        Ok(())
    }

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
    /// How its next token will be sampled.
    pub sampling: SamplingInputs<'a>,
    /// See [`scheduler::Scheduler::allocate_lookahead`].
    pub lookahead: Option<Slice>,
}

/// One request's rows in a step of the target model.
pub struct ComputedRows {
    pub id: RequestId,
    pub slice: Slice,
    pub first_row: usize,
    /// The token after each of them, as far as those are known.
    pub next_tokens: Vec<u32>,
}

/// How one request's draft fared in verification.
pub struct DraftResult {
    pub id: RequestId,
    pub num_draft_tokens: usize,
    pub num_accepted: usize,
}

/// The draft tokens that each request may have. They share the rows that are nearly free.
pub fn spare_rows(batch_size: usize) -> usize {
    (CHEAP_ROWS / batch_size.max(1)).saturating_sub(1)
}

impl DraftRequest<'_> {
    /// The most tokens to draft for it.
    pub fn draft_limit(&self, num_speculative_tokens: usize, batch_size: usize) -> usize {
        spare_rows(batch_size)
            .min(num_speculative_tokens)
            .min(self.max_draft_tokens)
    }
}

#[cfg(test)]
impl<'a> DraftRequest<'a> {
    pub fn unconstrained(id: RequestId, tokens: &'a [u32], max_draft_tokens: usize) -> Self {
        static NONE_SEEN: std::sync::LazyLock<HashMap<u32, u32>> =
            std::sync::LazyLock::new(HashMap::new);
        let sampling = SamplingInputs {
            sampling: super::draft_sampling::GREEDY,
            uniform: 0.0,
            allowed: &[],
            mask: &[],
            banned: &[],
            bias: &[],
            penalties: ops::Penalties::NONE,
            seen: &NONE_SEEN,
        };
        Self {
            id,
            tokens,
            num_output_tokens: 9,
            max_draft_tokens,
            cache_salt: "",
            sampling,
            lookahead: None,
        }
    }
}
