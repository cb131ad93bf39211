//! The input processor: tokenizes and validates what callers send, and makes the `Request`s that
//! the engine core trusts. It runs on the callers' threads, and needs no running engine.
//!
//! Throughout, `field` is the request's field that an error names.

mod bad_words;
mod generate;
mod limits;
mod multimodal;
mod params;
mod pooling;
mod tokenize;

use std::sync::Arc;

use config::Invalid;
pub use limits::MAX_SEQUENCES;
use plan::pooling::Pooler;
use plan::{GenerationDefaults, MultimodalProcessor};
use text::{ChatTemplate, GrammarCompiler, Tokenizer};

use crate::lora::AdapterRegistry;

pub struct InputProcessor {
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// A broken template does not stop a model from serving completions.
    pub chat_template: ops::Result<Option<ChatTemplate>>,
    /// Absent without a tokenizer.
    pub grammar_compiler: Option<GrammarCompiler>,
    pub mm_processor: Option<MultimodalProcessor>,
    pub pooler: Option<Arc<Pooler>>,
    pub defaults: GenerationDefaults,
    pub adapters: AdapterRegistry,
    pub vocab_size: usize,
    pub max_model_len: usize,
    pub max_logprobs: usize,
    pub data_parallel_size: usize,
}

impl InputProcessor {
    pub fn tokenizer(&self, field: &str) -> Result<&Tokenizer, Invalid> {
        self.tokenizer.as_deref().ok_or_else(|| {
            let message = format!("{field} needs a tokenizer, and this model runs without one");
            Invalid::new(field, message)
        })
    }

    pub fn pooler(&self) -> Result<&Pooler, Invalid> {
        let message =
            "this model generates text; for its embeddings, start it with --runner pooling";
        self.pooler
            .as_deref()
            .ok_or_else(|| Invalid::new("model", message))
    }

    pub fn expect_generating(&self) -> Result<(), Invalid> {
        if self.pooler.is_some() {
            let message = "this model gives embeddings or scores, and does not generate; serve it, \
                           and use /v1/embeddings, /v1/rerank, /score or /classify";
            return Err(Invalid::new("model", message));
        }
        Ok(())
    }

    pub fn validate_token_ids(
        &self,
        field: &str,
        ids: impl IntoIterator<Item = i64>,
    ) -> Result<Vec<u32>, Invalid> {
        let max_id = self.vocab_size as i64 - 1;
        let mut valid = Vec::new();
        for id in ids {
            if !(0..=max_id).contains(&id) {
                let expected = format!("token ids from 0 to {max_id}");
                return Err(Invalid::value(field, expected, id));
            }
            valid.push(id as u32);
        }
        Ok(valid)
    }

    /// An error about the context's length. Clients recognize it by its first words.
    fn context_length_error(&self, field: &str, details: String) -> Invalid {
        let max_model_len = self.max_model_len;
        let message =
            format!("This model's maximum context length is {max_model_len} tokens. {details}");
        Invalid::new(field, message)
    }
}
