//! A request's use of the store: it reads the items that it refers to, and adds its response.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::Value;

use super::store::{ResponseStore, StoredItem, StoredResponse, items_bytes};
use crate::app::Settings;
use crate::error::{ApiError, Result, quote, required};
use crate::http::auth::Tenant;
use crate::request::body::JsonObject;
use crate::request::context::RequestContext;

/// The conversation of the response that a request continues.
#[derive(Default)]
pub struct History {
    pub items: Vec<JsonObject>,
    pub stored: Vec<StoredItem>,
}

/// Stores one response.
pub struct Recorder {
    store: Arc<ResponseStore>,
    tenant: Tenant,
    /// `None` if it is too large. The output items are then stored alone.
    input: Option<Vec<StoredItem>>,
}

pub fn not_stored(settings: &Settings, field: &str, id: &str) -> ApiError {
    let cause = if settings.stores_responses {
        "it was made with store: false, with another API key or before a restart, or it was \
         deleted or dropped to make room"
    } else {
        "nothing is stored in a batch, or with VLLM_ENABLE_RESPONSES_API_STORE=0"
    };
    let message = format!(
        "{} was not found: {cause}. Send the whole conversation as input, with store: false",
        quote(id)
    );
    ApiError {
        status: StatusCode::NOT_FOUND,
        ..ApiError::bad_field(field, message)
    }
}

/// Its type may be left out.
pub fn is_reference(item: &JsonObject) -> bool {
    match item.get("type") {
        None | Some(Value::Null) => item.contains_key("id") && !item.contains_key("role"),
        Some(kind) => kind == "item_reference",
    }
}

/// Replaces each reference with its item.
pub fn resolve_references(context: &RequestContext, items: &mut [JsonObject]) -> Result<()> {
    for (index, item) in items.iter_mut().enumerate() {
        if is_reference(item) {
            let field = format!("input[{index}]");
            let id = item.get("id").and_then(Value::as_str);
            let id = required(id, &field, "id", "a string")?;
            let stored = context.responses.item(context.tenant, id);
            let missing = || not_stored(context.settings, &format!("{field}.id"), id);
            *item = parse_item(context, &field, &stored.ok_or_else(missing)?)?;
        }
    }
    Ok(())
}

fn parse_item(context: &RequestContext, field: &str, item: &str) -> Result<JsonObject> {
    match context.parse_json(field, item)? {
        Some(Value::Object(object)) => Ok(object),
        _ => Err(ApiError::bad_field(
            field,
            format!("{field} refers to an item that is nested too deeply; leave it out"),
        )),
    }
}

impl History {
    pub fn load(context: &RequestContext, previous_response_id: Option<&str>) -> Result<Self> {
        let field = "previous_response_id";
        let mut history = Self::default();
        let Some(id) = previous_response_id else {
            return Ok(history);
        };
        let previous = context.responses.response(context.tenant, id);
        let previous = previous.ok_or_else(|| not_stored(context.settings, field, id))?;
        for item in previous.conversation() {
            history.items.push(parse_item(context, field, item)?);
            history.stored.push(item.clone());
        }
        Ok(history)
    }
}

impl Recorder {
    /// `input` is the whole conversation before the response. Gives `None` if the store is off.
    pub fn new(context: &RequestContext, input: Vec<StoredItem>) -> Result<Option<Self>> {
        if !context.settings.stores_responses {
            return Ok(None);
        }
        let bytes = items_bytes(&input);
        let fits = bytes <= context.responses.max_conversation_bytes();
        if fits {
            context.charge("input", bytes)?;
        }
        Ok(Some(Self {
            store: context.responses.clone(),
            tenant: context.tenant,
            input: fits.then_some(input),
        }))
    }

    pub fn keeps_response(&self) -> bool {
        self.input.is_some()
    }

    pub fn save_items(&self, output: &[(String, StoredItem)]) {
        for (id, item) in output {
            self.store
                .insert_item(self.tenant, id.clone(), item.clone());
        }
    }

    pub fn save(self, id: &str, json: &str, output: Vec<(String, StoredItem)>) {
        self.save_items(&output);
        if let Some(input) = self.input {
            let json = json.into();
            let response = StoredResponse {
                json,
                input,
                output,
            };
            self.store.insert_response(self.tenant, id.into(), response);
        }
    }
}
