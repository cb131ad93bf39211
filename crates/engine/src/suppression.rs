//! Tokens that a generation config rules out: transformers' `suppress_tokens`,
//! `begin_suppress_tokens`, `bad_words_ids`, `min_new_tokens` and `min_length`.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Draw, Result};

use crate::defaults::token_ids;
use crate::rules::Rules;

/// Each is compared with the end of a reply at every token.
const MAX_BAD_WORDS: usize = 4096;

/// The model's rules.
pub struct Suppression {
    /// In rising order.
    always: Vec<u32>,
    at_beginning: Vec<u32>,
    bad_words: Vec<BadWord>,
    end_of_sequence: Vec<u32>,
    min_new_tokens: usize,
    /// With the prompt.
    min_length: usize,
    vocabulary: usize,
}

/// Tokens that may not follow each other.
struct BadWord {
    start: Vec<u32>,
    last: u32,
}

impl Suppression {
    /// Gives nothing if the config rules nothing out.
    pub fn read(
        config: &Config,
        end_of_sequence: &[u32],
        vocabulary: usize,
    ) -> Result<Option<Self>> {
        let mut always = token_ids(config, "suppress_tokens", vocabulary)?;
        let mut bad_words = Vec::new();
        for mut start in config.or::<Vec<Vec<u32>>>("bad_words_ids", Vec::new())? {
            let Some(last) = start.pop().filter(|&last| (last as usize) < vocabulary) else {
                continue;
            };
            if !start.is_empty() {
                bad_words.push(BadWord { start, last });
            } else if !end_of_sequence.contains(&last) {
                always.push(last);
            }
        }
        if bad_words.len() > MAX_BAD_WORDS {
            return Err(config.invalid(
                "bad_words_ids",
                &format!("at most {MAX_BAD_WORDS} words of several tokens"),
            ));
        }
        always.sort_unstable();
        always.dedup();
        if always.len() == vocabulary {
            return Err(config.invalid("suppress_tokens", "a list that leaves a token to draw"));
        }
        let min_new_tokens = config.get::<u32>("min_new_tokens")?;
        let min_length = config.or("min_length", 0u32)?;
        let rules = Self {
            always,
            at_beginning: token_ids(config, "begin_suppress_tokens", vocabulary)?,
            bad_words,
            end_of_sequence: end_of_sequence.into(),
            min_new_tokens: min_new_tokens.unwrap_or(0) as usize,
            // As in transformers, the newer key replaces the older.
            min_length: if min_new_tokens.is_some() {
                0
            } else {
                min_length as usize
            },
            vocabulary,
        };
        let has_lists = !(rules.always.is_empty()
            && rules.at_beginning.is_empty()
            && rules.bad_words.is_empty());
        Ok((has_lists || rules.min_new_tokens > 0 || rules.min_length > 1).then_some(rules))
    }
}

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
