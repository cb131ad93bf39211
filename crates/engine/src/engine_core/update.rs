//! The last part of a step: collects sampled tokens, verifies draft tokens and finishes requests.

use std::time::{Duration, Instant};

use executor::Overlap;
use ops::{Result, SamplerOutput};
use scheduler::ScheduledRequest;

use super::{EngineCore, InFlightStep};
use crate::command::Command;
use crate::events::Event;
use crate::output::Finish;
use crate::request_state::{RequestState, RequestStatus};
use crate::spec_decode::DraftResult;

/// What one step did for one request.
#[derive(Default)]
struct RequestUpdate {
    num_accepted: usize,
    finish: Option<Finish>,
}

impl EngineCore {
    /// Processes the oldest steps, and leaves in flight those that the next step may overlap.
    pub(super) fn update(&mut self, has_submitted: bool) -> Result<()> {
        let max_in_flight = self.max_in_flight(has_submitted);
        while self.in_flight.len() > max_in_flight
            && let Some(step) = self.in_flight.pop_front()
        {
            self.process_outputs(step)?;
        }
        Ok(())
    }

    fn max_in_flight(&self, has_submitted: bool) -> usize {
        // A proposer needs the sampled tokens, and the vision encoder and a slot an idle device.
        if self.proposer.is_some() || self.has_encoder_work() || self.lora_slots.can_load() {
            return 0;
        }
        let can_sample_ahead = || self.requests.values().all(RequestState::can_sample_ahead);
        match self.executor.overlap() {
            Overlap::Pipeline(num_stages) if has_submitted => num_stages - 1,
            Overlap::Pipeline(_) => self.in_flight.len().saturating_sub(1),
            Overlap::Async if has_submitted && can_sample_ahead() => 1,
            Overlap::Async | Overlap::None => 0,
        }
    }

    fn process_outputs(&mut self, step: InFlightStep) -> Result<()> {
        let mut outputs = self.executor.collect()?.into_iter();
        let now = Instant::now();
        let step_time = now - step.started;
        // Later steps were only waiting for this one until now.
        for later in &mut self.in_flight {
            later.started = now;
        }
        let num_prefill_tokens = step
            .requests
            .iter()
            .map(ScheduledRequest::num_prefill_tokens)
            .sum();
        self.prefill_budget
            .record_step(num_prefill_tokens, step_time);
        self.last_step_time = step_time;

        let mut slices = step.slices.into_iter();
        let mut computed_rows = Vec::new();
        let mut draft_results = Vec::new();
        for (request, &num_outputs) in step.requests.iter().zip(&step.num_outputs) {
            let request_outputs = outputs.by_ref().take(num_outputs).collect();
            let update = self.update_request(request, request_outputs, step_time);
            if !request.draft_tokens.is_empty() {
                (self.observer)(Event::Draft {
                    tokens: request.draft_tokens.len(),
                    accepted: update.num_accepted,
                });
            }
            if let Some(slice) = slices.next() {
                computed_rows.push(self.computed_rows(request, slice, update.num_accepted));
            }
            if let Some(finish) = update.finish {
                self.finish_request(request.id, finish);
            }
            draft_results.push(DraftResult {
                id: request.id,
                num_draft_tokens: request.draft_tokens.len(),
                num_accepted: update.num_accepted,
            });
        }
        let Some(proposer) = &mut self.proposer else {
            return Ok(());
        };
        if num_prefill_tokens == 0 {
            proposer.record_step(step_time.as_secs_f64(), &draft_results);
        }
        proposer.record_rows(computed_rows);
        // Blocks go to and from the disk before the next proposal.
        if self.disk_cache.is_some() {
            proposer.catch_up(&mut *self.executor)?;
        }
        Ok(())
    }

    /// Takes a request's outputs, up to the first token that differs from its draft.
    fn update_request(
        &mut self,
        request: &ScheduledRequest,
        outputs: Vec<Option<SamplerOutput>>,
        step_time: Duration,
    ) -> RequestUpdate {
        let id = request.id;
        let mut update = RequestUpdate::default();
        // It may have ended while the step was in flight.
        let Some(state) = self.requests.get_mut(&id) else {
            return update;
        };
        let num_cached_tokens = self.scheduler.num_cached_tokens(id);
        // With `max_tokens` 0, the prompt's last position has no output.
        let is_done_scoring = outputs.len() < request.logit_positions.len();

        for (position, output) in request.logit_positions.clone().zip(outputs) {
            let Some(sampled) = output else {
                update.finish = Some(Finish::NotFinite);
                return update;
            };
            if state.is_prompt_logit(position) {
                update.finish = state.output.add_prompt_logprobs(sampled.logprobs);
                if update.finish.is_some() {
                    return update;
                }
                continue;
            }
            let token = sampled.token;
            (self.observer)(state.record_token(Instant::now(), num_cached_tokens));
            let commands = self.commands.clone();
            let on_mask = move |advance| commands.send(Command::Mask(id, advance));
            match state.append_token(sampled, self.tokenizer.as_deref(), on_mask) {
                RequestStatus::Running => {}
                RequestStatus::WaitingForMask => {
                    self.pending_masks.insert(id, token, step_time);
                    return update;
                }
                RequestStatus::Finished(finish) => {
                    update.finish = Some(finish);
                    return update;
                }
            }
            state.output.stream(num_cached_tokens);
            self.scheduler.append_token(id, token);
            if request.draft_tokens.get(update.num_accepted) != Some(&token) {
                break;
            }
            self.scheduler.accept_draft_token(id);
            update.num_accepted += 1;
        }
        if is_done_scoring {
            update.finish = Some(Finish::Length);
        }
        update
    }
}
