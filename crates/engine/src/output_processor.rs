//! The output processor: turns one request's sampled tokens into [`Output`]s. It detokenizes,
//! checks stop tokens and stop strings, and charges the request's budget.

use std::ops::Range;
use std::sync::Arc;

use ops::{Logprobs, SamplerOutput};
use plan::pooling::Pooler;
use text::{Detokenizer, Tokenizer};

use crate::output::{Finish, Output, OutputSink};
use crate::request::ValidatedParams;

/// What each byte of a reply's text is charged: for its copies here, and where a protocol parses
/// it.
const TEXT_COPIES: usize = 4;

/// Methods that return a [`Finish`] do so when the request must end.
pub struct OutputProcessor {
    params: Arc<ValidatedParams>,
    detokenizer: Detokenizer,
    unsent: Output,
    /// How much of `unsent` has been charged.
    charged_bytes: usize,
    sink: OutputSink,
}

/// A sampled token as text.
pub struct TokenText {
    /// It may end within a character.
    pub bytes: Vec<u8>,
    is_special: bool,
}

impl TokenText {
    pub fn new(token: u32, tokenizer: Option<&Tokenizer>) -> Self {
        Self {
            bytes: tokenizer.map_or_else(Vec::new, |tokenizer| tokenizer.bytes(token)),
            is_special: tokenizer.is_some_and(|tokenizer| tokenizer.is_special(token)),
        }
    }
}

impl OutputProcessor {
    pub fn new(params: Arc<ValidatedParams>, index: usize, sink: OutputSink) -> Self {
        Self {
            detokenizer: Detokenizer::new(params.stop.clone(), params.include_stop_str_in_output),
            params,
            unsent: Output::empty(index),
            charged_bytes: 0,
            sink,
        }
    }

    pub fn add_prompt_logprobs(&mut self, logprobs: Option<Logprobs>) -> Option<Finish> {
        self.unsent.prompt_logprobs.extend(logprobs);
        self.charge(0).err()
    }

    /// `num_output_tokens` counts this token.
    pub fn add_token(
        &mut self,
        sampled: SamplerOutput,
        text: &TokenText,
        num_output_tokens: usize,
    ) -> Option<Finish> {
        let params = &*self.params;
        let token = sampled.token;
        self.unsent.tokens.push(token);
        self.unsent.logprobs.extend(sampled.logprobs);

        let stop_token = check_stop_token(params, token);
        let is_skipped_stop = stop_token.is_some() && !params.include_stop_str_in_output;
        let is_skipped_special = text.is_special
            && params.skip_special_tokens
            && !params.marker_token_ids.contains(&token);
        let shown: &[u8] = if is_skipped_stop || is_skipped_special {
            &[]
        } else {
            &text.bytes
        };
        let may_stop = num_output_tokens > params.min_tokens;
        let stop_string = self
            .detokenizer
            .push(shown, may_stop, &mut self.unsent.text);
        let stop_string = stop_string.map(|stop| Finish::StopString(stop.into()));

        if let Err(over_budget) = self.charge(text.bytes.len()) {
            return Some(over_budget);
        }
        stop_string.or(stop_token)
    }

    /// Pools the hidden states of those `positions` that the pooler needs, taking one of `states`
    /// for each.
    pub fn add_hidden_states<'a>(
        &mut self,
        pooler: &Pooler,
        positions: Range<usize>,
        states: impl Iterator<Item = &'a [f32]>,
        num_prompt_tokens: usize,
    ) -> Option<Finish> {
        let rules = self.params.pooling?;
        let vector = &mut self.unsent.vector;
        let needed = positions
            .clone()
            .filter(|&position| pooler.needs(position, rules));
        for (position, state) in needed.zip(states) {
            if rules.per_token {
                vector.extend(pooler.finish(state.to_vec(), rules));
            } else {
                pooler.add(vector, state, position, num_prompt_tokens);
            }
        }
        if positions.end != num_prompt_tokens {
            // Only a vector for each token grows with the prompt.
            return if rules.per_token {
                self.charge(0).err()
            } else {
                None
            };
        }
        if !rules.per_token {
            *vector = pooler.finish(std::mem::take(vector), rules);
        }
        if !vector.iter().all(|value| value.is_finite()) {
            return Some(Finish::NotFinite);
        }
        Some(self.charge(0).err().unwrap_or(Finish::Length))
    }

    /// Sends what is new, if the request streams.
    pub fn stream(&mut self, num_cached_tokens: usize) {
        if self.params.stream {
            self.send(num_cached_tokens);
        }
    }

    /// Sends the last output.
    pub fn finish(&mut self, num_cached_tokens: usize, finish: Finish) {
        self.detokenizer.finish(&mut self.unsent.text);
        self.unsent.finish = Some(finish);
        self.send(num_cached_tokens);
    }

    fn send(&mut self, num_cached_tokens: usize) {
        let next = Output::empty(self.unsent.index);
        let mut output = std::mem::replace(&mut self.unsent, next);
        output.cached_tokens = num_cached_tokens;
        self.charged_bytes = 0;
        (self.sink)(output);
    }

    /// Charges what the unsent output has grown by, and some new text.
    fn charge(&mut self, text_bytes: usize) -> Result<(), Finish> {
        let output_bytes = self.unsent.memory_bytes();
        let new_bytes = output_bytes - self.charged_bytes + TEXT_COPIES * text_bytes;
        if let Err(error) = self.params.budget.charge(new_bytes) {
            return Err(Finish::OverBudget(error.message));
        }
        self.charged_bytes = output_bytes;
        Ok(())
    }
}

fn check_stop_token(params: &ValidatedParams, token: u32) -> Option<Finish> {
    if params.all_stop_token_ids.binary_search(&token).is_err() {
        None
    } else if params.stop_token_ids.binary_search(&token).is_ok() {
        Some(Finish::StopToken(token))
    } else {
        Some(Finish::EndOfSequence)
    }
}
