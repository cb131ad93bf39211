//! From conversations to text, and from text to tokens, within a request's budget.

use budget::Budget;
use text::{Chat, EncodeOptions, Tokenizer};

use crate::{Engine, Invalid};

/// Text up to this size is tokenized even where it cannot fit the context, so that callers can
/// count or cut it.
const ALWAYS_TOKENIZED_BYTES: usize = 2 << 20;
/// A prompt is counted at least this far past the context, so that one that nearly fits is told its
/// exact length.
const MIN_EXCESS_TOKENS: usize = 4096;

impl Engine {
    /// Tokenizes the text of `field`.
    pub fn encode(
        &self,
        field: &str,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<u32>, Invalid> {
        self.tokenize(
            field,
            text,
            &EncodeOptions {
                add_special_tokens,
                ..EncodeOptions::default()
            },
        )
    }

    pub fn tokenize(
        &self,
        field: &str,
        text: &str,
        options: &EncodeOptions,
    ) -> Result<Vec<u32>, Invalid> {
        let prompt = self.tokenizer_for(field, text.len())?.prompt(text, options);
        Ok(prompt
            .map_err(|error| self.not_tokenized(field, error))?
            .tokens)
    }

    /// Where tokenizing gives up on a text that must fit the context.
    pub fn max_counted_tokens(&self) -> usize {
        self.max_model_len() + self.max_model_len().max(MIN_EXCESS_TOKENS)
    }

    /// The tokenizer, unless so many bytes are too many for it.
    pub(crate) fn tokenizer_for(&self, field: &str, bytes: usize) -> Result<&Tokenizer, Invalid> {
        let tokenizer = self.tokenizer(field)?;
        let limit = self.max_model_len();
        let most = ALWAYS_TOKENIZED_BYTES.max(limit * tokenizer.longest_token().min(32));
        if bytes > most {
            let message = format!(
                "This model's maximum context length is {limit} tokens, and {field} may have at \
                 most {most} bytes"
            );
            return Err(Invalid::new(field, format!("{message}, got {bytes}")));
        }
        Ok(tokenizer)
    }

    pub(crate) fn not_tokenized(&self, field: &str, error: ops::Error) -> Invalid {
        if error.code != "too-many-tokens" {
            return Invalid::new(field, error.message);
        }
        // Clients recognize the first sentence.
        let message = format!(
            "This model's maximum context length is {} tokens. However, {field} has more than {} \
             tokens. Shorten it, or set truncate_prompt_tokens to -1.",
            self.max_model_len(),
            self.max_counted_tokens()
        );
        Invalid::new(field, message)
    }

    /// The prompt that the chat template makes of a conversation.
    pub fn render(&self, chat: &Chat, budget: &Budget) -> Result<String, Invalid> {
        self.expect_generating()?;
        let rendered = match &self.setup.template {
            Ok(Some(template)) => template.render(chat, budget),
            Ok(None) => Err(ops::error!(
                "no-chat-template",
                "this model has no chat template; give one with --chat-template, or use \
                 completions"
            )),
            Err(broken) => Err(broken.clone()),
        };
        rendered.map_err(|error| Invalid::new("messages", error.message))
    }
}
