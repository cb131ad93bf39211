//! How a draft token is chosen: greedily, under the request's own constraints and penalties, in a
//! vocabulary that may not be the target model's.

use std::collections::HashMap;

use ops::{Choice, Penalties, Sampling, SamplingInputs, SamplingMetadata};

pub const GREEDY: Sampling = Sampling {
    temperature: 0.0,
    min_p: 0.0,
    top_k: 0,
    top_p: 1.0,
};

pub enum DraftVocab {
    /// Both have the tokens below this one.
    Shared(u32),
    /// EAGLE-3's `d2t` and `t2d`.
    Mapped {
        to_target: Vec<u32>,
        to_draft: HashMap<u32, u32>,
    },
}

impl DraftVocab {
    pub fn mapped(to_target: Vec<u32>) -> Self {
        let to_draft = to_target.iter().copied().zip(0..).collect();
        Self::Mapped {
            to_target,
            to_draft,
        }
    }

    pub fn target_token(&self, token: u32) -> Option<u32> {
        match self {
            Self::Shared(size) => (token < *size).then_some(token),
            Self::Mapped { to_target, .. } => to_target.get(token as usize).copied(),
        }
    }

    fn draft_token(&self, token: u32) -> Option<u32> {
        match self {
            Self::Shared(size) => (token < *size).then_some(token),
            Self::Mapped { to_draft, .. } => to_draft.get(&token).copied(),
        }
    }

    fn draft_mask(&self, mask: &[u32]) -> Vec<u32> {
        let bit = |token: u32| {
            mask.get(token as usize / 32)
                .map_or(0, |word| word >> (token % 32) & 1)
        };
        let word = |tokens: &[u32]| {
            tokens
                .iter()
                .rfold(0, |word, &token| word << 1 | bit(token))
        };
        match self {
            Self::Mapped { to_target, .. } if !mask.is_empty() => {
                to_target.chunks(32).map(word).collect()
            }
            _ => mask.into(),
        }
    }
}

/// A request's [`SamplingInputs`] in the draft's vocabulary.
pub struct DraftSampling {
    allowed: Vec<u32>,
    /// Only for the next token, since later masks depend on the draft.
    mask: Option<Vec<u32>>,
    banned: Vec<u32>,
    bias: Vec<(u32, f32)>,
    penalties: Penalties,
    seen: HashMap<u32, u32>,
}

impl DraftSampling {
    pub fn new(next: &SamplingInputs, vocab: &DraftVocab) -> Self {
        let tokens = |tokens: &[u32]| {
            Vec::from_iter(tokens.iter().filter_map(|&token| vocab.draft_token(token)))
        };
        let mut allowed = tokens(next.allowed);
        allowed.sort_unstable();
        let bias = next
            .bias
            .iter()
            .filter_map(|&(token, bias)| Some((vocab.draft_token(token)?, bias)));
        let seen = next
            .seen
            .iter()
            .filter_map(|(&token, &count)| Some((vocab.draft_token(token)?, count)));
        Self {
            allowed,
            mask: Some(vocab.draft_mask(next.mask)),
            banned: tokens(next.banned),
            bias: bias.collect(),
            penalties: next.penalties,
            seen: seen.collect(),
        }
    }

    pub fn metadata(&self, with_logprob: bool) -> SamplingMetadata<'_> {
        SamplingMetadata {
            choice: Choice::Sample(SamplingInputs {
                sampling: GREEDY,
                uniform: 0.0,
                allowed: &self.allowed,
                mask: self.mask.as_deref().unwrap_or_default(),
                banned: &self.banned,
                bias: &self.bias,
                penalties: self.penalties,
                seen: &self.seen,
            }),
            logprobs: with_logprob.then_some(0),
        }
    }

    /// Takes a token of the draft's vocabulary.
    pub fn append_token(&mut self, token: u32) {
        self.mask = None;
        *self.seen.entry(token).or_default() += 1;
    }
}
