//! The engine core's side of speculative decoding: what it tells the proposer, before a step and
//! after it.

use std::collections::HashMap;

use ops::{Result, Slice};
use scheduler::{RequestId, ScheduledRequest};

use super::EngineCore;
use crate::spec_decode::{ComputedRows, DraftRequest, spare_rows};
use crate::structured_output::draft_deadline;

impl EngineCore {
    /// Speculative decoding pays only in a step without prefill, where extra rows are nearly free.
    pub(super) fn propose_draft_tokens(&mut self) -> Result<HashMap<RequestId, Vec<u32>>> {
        let may_speculate = self.proposer.is_some() && self.are_all_decoding();
        let Some(proposer) = &mut self.proposer else {
            return Ok(HashMap::new());
        };
        let ready = self.requests.iter();
        let ready = Vec::from_iter(
            ready.filter(|&(&id, _)| may_speculate && !self.pending_masks.contains(id)),
        );
        let max_lookahead = proposer
            .num_lookahead_tokens(ready.len())
            .min(spare_rows(ready.len()));
        let mut lookaheads = Vec::new();
        for &(&id, state) in &ready {
            let len = max_lookahead.min(state.max_draft_tokens());
            lookaheads.push(self.scheduler.allocate_lookahead(id, len));
        }
        let mut requests = Vec::new();
        for ((&id, state), lookahead) in ready.into_iter().zip(lookaheads) {
            requests.push(DraftRequest {
                id,
                tokens: self.scheduler.tokens(id),
                num_output_tokens: state.num_output_tokens,
                max_draft_tokens: state.max_draft_tokens(),
                cache_salt: &state.params.cache_salt,
                sampling: state.sampling_inputs(0),
                lookahead,
            });
        }
        let mut drafts = proposer.propose(&requests, &mut *self.executor)?;

        let deadline = draft_deadline(self.last_step_time, self.requests.len());
        for (id, draft) in &mut drafts {
            if let Some(state) = self.requests.get_mut(id) {
                state.prepare_draft(draft, self.tokenizer.as_deref(), deadline);
            }
        }
        Ok(drafts)
    }

    /// For a request that has been updated, and not yet finished.
    pub(super) fn computed_rows(
        &self,
        request: &ScheduledRequest,
        slice: Slice,
        num_accepted: usize,
    ) -> ComputedRows {
        let id = request.id;
        let known = self.scheduler.tokens(id)[request.positions.start + 1..]
            .iter()
            .copied();
        let next_tokens = known.chain(self.pending_masks.token(id));
        ComputedRows {
            id,
            slice,
            first_row: request.first_row,
            next_tokens: next_tokens
                .take(request.positions.len() + num_accepted)
                .collect(),
        }
    }
}
