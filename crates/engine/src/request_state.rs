//! The engine core's state for a started request. The scheduler has its tokens and its blocks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ops::{Choice, SamplerOutput, SamplingInputs, SamplingMetadata};
use text::{MaskUpdate, NoBranch, Tokenizer};

use crate::command::{LoadToken, OutputRoute};
use crate::events::Event;
use crate::lora::SlotToken;
use crate::output::Finish;
use crate::output_processor::{OutputProcessor, TokenText};
use crate::request::ValidatedParams;
use crate::sampling_state::SamplingState;

/// After its grammar was too slow for a draft, a request gets none for this many tokens.
const SLOW_GRAMMAR_PAUSE: usize = 16;

/// The little that is kept of a request until it starts.
pub struct QueuedRequest {
    pub params: Arc<ValidatedParams>,
    pub max_tokens: usize,
    pub seed: u64,
    pub route: OutputRoute,
    pub lora_slot: Option<SlotToken>,
}

pub struct RequestState {
    pub params: Arc<ValidatedParams>,
    pub num_prompt_tokens: usize,
    pub num_output_tokens: usize,
    max_tokens: usize,
    sampling: SamplingState,
    /// Unless it can sample ahead: each of its draft tokens, with the state after it.
    draft_states: VecDeque<(u32, SamplingState)>,
    /// It gets no draft until it has this many output tokens.
    drafts_resume_at: usize,
    pub output: OutputProcessor,
    arrival_time: Instant,
    first_scheduled_time: Option<Instant>,
    first_token_time: Option<Instant>,
    last_token_time: Option<Instant>,
    _load: LoadToken,
    _lora_slot: Option<SlotToken>,
}

/// Where a request stands after a token.
pub enum RequestStatus {
    Running,
    /// Its token is neither computed nor sent until its grammar has said what may follow.
    WaitingForMask,
    Finished(Finish),
}

impl RequestState {
    pub fn new(request: QueuedRequest, prompt: &[u32]) -> Self {
        let params = request.params;
        let route = request.route;
        Self {
            num_prompt_tokens: prompt.len(),
            num_output_tokens: 0,
            max_tokens: request.max_tokens,
            sampling: SamplingState::new(params.clone(), request.seed, prompt),
            draft_states: VecDeque::new(),
            drafts_resume_at: 0,
            output: OutputProcessor::new(params.clone(), route.index, route.sink),
            params,
            arrival_time: route.arrival,
            first_scheduled_time: None,
            first_token_time: None,
            last_token_time: None,
            _load: route.load,
            _lora_slot: request.lora_slot,
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.num_output_tokens > 0
    }

    pub fn is_streaming(&self) -> bool {
        self.is_decoding() && self.params.stream
    }

    pub fn can_sample_ahead(&self) -> bool {
        self.sampling.can_sample_ahead()
    }

    /// Whether the logits at `position` score a prompt token, and so sample none.
    pub fn is_prompt_logit(&self, position: usize) -> bool {
        position + 1 < self.num_prompt_tokens
    }

    /// Whether `max_tokens` allows another token after the one that is sampled at `position`.
    pub fn continues_after(&self, position: usize) -> bool {
        position + 2 < self.num_prompt_tokens + self.max_tokens
    }

    /// The most draft tokens that its next step could verify.
    pub fn max_draft_tokens(&self) -> usize {
        if self.num_output_tokens < self.drafts_resume_at {
            return 0;
        }
        (self.max_tokens - self.num_output_tokens).saturating_sub(1)
    }

    /// Finds the masks and penalties that would follow each draft token, and cuts the draft short
    /// where its grammar refuses it or misses the deadline.
    pub fn prepare_draft(
        &mut self,
        draft: &mut Vec<u32>,
        tokenizer: Option<&Tokenizer>,
        deadline: Instant,
    ) {
        self.draft_states.clear();
        if self.can_sample_ahead() {
            return;
        }
        for &token in &*draft {
            let last = self
                .draft_states
                .back()
                .map_or(&self.sampling, |(_, state)| state);
            let timeout = deadline.saturating_duration_since(Instant::now());
            match last.branch(token, &TokenText::new(token, tokenizer).bytes, timeout) {
                Ok(state) => self.draft_states.push_back((token, state)),
                Err(cause) => {
                    if cause == NoBranch::TimedOut && self.draft_states.is_empty() {
                        self.drafts_resume_at = self.num_output_tokens + SLOW_GRAMMAR_PAUSE;
                    }
                    break;
                }
            }
        }
        draft.truncate(self.draft_states.len());
    }

    /// How to sample the token that follows its output and then `num_ahead` more.
    pub fn sampling_inputs(&self, num_ahead: usize) -> SamplingInputs<'_> {
        match num_ahead
            .checked_sub(1)
            .and_then(|index| self.draft_states.get(index))
        {
            Some((_, state)) => state.draw(self.num_output_tokens + num_ahead, 0),
            None => self.sampling.draw(self.num_output_tokens, num_ahead),
        }
    }

