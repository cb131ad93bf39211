//! The second part of a step: hands the scheduled batch to the executor.

use std::time::Instant;

use ops::Result;
use plan::pooling::Pooler;
use scheduler::SchedulerOutput;

use super::{EngineCore, InFlightStep};
use crate::events::Event;
use crate::request_state::QueuedRequest;

impl EngineCore {
    pub(super) fn execute(&mut self, scheduled: SchedulerOutput<QueuedRequest>) -> Result<()> {
        self.publish_status();
        let now = Instant::now();
        for request in &scheduled.requests {
            if let Some(state) = self.requests.get_mut(&request.id)
                && state.record_scheduled(now)
            {
                (self.observer)(Event::Started {
                    prompt_tokens: state.num_prompt_tokens,
                    cached_tokens: self.scheduler.num_cached_tokens(request.id),
                    restored_tokens: self.scheduler.num_restored_tokens(request.id),
                });
            }
        }
        (self.observer)(Event::Step {
            tokens: scheduled.batch.tokens.len(),
        });
        match self.pooler.clone() {
            Some(pooler) => self.run_pooling(scheduled, &pooler),
            None => self.submit(scheduled),
        }
    }

    /// Begins the forward pass and the sampling. `update` collects the result.
    fn submit(&mut self, scheduled: SchedulerOutput<QueuedRequest>) -> Result<()> {
        let mut logit_rows = Vec::new();
        let mut sampling = Vec::new();
        let mut num_outputs = Vec::new();
        for request in &scheduled.requests {
            let state = &self.requests[&request.id];
            let tokens = self.scheduler.tokens(request.id);
            let first_output = sampling.len();
            for position in request.logit_positions.clone() {
                let Some(metadata) = state.sampling_metadata(tokens, position) else {
                    break;
                };
                sampling.push(metadata);
                logit_rows.push(request.row(position));
            }
            num_outputs.push(sampling.len() - first_output);
        }
        let slices = match self.proposer {
            Some(_) => scheduled.batch.slices.clone(),
            None => Vec::new(),
        };
        let started = Instant::now();
        self.executor
            .submit(scheduled.batch, logit_rows, &sampling)?;
        self.in_flight.push_back(InFlightStep {
            requests: scheduled.requests,
            num_outputs,
            slices,
            started,
        });
        Ok(())
    }

    /// A pooling model samples nothing, so its step runs to the end and is never in flight.
    fn run_pooling(
        &mut self,
        scheduled: SchedulerOutput<QueuedRequest>,
        pooler: &Pooler,
    ) -> Result<()> {
        let mut rows = Vec::new();
        for request in &scheduled.requests {
            let rules = self
                .requests
                .get(&request.id)
                .and_then(|state| state.params.pooling);
            for position in request.logit_positions.clone() {
                if rules.is_some_and(|rules| pooler.needs(position, rules)) {
                    rows.push(request.row(position));
                }
            }
        }
        let num_rows = rows.len();
        let hidden_states = self.executor.hidden_states(scheduled.batch, rows)?;
        let hidden_size = hidden_states.len() / num_rows.max(1);
        let mut hidden_states = hidden_states.chunks(hidden_size.max(1));
        for request in scheduled.requests {
            let Some(state) = self.requests.get_mut(&request.id) else {
                continue;
            };
            let finish = state.output.add_hidden_states(
                pooler,
                request.logit_positions,
                &mut hidden_states,
                state.num_prompt_tokens,
            );
            if let Some(finish) = finish {
                self.finish_request(request.id, finish);
            }
        }
        Ok(())
    }

    /// Loads adapters into their slots, for as long as the step took, so that streams keep half of
    /// their speed. Returns whether there was anything to load.
    pub(super) fn load_adapters(&mut self, step_started: Instant) -> Result<bool> {
        if !self.lora_slots.can_load() || !self.in_flight.is_empty() {
            return Ok(false);
        }
        self.lora_slots
            .load(&mut *self.executor, step_started.elapsed())?;
        self.queue_ready_calls();
        Ok(true)
    }

    /// Gives the vision encoder its time slice, for an image that a request has stopped before.
    pub(super) fn run_vision_encoder(&mut self, step_started: Instant) -> Result<()> {
        match &mut self.encoder_cache {
            Some(cache) => cache.run_encoder(&mut *self.executor, step_started.elapsed()),
            None => Ok(()),
        }
    }
}
