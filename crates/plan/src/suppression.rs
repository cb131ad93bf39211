//! Tokens that a generation config rules out: transformers' `suppress_tokens`,
//! `begin_suppress_tokens`, `bad_words_ids`, `min_new_tokens` and `min_length`.

use checkpoint::Config;
use ops::Result;

use crate::generation_config::token_ids;

/// Each is compared with the end of a reply at every token.
const MAX_BAD_WORDS: usize = 4096;

#[derive(Clone, Default)]
pub struct Suppression {
    /// Sorted.
    pub always: Vec<u32>,
    pub at_beginning: Vec<u32>,
    pub bad_words: Vec<BadWord>,
    pub eos_token_ids: Vec<u32>,
    pub min_new_tokens: usize,
    /// Includes the prompt.
    pub min_length: usize,
    pub vocab_size: usize,
}

/// A banned token sequence: `last` may not follow `start`.
#[derive(Clone)]
pub struct BadWord {
    pub start: Vec<u32>,
    pub last: u32,
    /// transformers' words may, and vLLM's may not.
    pub may_start_in_prompt: bool,
}

impl Suppression {
    /// Returns `None` if the config suppresses nothing.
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
                bad_words.push(BadWord {
                    start,
                    last,
                    may_start_in_prompt: true,
                });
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
            eos_token_ids: end_of_sequence.into(),
            min_new_tokens: min_new_tokens.unwrap_or(0) as usize,
            // As in transformers, the newer key replaces the older.
            min_length: if min_new_tokens.is_some() {
                0
            } else {
                min_length as usize
            },
            vocab_size: vocabulary,
        };
        let has_lists = !(rules.always.is_empty()
            && rules.at_beginning.is_empty()
            && rules.bad_words.is_empty());
        Ok((has_lists || rules.min_new_tokens > 0 || rules.min_length > 1).then_some(rules))
    }
}
