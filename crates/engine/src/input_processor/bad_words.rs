//! Turns a request's `bad_words` into banned token sequences.

use std::collections::BTreeSet;
use std::sync::Arc;

use config::{Invalid, Params};
use plan::{BadWord, Suppression};
use text::EncodeOptions;

use super::InputProcessor;

const FIELD: &str = "bad_words";
/// Each is compared with the end of the output at every token.
const MAX_WORDS: usize = 1024;
const MAX_WORD_BYTES: usize = 256;

impl InputProcessor {
    /// What the model suppresses, and the request's bad words. `allowed` is empty where all tokens
    /// are.
    pub(super) fn suppression(
        &self,
        params: &Params,
        allowed: &[u32],
    ) -> Result<Option<Arc<Suppression>>, Invalid> {
        let model = &self.defaults.suppression;
        if params.bad_words.is_empty() {
            return Ok(model.clone());
        }
        let mut suppression = Suppression {
            vocab_size: self.vocab_size,
            ..model.as_deref().cloned().unwrap_or_default()
        };
        for mut start in self.tokenize_bad_words(params)? {
            match start.pop() {
                Some(last) if start.is_empty() => suppression.always.push(last),
                Some(last) => suppression.bad_words.push(BadWord {
                    start,
                    last,
                    may_start_in_prompt: false,
                }),
                None => {}
            }
        }
        suppression.always.sort_unstable();
        suppression.always.dedup();
        let is_banned = |token| suppression.always.binary_search(token).is_ok();
        if !allowed.is_empty() && allowed.iter().all(is_banned) {
            let message = "bad_words must leave at least 1 of allowed_token_ids to choose";
            return Err(Invalid::new(FIELD, message));
        }
        Ok(Some(Arc::new(suppression)))
    }

    /// Each word as it starts a text, and as it follows a space.
    fn tokenize_bad_words(&self, params: &Params) -> Result<BTreeSet<Vec<u32>>, Invalid> {
        let words = &params.bad_words;
        if words.len() > MAX_WORDS {
            let expected = format!("at most {MAX_WORDS} strings");
            return Err(Invalid::value(FIELD, expected, words.len()));
        }
        let options = EncodeOptions {
            budget: params.budget.clone(),
            ..EncodeOptions::default()
        };
        let mut sequences = BTreeSet::new();
        for word in words {
            if word.len() > MAX_WORD_BYTES {
                let expected = format!("strings of at most {MAX_WORD_BYTES} bytes");
                let found = format!("one of {}", word.len());
                return Err(Invalid::value(FIELD, expected, found));
            }
            let bare = self.tokenize(FIELD, word.trim_start(), &options)?;
            if bare.is_empty() {
                let expected = "strings that have a token after their leading whitespace";
                return Err(Invalid::value(FIELD, expected, format!("{word:?}")));
            }
            let spaced = self.tokenize(FIELD, &format!(" {}", word.trim_start()), &options)?;
            self.validate_token_ids(FIELD, bare.iter().chain(&spaced).map(|&id| id.into()))?;
            // A space that is a token of its own bans nothing more.
            if !spaced.ends_with(&bare) {
                sequences.insert(spaced);
            }
            sequences.insert(bare);
        }
        Ok(sequences)
    }
}
