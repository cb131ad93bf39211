//! What one request is validated against, and charged to.

use std::sync::Arc;

use budget::{Budget, Lease};
use engine::Engine;
use serde_json::Value;
use text::{EncodeOptions, Formats};

use super::body::IgnoredFields;
use super::surrogates::replace_lone_surrogates;
use crate::app::{AppState, Settings};
use crate::error::{ApiError, Result};
use crate::footprint::{PROCESSING_COPIES, decoding_bytes, parsed_bytes};
use crate::http::auth::Tenant;
use crate::protocols::responses::ResponseStore;

pub struct RequestContext<'a> {
    pub engine: &'a Engine,
    pub settings: &'a Settings,
    pub formats: &'a Formats,
    pub responses: &'a Arc<ResponseStore>,
    pub budget: Budget,
    pub tenant: Tenant,
    pub ignored: IgnoredFields,
}

impl<'a> RequestContext<'a> {
    pub fn new(app: &'a AppState, budget: Budget, tenant: Tenant, ignored: IgnoredFields) -> Self {
        Self {
            engine: &app.engine,
            settings: &app.settings,
            formats: &app.formats,
            responses: &app.responses,
            budget,
            tenant,
            ignored,
        }
    }

    /// Charges the memory that `field` is about to take, until the request ends. It may wait for
    /// other requests.
    pub fn charge(&self, field: &str, bytes: usize) -> Result<()> {
        self.lease(field, bytes)?.keep();
        Ok(())
    }

    fn lease(&self, field: &str, bytes: usize) -> Result<Lease> {
        let lease = self.budget.lease(bytes);
        lease.map_err(|error| ApiError::bad_field(field, error.message))
    }

    /// Parses JSON that a field holds as a string. Gives `None` if it is not valid.
    pub fn parse_json(&self, field: &str, text: &str) -> Result<Option<Value>> {
        self.charge(field, PROCESSING_COPIES * parsed_bytes(text.as_bytes()))?;
        Ok(checkpoint::parse_counted_json(&replace_lone_surrogates(text.into())).ok())
    }

    pub fn decode(&self, field: &str, tokens: &[u32]) -> Result<String> {
        let tokenizer = self.engine.tokenizer(field)?;
        let _memory = self.lease(field, decoding_bytes(tokens, tokenizer))?;
        Ok(tokenizer.decode(tokens))
    }

    /// With `must_fit`, tokenizing stops early on a text that is too long for the context.
    pub fn encode_options(&self, add_special_tokens: bool, must_fit: bool) -> EncodeOptions {
        EncodeOptions {
            add_special_tokens,
            cut: None,
            max_tokens: must_fit.then(|| self.engine.max_counted_tokens()),
            budget: self.budget.clone(),
        }
    }
}
