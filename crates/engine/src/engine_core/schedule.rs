//! The first part of a step: gives the scheduler its token budget, draft tokens and ready images.

use std::collections::HashMap;
use std::sync::Arc;

use executor::Overlap;
use ops::{PENDING, Result};
use scheduler::{BlockKey, ImageSpan, RequestId, SchedulerHooks, SchedulerOutput};

use super::EngineCore;
use crate::disk_cache::DiskCache;
use crate::encoder_cache::EncoderCache;
use crate::request_state::{QueuedRequest, RequestState};

struct StepHooks<'a> {
    draft_tokens: HashMap<RequestId, Vec<u32>>,
    encoder_cache: Option<&'a mut EncoderCache>,
    disk_cache: Option<&'a DiskCache>,
}

impl SchedulerHooks for StepHooks<'_> {
    fn draft_tokens(&mut self, id: RequestId) -> Vec<u32> {
        self.draft_tokens.remove(&id).unwrap_or_default()
    }

    fn is_image_ready(&mut self, image: &ImageSpan, cache_salt: &Arc<str>) -> bool {
        match &mut self.encoder_cache {
            Some(cache) => cache.check_and_update(image, cache_salt),
            None => true,
        }
    }

    fn encoder_cache_rows(&self, image: &ImageSpan, cache_salt: &Arc<str>) -> Arc<[u32]> {
        match &self.encoder_cache {
            Some(cache) => cache.rows(image, cache_salt),
            None => Arc::default(),
        }
    }

    fn is_on_disk(&self, key: &BlockKey) -> bool {
        self.disk_cache.is_some_and(|disk| disk.store.contains(key))
    }
}

impl EngineCore {
    pub(super) fn schedule(&mut self) -> Result<SchedulerOutput<QueuedRequest>> {
        if self.executor.overlap() == Overlap::Async {
            self.append_placeholders();
        }
        let token_budget = self.token_budget();
        let draft_tokens = self.propose_draft_tokens()?;
        if let Some(cache) = &mut self.encoder_cache {
            cache.begin_step();
        }
        let mut hooks = StepHooks {
            draft_tokens,
            encoder_cache: self.encoder_cache.as_mut(),
            disk_cache: self.disk_cache.as_ref(),
        };
        let mut scheduled = self.scheduler.schedule(token_budget, &mut hooks);
        if let Some(disk) = &mut self.disk_cache {
            disk.restore(std::mem::take(&mut scheduled.restores));
        }
        for new in scheduled.new_requests.drain(..) {
            let state = RequestState::new(new.payload, self.scheduler.tokens(new.id));
            self.requests.insert(new.id, state);
        }
        Ok(scheduled)
    }

    /// Async scheduling: gives each request a placeholder for the token that the step in flight
    /// samples. The device replaces it by that step's sampler output of the same index.
    fn append_placeholders(&mut self) {
        let Some(step) = self.in_flight.back() else {
            return;
        };
        let mut outputs_end = 0;
        for (request, &num_outputs) in step.requests.iter().zip(&step.num_outputs) {
            if num_outputs == 0 {
                continue;
            }
            outputs_end += num_outputs as u32;
            let position = request.logit_positions.start + num_outputs - 1;
            if let Some(state) = self.requests.get(&request.id)
                && !state.is_prompt_logit(position)
                && state.continues_after(position)
            {
                self.scheduler
                    .append_token(request.id, PENDING | (outputs_end - 1));
            }
        }
    }

    fn token_budget(&self) -> usize {
        // Decodes are spread over the steps that a pipeline holds, so that no stage idles.
        if let Overlap::Pipeline(num_stages) = self.executor.overlap()
            && self.proposer.is_none()
            && self.are_all_decoding()
            && !self.scheduler.has_running_prefill()
        {
            return self.requests.len().div_ceil(num_stages).max(1);
        }
        // Chunked prefill is paced only while a client watches tokens arrive.
        if !self.requests.values().any(RequestState::is_streaming) {
            return usize::MAX;
        }
        let num_decoding = self
            .requests
            .values()
            .filter(|state| state.is_decoding())
            .count();
        num_decoding.saturating_add(self.prefill_budget.max_prefill_tokens())
    }

    /// Whether every request that could be in the next step has sampled its first token.
    pub(super) fn are_all_decoding(&self) -> bool {
        self.requests.values().all(RequestState::is_decoding)
            && !self.scheduler.has_startable_request()
    }
}
