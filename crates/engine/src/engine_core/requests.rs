//! Between steps: adding, resuming, aborting and finishing requests.

use std::ops::Range;

use scheduler::{RequestId, SchedulerRequest};
use text::MaskUpdate;

use super::EngineCore;
use crate::command::EngineCoreRequest;
use crate::lora::ReadyCall;
use crate::output::{Finish, Output};
use crate::request::Request;
use crate::request_state::{QueuedRequest, RequestState};

impl EngineCore {
    /// Takes the requests of one call. Those whose adapter is in no slot wait for one.
    pub fn add_requests(&mut self, requests: Vec<EngineCoreRequest>) {
        self.lora_slots.add(requests);
        self.queue_ready_calls();
    }

    pub(super) fn queue_ready_calls(&mut self) {
        for call in self.lora_slots.take_ready() {
            self.queue_call(call);
        }
    }

    /// Gives a call to the scheduler, at the priority of its first request.
    fn queue_call(
        &mut self,
        ReadyCall {
            requests,
            adapter,
            slot,
        }: ReadyCall,
    ) {
        let Some(first) = requests.first() else {
            return;
        };
        let priority = first.request.params.priority;
        let mut queued = Vec::with_capacity(requests.len());
        for EngineCoreRequest { id, request, route } in requests {
            let seed = request.seed.unwrap_or_else(|| self.seeds.u64(..));
            let Some(logits_start) = self.logits_start(&request) else {
                (route.sink)(Output {
                    finish: Some(Finish::Length),
                    ..Output::empty(route.index)
                });
                continue;
            };
            queued.push(SchedulerRequest {
                id,
                prompt: request.prompt.tokens,
                images: request.prompt.images,
                logits_start,
                cache_salt: request.params.cache_salt.clone(),
                adapter,
                second_text: request.second_text,
                uses_structured_output: request.params.guide.is_some(),
                payload: QueuedRequest {
                    params: request.params,
                    max_tokens: request.max_tokens,
                    seed,
                    route,
                    lora_slot: slot.clone(),
                },
            });
        }
        self.scheduler.add_requests(queued, priority);
    }

    /// The first position whose logits or hidden state the request needs, if it needs any.
    fn logits_start(&self, request: &Request) -> Option<usize> {
        let num_prompt_tokens = request.prompt.tokens.len();
        if let Some(pooler) = &self.pooler
            && let Some(rules) = request.params.pooling
        {
            Some(pooler.first_needed_position(num_prompt_tokens, rules))
        } else if request.params.prompt_logprobs.is_some() {
            Some(0)
        } else if request.max_tokens > 0 {
            Some(num_prompt_tokens - 1)
        } else {
            None
        }
    }

    /// Lets a request with structured output continue, now that its grammar has answered.
    pub fn resume_with_mask(&mut self, id: RequestId, advance: MaskUpdate) {
        let Some(token) = self.pending_masks.remove(id) else {
            return;
        };
        let Some(state) = self.requests.get_mut(&id) else {
            return;
        };
        if let Some(finish) = state.set_mask(advance) {
            return self.finish_request(id, finish);
        }
        state.output.stream(self.scheduler.num_cached_tokens(id));
        self.scheduler.append_token(id, token);
    }

    pub fn abort_requests(&mut self, ids: Range<RequestId>) {
        self.lora_slots.abort(&ids);
        self.queue_ready_calls();
        self.scheduler.remove_unstarted(&ids);
        for id in ids {
            self.remove_request(id, None);
        }
    }

    pub(super) fn finish_request(&mut self, id: RequestId, finish: Finish) {
        let num_cached_tokens = self.scheduler.num_cached_tokens(id);
        if let Some(mut state) = self.remove_request(id, Some(&finish)) {
            // A caller that has its last output must not still find the request in the statistics.
            self.publish_status();
            state.output.finish(num_cached_tokens, finish);
        }
    }

    fn remove_request(&mut self, id: RequestId, finish: Option<&Finish>) -> Option<RequestState> {
        let state = self.requests.remove(&id)?;
        self.scheduler.remove(id);
        self.pending_masks.remove(id);
        if let Some(proposer) = &mut self.proposer {
            proposer.remove_request(id);
        }
        (self.observer)(state.finished_event(finish));
        Some(state)
    }
}
