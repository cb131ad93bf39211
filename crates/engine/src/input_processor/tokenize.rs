//! Applies the chat template and tokenizes text, within a request's budget.

use budget::Budget;
use config::Invalid;
use text::{Chat, EncodeOptions, Tokenizer};

use super::InputProcessor;

/// Text up to this size is tokenized even where it cannot fit the context, so that callers can
/// count or truncate it.
const ALWAYS_TOKENIZED_BYTES: usize = 2 << 20;
/// Beyond that size, a text may have this many bytes for each token of the context.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// A prompt is counted at least this far past the context, so that one that nearly fits is told its
/// exact length.
const MIN_EXCESS_TOKENS: usize = 4096;

impl InputProcessor {
    pub fn apply_chat_template(&self, chat: &Chat, budget: &Budget) -> Result<String, Invalid> {
        let invalid = |message: &str| Invalid::new("messages", message);
        match &self.chat_template {
            Ok(Some(template)) => template
                .render(chat, budget)
                .map_err(|error| invalid(&error.message)),
            Ok(None) if self.pooler.is_some() => Err(invalid(
                "this model has no chat template; give one with --chat-template, or send text",
            )),
            Ok(None) => Err(invalid(
                "this model has no chat template; give one with --chat-template, or use \
                 completions",
            )),
            Err(broken) => Err(invalid(&broken.message)),
        }
    }

    pub fn tokenize(
        &self,
        field: &str,
        text: &str,
        options: &EncodeOptions,
    ) -> Result<Vec<u32>, Invalid> {
        let tokenizer = self.tokenizer_for(field, text.len())?;
        match tokenizer.prompt(text, options) {
            Ok(prompt) => Ok(prompt.tokens),
            Err(error) => Err(self.tokenization_error(field, error)),
        }
    }

    /// Where tokenizing gives up on a text that must fit the context.
    pub fn max_counted_tokens(&self) -> usize {
        self.max_model_len + self.max_model_len.max(MIN_EXCESS_TOKENS)
    }

    /// The tokenizer, unless a text of this size is too long to tokenize.
    pub(super) fn tokenizer_for(
        &self,
        field: &str,
        num_bytes: usize,
    ) -> Result<&Tokenizer, Invalid> {
        let tokenizer = self.tokenizer(field)?;
        let max_model_len = self.max_model_len;
        let bytes_per_token = tokenizer.longest_token().min(MAX_BYTES_PER_TOKEN);
        let max_bytes = ALWAYS_TOKENIZED_BYTES.max(max_model_len * bytes_per_token);
        if num_bytes > max_bytes {
            let message = format!(
                "This model's maximum context length is {max_model_len} tokens, and {field} may \
                 have at most {max_bytes} bytes, got {num_bytes}"
            );
            return Err(Invalid::new(field, message));
        }
        Ok(tokenizer)
    }

    pub(super) fn tokenization_error(&self, field: &str, error: ops::Error) -> Invalid {
        if error.code != "too-many-tokens" {
            return Invalid::new(field, error.message);
        }
        let details = format!(
            "However, {field} has more than {} tokens. Shorten it, or set truncate_prompt_tokens \
             to -1.",
            self.max_counted_tokens()
        );
        self.context_length_error(field, details)
    }
}
