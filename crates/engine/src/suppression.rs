//! Applies a generation config's suppressed tokens and bad words to one sequence.

use std::sync::Arc;

use ops::Draw;
use plan::Suppression;

use crate::rules::Rules;

/// What one sequence may not draw next.
pub struct Bans {
    model: Arc<Suppression>,
    rules: Arc<Rules>,
    prompt_len: usize,
    generated: usize,
    /// As many of the last tokens as the longest bad word needs.
    recent: Vec<u32>,
    recent_limit: usize,
    /// In rising order. Absent where there are only those that are always banned.
    next: Option<Vec<u32>>,
}

impl Bans {
    /// Gives nothing for a model that rules nothing out.
    pub fn new(rules: &Arc<Rules>, prompt: &[u32]) -> Option<Self> {
        let model = rules.suppression.clone()?;
        let recent_limit = model
            .bad_words
            .iter()
            .map(|word| word.start.len())
            .max()
            .unwrap_or(0);
        let recent = prompt[prompt.len().saturating_sub(recent_limit)..].to_vec();
        let mut bans = Self {
            model,
            rules: rules.clone(),
            prompt_len: prompt.len(),
            generated: 0,
            recent,
            recent_limit,
            next: None,
        };
        bans.update();
        Some(bans)
    }

    /// Whether all later tokens have the same bans, so that they can be drawn ahead.
    pub fn is_settled(&self) -> bool {
        self.next.is_none() && self.model.bad_words.is_empty()
    }

    pub fn accept(&mut self, token: u32) {
        self.generated += 1;
        self.recent.push(token);
        if self.recent.len() > self.recent_limit {
            self.recent.remove(0);
        }
        self.update();
    }

    fn update(&mut self) {
        let model = &*self.model;
        let mut more: Vec<u32> = Vec::new();
        if self.generated == 0 {
            more.extend(&model.at_beginning);
        }
        if self.generated < model.min_new_tokens
            || self.prompt_len + self.generated < model.min_length
        {
            more.extend(&model.end_of_sequence);
        }
        if self.generated < self.rules.min_tokens {
            more.extend(&self.rules.all_stop_ids);
        }
        more.extend(
            model
                .bad_words
                .iter()
                .filter(|word| self.recent.ends_with(&word.start))
                .map(|word| word.last),
        );
        self.next = (!more.is_empty()).then(|| {
            more.extend(&model.always);
            more.sort_unstable();
            more.dedup();
            more
        });
    }

    /// Where a request's grammar or `allowed_token_ids` would be left with no token, the request
    /// wins.
    pub fn apply<'a>(&'a self, draw: &mut Draw<'a>) {
        let banned = self.next.as_ref().unwrap_or(&self.model.always);
        let is_free = |token: &u32| banned.binary_search(token).is_err();
        let is_in_mask = |token: &u32| {
            draw.mask
                .get(*token as usize / 32)
                .is_some_and(|bits| bits >> (token % 32) & 1 == 1)
        };
        let leaves_a_token = if !draw.allowed.is_empty() {
            draw.allowed.iter().any(is_free)
        } else if !draw.mask.is_empty() {
            (0..self.model.vocabulary as u32)
                .filter(is_in_mask)
                .any(|token| is_free(&token))
        } else {
            banned.len() < self.model.vocabulary
        };
        if leaves_a_token {
            draw.banned = banned;
        }
    }
}
