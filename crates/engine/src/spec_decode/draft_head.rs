//! Speculative decoding with a draft head (MTP or EAGLE-3), which runs on the target model's ranks
//! and reads its hidden states.
//!
//! The head's keys and values are in the target's blocks, so it must *catch up* on every row of
//! every step, whether or not it drafts. That waits for the next step's proposal, since a row needs
//! the token after it, and can then share a pass with the first draft tokens.

use std::collections::HashMap;
use std::time::Instant;

use config::{CHEAP_ROWS, SpeculativeConfig};
use executor::Executor;
use models::DraftPass;
use ops::{Result, Slice};
use scheduler::RequestId;
use tracing::Level;

use super::cost_model::{DraftCostModel, PRIOR_ACCEPTANCE_RATE, ROW_COST};
use super::draft_sampling::{DraftSampling, DraftVocab};
use super::proposer::{ComputedRows, DraftRequest, DraftResult, Proposer};

/// The weight of each verified token in the moving average of the acceptance rate.
const ACCEPTANCE_WEIGHT: f64 = 1.0 / 16.0;

pub struct DraftHeadProposer {
    num_speculative_tokens: usize,
    vocab: DraftVocab,
    cost_model: DraftCostModel,
    /// The chance that a draft token is accepted if those before it are.
    acceptance_rate: f64,
    /// The rows of the target's last step, whose hidden states are still on the device.
    last_step: Vec<ComputedRows>,
    has_caught_up: bool,
}

/// One request's draft, while it grows.
struct PartialDraft {
    id: RequestId,
    /// A position for each token that it may have.
    lookahead: Slice,
    sampling: DraftSampling,
    tokens: Vec<u32>,
}

impl Proposer for DraftHeadProposer {
    fn propose(
        &mut self,
        requests: &[DraftRequest],
        target: &mut dyn Executor,
    ) -> Result<HashMap<RequestId, Vec<u32>>> {
        let mut finished = HashMap::new();
        let Some(baseline_seconds) = self.cost_model.allow_drafting(requests.len()) else {
            self.catch_up(target)?;
            return Ok(finished);
        };
        // Catching up by itself skips attention, which counts after a prefill.
        if self
            .last_step
            .iter()
            .any(|rows| rows.next_tokens.len() > CHEAP_ROWS)
        {
            self.catch_up(target)?;
        }
        let (mut pass, mut drafts) = self.first_pass(requests);
        while !pass.source_rows.is_empty() {
            let started = Instant::now();
            let is_logged = tracing::enabled!(Level::DEBUG);
            let sampling = Vec::from_iter(
                drafts
                    .iter()
                    .map(|draft| draft.sampling.metadata(is_logged)),
            );
            let outputs = target.draft(pass, &sampling)?;
            let cost = started.elapsed().as_secs_f64() / baseline_seconds;
            if !drafts.is_empty() {
                self.cost_model.spend(cost);
            }

            pass = DraftPass {
                is_recycled: true,
                ..DraftPass::default()
            };
            let sampled = std::mem::take(&mut drafts).into_iter().zip(outputs);
            for ((mut draft, output), row) in sampled.zip(0..) {
                let token = output
                    .as_ref()
                    .and_then(|output| self.vocab.target_token(output.token));
                if let (Some(output), Some(token)) = (output, token) {
                    draft.tokens.push(token);
                    draft.sampling.append_token(output.token);
                    if let Some(logprobs) = output.logprobs {
                        draft.log(logprobs.chosen.logprob);
                    }
                    if self.should_grow(&draft, cost) {
                        draft.add_next_row(&mut pass, row);
                        drafts.push(draft);
                        continue;
                    }
                }
                finished.insert(draft.id, draft.tokens);
            }
        }
        Ok(finished)
    }

    fn num_lookahead_tokens(&self, batch_size: usize) -> usize {
        match self.cost_model.allow_drafting(batch_size) {
            Some(_) => self.num_speculative_tokens,
            None => 0,
        }
    }

    fn record_rows(&mut self, rows: Vec<ComputedRows>) {
        self.last_step = rows;
        self.has_caught_up = false;
    }

