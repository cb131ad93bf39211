//! What one request is checked against, and charged to.

use budget::Budget;
use engine::{EncodeOptions, Engine, Invalid};
use serde_json::Value;

use crate::footprint::{CHECK_COPIES, decoding_bytes, parsed_bytes};
use crate::{App, Settings};

pub struct RequestContext<'a> {
    pub engine: &'a Engine,
    pub settings: &'a Settings,
    pub budget: Budget,
    /// Which API key it came with.
    pub tenant: usize,
}

impl App {
    pub fn context(&self, budget: Budget, tenant: usize) -> RequestContext<'_> {
        RequestContext {
            engine: &self.engine,
            settings: &self.settings,
            budget,
            tenant,
        }
    }
}

impl RequestContext<'_> {
    /// Charges the memory that `field` is about to take, until the request ends. It may wait for
    /// other requests.
    pub fn charge(&self, field: &str, bytes: usize) -> Result<(), Invalid> {
        self.budget
            .lease(bytes)
            .map_err(|error| Invalid::new(field, error.message))?
            .keep();
        Ok(())
    }

    /// JSON that a field holds as a string, if it is valid.
    pub fn parse_json(&self, field: &str, text: &str) -> Result<Option<Value>, Invalid> {
        self.charge(field, CHECK_COPIES * parsed_bytes(text.as_bytes()))?;
        Ok(serde_json::from_str(text).ok())
    }

    pub fn decode(&self, field: &str, tokens: &[u32]) -> Result<String, Invalid> {
        let tokenizer = self.engine.tokenizer(field)?;
        let _memory = self
            .budget
            .lease(decoding_bytes(tokens, tokenizer))
            .map_err(|error| Invalid::new(field, error.message))?;
        Ok(tokenizer.decode(tokens))
    }

    /// Tokenizing gives up early on a text that `must_fit` the context, and cannot.
    pub fn encode_options(&self, add_special_tokens: bool, must_fit: bool) -> EncodeOptions {
        EncodeOptions {
            add_special_tokens,
            cut: None,
            max_tokens: must_fit.then(|| self.engine.max_counted_tokens()),
            budget: self.budget.clone(),
        }
    }
}
