//! What one request's sampler remembers between tokens: its generator and its logits processors.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ops::{Penalties, SamplingInputs};
use text::{Guide, NoBranch};

use crate::request::ValidatedParams;
use crate::suppression::SuppressedTokens;

pub struct SamplingState {
    params: Arc<ValidatedParams>,
    /// Each token takes one number from it, however its request is scheduled.
    generator: fastrand::Rng,
    /// For penalties: the tokens of the prompt and the output, with their counts in the output.
    token_counts: HashMap<u32, u32>,
    suppressed: Option<SuppressedTokens>,
    /// For structured output.
    pub guide: Option<Guide>,
}

impl SamplingState {
    pub fn new(params: Arc<ValidatedParams>, seed: u64, prompt: &[u32]) -> Self {
        let mut token_counts = HashMap::new();
        if params.has_repetition_penalty() {
            token_counts.extend(prompt.iter().map(|&token| (token, 0)));
        }
        Self {
            generator: fastrand::Rng::with_seed(seed),
            token_counts,
            suppressed: SuppressedTokens::new(&params, prompt),
            guide: params.guide.clone(),
            params,
        }
    }

    /// Whether a token can be sampled before the previous one is known, as async scheduling needs.
    /// Penalties and masks depend on the previous token.
    pub fn can_sample_ahead(&self) -> bool {
        self.params.penalties == Penalties::NONE
            && self.guide.is_none()
            && self
                .suppressed
                .as_ref()
                .is_none_or(SuppressedTokens::is_constant)
    }

    /// How to sample the token that follows `num_output_tokens` appended tokens, and then
    /// `num_ahead` that are not appended yet.
    pub fn draw(&self, num_output_tokens: usize, num_ahead: usize) -> SamplingInputs<'_> {
        let params = &*self.params;
        let mut generator = self.generator.clone();
        for _ in 0..num_ahead {
            generator.f64();
        }
        let mut draw = SamplingInputs {
            sampling: params.sampling,
            uniform: generator.f64(),
            allowed: &params.allowed_token_ids,
            mask: self.guide.as_ref().map_or(&[], Guide::mask),
            banned: &[],
            bias: &params.logit_bias,
            penalties: params.penalties,
            seen: &self.token_counts,
        };
        if num_output_tokens + num_ahead < params.min_tokens {
            draw.banned = &params.all_stop_token_ids;
        }
        if let Some(suppressed) = &self.suppressed {
            suppressed.apply(&mut draw);
        }
        draw
    }

    /// The state as it would be after a draft token. It waits up to `timeout` for a grammar.
    pub fn branch(&self, token: u32, bytes: &[u8], timeout: Duration) -> Result<Self, NoBranch> {
        let guide = self
            .guide
            .as_ref()
            .map(|guide| guide.branch(token, bytes, timeout));
        let mut next = Self {
            guide: guide.transpose()?,
            params: self.params.clone(),
            generator: self.generator.clone(),
            token_counts: self.token_counts.clone(),
            suppressed: self.suppressed.clone(),
        };
        next.append_token(token);
        Ok(next)
    }

    pub fn append_token(&mut self, token: u32) {
        self.generator.f64();
        if self.params.penalties != Penalties::NONE {
            *self.token_counts.entry(token).or_default() += 1;
        }
        if let Some(suppressed) = &mut self.suppressed {
            suppressed.append_token(token);
        }
    }
}