    /// What the sampler does with the logits at `position`, if anything. `tokens` are those known.
    pub fn sampling_metadata(
        &self,
        tokens: &[u32],
        position: usize,
    ) -> Option<SamplingMetadata<'_>> {
        if let Some(&next) = tokens.get(position + 1) {
            return Some(SamplingMetadata {
                choice: Choice::Given(next),
                logprobs: self.params.prompt_logprobs,
            });
        }
        if self.max_tokens == 0 {
            return None;
        }
        let num_ahead = position + 1 - self.num_prompt_tokens - self.num_output_tokens;
        Some(SamplingMetadata {
            choice: Choice::Sample(self.sampling_inputs(num_ahead)),
            logprobs: self.params.logprobs,
        })
    }

    /// If it then waits for a mask, another thread calls `on_mask` with the argument for
    /// [`Self::set_mask`].
    pub fn append_token(
        &mut self,
        sampled: SamplerOutput,
        tokenizer: Option<&Tokenizer>,
        on_mask: impl FnOnce(MaskUpdate) + Send + 'static,
    ) -> RequestStatus {
        let token = sampled.token;
        self.num_output_tokens += 1;
        let text = TokenText::new(token, tokenizer);
        if let Some(finish) = self
            .output
            .add_token(sampled, &text, self.num_output_tokens)
        {
            return RequestStatus::Finished(finish);
        }
        match self.draft_states.pop_front() {
            Some((drafted, state)) if drafted == token => self.sampling = state,
            _ => {
                self.draft_states.clear();
                self.sampling.append_token(token);
                if let Some(guide) = &mut self.sampling.guide
                    && guide.accept(token, &text.bytes, on_mask).is_pending()
                {
                    return RequestStatus::WaitingForMask;
                }
            }
        }
        match self.check_length() {
            Some(finish) => RequestStatus::Finished(finish),
            None => RequestStatus::Running,
        }
    }

    /// Takes the grammar's answer, which may end the request.
    pub fn set_mask(&mut self, advance: MaskUpdate) -> Option<Finish> {
        match advance {
            Ok(Some(mask)) => {
                self.sampling.guide.as_mut()?.set_mask(mask);
                self.check_length()
            }
            Ok(None) => Some(Finish::EndOfSequence),
            Err(error) if self.params.budget.shortage().is_some() => {
                Some(Finish::OverBudget(error.message))
            }
            Err(error) => Some(Finish::GrammarFailed(error.message)),
        }
    }

    fn check_length(&self) -> Option<Finish> {
        (self.num_output_tokens == self.max_tokens).then_some(Finish::Length)
    }

    /// Returns whether this is its first step.
    pub fn record_scheduled(&mut self, now: Instant) -> bool {
        let is_first = self.first_scheduled_time.is_none();
        if is_first {
            self.first_scheduled_time = Some(now);
            self.params.budget.mark_running();
        }
        is_first
    }

    pub fn record_token(&mut self, now: Instant, num_cached_tokens: usize) -> Event<'static> {
        self.first_token_time.get_or_insert(now);
        match self.last_token_time.replace(now) {
            Some(previous) => Event::NextToken {
                gap: now - previous,
            },
            None => Event::FirstToken {
                since_arrival: now - self.arrival_time,
                prompt_tokens: self.num_prompt_tokens,
                cached_tokens: num_cached_tokens,
            },
        }
    }

    /// `finish` is absent for an abort.
    pub fn finished_event<'a>(&self, finish: Option<&'a Finish>) -> Event<'a> {
        let now = Instant::now();
        let first_scheduled = self.first_scheduled_time.unwrap_or(now);
        let first_token = self.first_token_time.unwrap_or(now);
        let last_token = self.last_token_time.unwrap_or(now);
        Event::Finished {
            finish,
            prompt_tokens: self.num_prompt_tokens,
            generated_tokens: self.num_output_tokens,
            max_tokens: self.max_tokens,
            queued: first_scheduled - self.arrival_time,
            prefill: first_token - first_scheduled,
            decode: last_token - first_token,
        }
    }
}
