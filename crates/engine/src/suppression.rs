//! A generation config's `suppress_tokens`, `begin_suppress_tokens`, `bad_words_ids` and minimum
//! lengths, and a request's own `bad_words`, applied to that request.

use std::sync::Arc;

use ops::SamplingInputs;
use plan::Suppression;

use crate::request::ValidatedParams;

/// The tokens that one request must not sample next.
#[derive(Clone)]
pub struct SuppressedTokens {
    config: Arc<Suppression>,
    params: Arc<ValidatedParams>,
    num_prompt_tokens: usize,
    num_output_tokens: usize,
    /// As many of the last tokens as the longest bad word needs.
    recent_tokens: Vec<u32>,
    max_recent_tokens: usize,
    /// Sorted. Absent where only those that are always suppressed apply.
    next: Option<Vec<u32>>,
}

impl SuppressedTokens {
    /// Gives nothing where nothing is suppressed.
    pub fn new(params: &Arc<ValidatedParams>, prompt: &[u32]) -> Option<Self> {
        let config = params.suppression.clone()?;
        let prefix_lens = config.bad_words.iter().map(|word| word.start.len());
        let max_recent_tokens = prefix_lens.max().unwrap_or(0);
        let mut suppressed = Self {
            config,
            params: params.clone(),
            num_prompt_tokens: prompt.len(),
            num_output_tokens: 0,
            recent_tokens: prompt[prompt.len().saturating_sub(max_recent_tokens)..].to_vec(),
            max_recent_tokens,
            next: None,
        };
        suppressed.update();
        Some(suppressed)
    }

    /// Whether the same tokens are suppressed at all later positions.
    pub fn is_constant(&self) -> bool {
        self.next.is_none() && self.config.bad_words.is_empty()
    }

    pub fn append_token(&mut self, token: u32) {
        self.num_output_tokens += 1;
        self.recent_tokens.push(token);
        if self.recent_tokens.len() > self.max_recent_tokens {
            self.recent_tokens.remove(0);
        }
        self.update();
    }

    fn update(&mut self) {
        let config = &*self.config;
        let mut tokens: Vec<u32> = Vec::new();
        if self.num_output_tokens == 0 {
            tokens.extend(&config.at_beginning);
        }
        if self.num_output_tokens < config.min_new_tokens
            || self.num_prompt_tokens + self.num_output_tokens < config.min_length
        {
            tokens.extend(&config.eos_token_ids);
        }
        if self.num_output_tokens < self.params.min_tokens {
            tokens.extend(&self.params.all_stop_token_ids);
        }
        for word in &config.bad_words {
            let has_room = word.may_start_in_prompt || word.start.len() <= self.num_output_tokens;
            if has_room && self.recent_tokens.ends_with(&word.start) {
                tokens.push(word.last);
            }
        }
        if tokens.is_empty() {
            self.next = None;
            return;
        }
        tokens.extend(&config.always);
        tokens.sort_unstable();
        tokens.dedup();
        self.next = Some(tokens);
    }

    /// Does nothing where that would leave the request's grammar or `allowed_token_ids` no token.
    pub fn apply<'a>(&'a self, draw: &mut SamplingInputs<'a>) {
        let suppressed = self.next.as_ref().unwrap_or(&self.config.always);
        let survives = |token: u32| suppressed.binary_search(&token).is_err();
        let is_in_mask = |token: u32| {
            let word = draw.mask.get(token as usize / 32);
            word.is_some_and(|bits| bits >> (token % 32) & 1 == 1)
        };
        let leaves_a_token = if !draw.allowed.is_empty() {
            draw.allowed.iter().copied().any(survives)
        } else if !draw.mask.is_empty() {
            (0..self.config.vocab_size as u32).any(|token| is_in_mask(token) && survives(token))
        } else {
            suppressed.len() < self.config.vocab_size
        };
        if leaves_a_token {
            draw.banned = suppressed;
        }
    }
}