    fn catch_up(&mut self, target: &mut dyn Executor) -> Result<()> {
        let (pass, _) = self.first_pass(&[]);
        if !pass.source_rows.is_empty() {
            target.draft(pass, &[])?;
        }
        Ok(())
    }

    fn record_step(&mut self, seconds: f64, results: &[DraftResult]) {
        let mut num_draft_tokens = 0;
        let mut num_accepted = 0;
        for result in results {
            num_draft_tokens += result.num_draft_tokens;
            num_accepted += result.num_accepted;
            // What follows a rejected token says nothing.
            for index in 0..result.num_draft_tokens.min(result.num_accepted + 1) {
                let outcome = f64::from(index < result.num_accepted);
                self.acceptance_rate += ACCEPTANCE_WEIGHT * (outcome - self.acceptance_rate);
            }
        }
        self.cost_model
            .record_step(results.len(), seconds, num_draft_tokens, num_accepted);
    }

    fn remove_request(&mut self, _id: RequestId) {}
}

impl DraftHeadProposer {
    pub fn new(config: &SpeculativeConfig, vocab: DraftVocab) -> Self {
        Self {
            num_speculative_tokens: config.num_speculative_tokens,
            vocab,
            cost_model: DraftCostModel::new(config.back_off),
            acceptance_rate: PRIOR_ACCEPTANCE_RATE,
            last_step: Vec::new(),
            has_caught_up: true,
        }
    }

    /// The pass that catches up, and gives the first draft token of each request that was in the
    /// last step.
    fn first_pass(&mut self, requests: &[DraftRequest]) -> (DraftPass, Vec<PartialDraft>) {
        let mut pass = DraftPass::default();
        let mut drafts = Vec::new();
        for rows in &self.last_step {
            let len = rows.next_tokens.len();
            let request = requests.iter().find(|request| request.id == rows.id);
            let lookahead = request.and_then(|request| request.lookahead.as_ref());
            let lookahead =
                lookahead.filter(|slice| len > 0 && slice.start + 1 == rows.slice.start + len);
            let (slice, first) = match lookahead {
                Some(lookahead) if self.has_caught_up => (lookahead, len - 1),
                _ if self.has_caught_up || len == 0 => continue,
                _ => (&rows.slice, 0),
            };
            pass.batch.slices.push(Slice {
                rope_length: slice.rope_length,
                ..Slice::causal(slice.start, len - first, slice.block_tables.clone())
            });
            pass.batch.tokens.extend(&rows.next_tokens[first..]);
            pass.source_rows
                .extend((first..len).map(|index| (rows.first_row + index) as u32));
            if let (Some(request), Some(lookahead)) = (request, lookahead) {
                pass.logit_rows.push(pass.source_rows.len() as u32 - 1);
                drafts.push(PartialDraft {
                    id: rows.id,
                    lookahead: lookahead.clone(),
                    sampling: DraftSampling::new(&request.sampling, &self.vocab),
                    tokens: Vec::new(),
                });
            }
        }
        self.has_caught_up = true;
        (pass, drafts)
    }

    /// Whether one more token is worth `cost`, in baseline steps.
    fn should_grow(&self, draft: &PartialDraft, cost: f64) -> bool {
        let len = draft.tokens.len();
        let chance = self.acceptance_rate.powi(len as i32 + 1);
        len < draft.lookahead.len && (chance > cost + ROW_COST || !self.cost_model.backs_off())
    }
}

impl PartialDraft {
    /// Adds the row for its last token, whose logits were the last pass's at `source_row`.
    fn add_next_row(&self, pass: &mut DraftPass, source_row: u32) {
        pass.logit_rows.push(pass.source_rows.len() as u32);
        pass.source_rows.push(source_row);
        pass.batch.tokens.extend(self.tokens.last());
        pass.batch.slices.push(Slice {
            start: self.lookahead.start + self.tokens.len(),
            len: 1,
            ..self.lookahead.clone()
        });
    }

    fn log(&self, logprob: f32) {
        tracing::debug!(
            "request {} has {} tokens and the draft {:?}, whose last has the logprob {logprob}",
            self.id,
            self.lookahead.start + 2,
            self.tokens
        );
    }
}
