//! The routes that read and delete a stored response.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::response::Response;
use axum::{Extension, Json};
use budget::Budget;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::history::not_stored;
use super::store::StoredResponse;
use crate::app::AppState;
use crate::blocking::run_blocking;
use crate::error::{ApiError, Result, quote};
use crate::footprint::parsed_bytes;
use crate::http::auth::Tenant;
use crate::request::body::JsonObject;
use crate::response::json::{json_response, to_json};

const DEFAULT_PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

type IdInPath = Result<Path<String>, PathRejection>;

#[derive(Serialize, ToSchema)]
pub struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

#[derive(Serialize, ToSchema)]
pub struct ResponseItemList {
    object: &'static str,
    #[schema(value_type = Vec<Object>)]
    data: Vec<JsonObject>,
    first_id: Option<String>,
    last_id: Option<String>,
    has_more: bool,
}

struct Page {
    limit: usize,
    is_ascending: bool,
    after: Option<String>,
}

fn find(app: &AppState, tenant: Tenant, id: IdInPath) -> Result<(String, Arc<StoredResponse>)> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    match app.responses.response(tenant, &id) {
        Some(response) => Ok((id, response)),
        None => Err(not_stored(&app.settings, "response_id", &id)),
    }
}

fn parameters(query: &RawQuery) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(query.0.as_deref().unwrap_or_default().as_bytes())
}

fn charge(budget: &Budget, bytes: usize) -> Result<()> {
    let charged = budget.charge(bytes);
    charged.map_err(|error| ApiError::too_large(error).with_shortage(budget))
}

pub async fn retrieve(
    State(app): State<Arc<AppState>>,
    Extension(tenant): Extension<Tenant>,
    id: IdInPath,
    query: RawQuery,
) -> Result<Response> {
    if parameters(&query).any(|(key, value)| key == "stream" && value != "false") {
        let advice = "a stored response is sent whole";
        return Err(ApiError::unsupported("stream", true, advice));
    }
    let (_, response) = find(&app, tenant, id)?;
    let budget = Budget::new(&app.memory);
    charge(&budget, response.json.len())?;
    Ok(json_response(String::from(&*response.json), budget))
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(tenant): Extension<Tenant>,
    id: IdInPath,
) -> Result<Json<DeletedResponse>> {
    let (id, response) = find(&app, tenant, id)?;
    app.responses.remove_response(tenant, &id, &response);
    Ok(Json(DeletedResponse {
        id,
        object: "response",
        deleted: true,
    }))
}

pub async fn input_items(
    State(app): State<Arc<AppState>>,
    Extension(tenant): Extension<Tenant>,
    id: IdInPath,
    query: RawQuery,
) -> Result<Response> {
    let page = Page::new(&query)?;
    let (id, response) = find(&app, tenant, id)?;
    let budget = Budget::new(&app.memory);
    let queue = &app.work_queues.large_bodies;
    let permit = queue.acquire().await?;
    let write = move || {
        let _permit = permit;
        let list = page.list(&id, &response, &budget)?;
        Ok(json_response(to_json(&list), budget))
    };
    run_blocking(queue.is_costly, write).await
}

impl Page {
    fn new(query: &RawQuery) -> Result<Self> {
        let mut page = Self {
            limit: DEFAULT_PAGE_ITEMS,
            is_ascending: false,
            after: None,
        };
        for (key, value) in parameters(query) {
            let invalid = |expected: &str| ApiError::bad_value(&key, expected, quote(&value));
            match &*key {
                "limit" => match value.parse() {
                    Ok(limit @ 1..=MAX_PAGE_ITEMS) => page.limit = limit,
                    _ => return Err(invalid(&format!("from 1 to {MAX_PAGE_ITEMS}"))),
                },
                "order" if value == "asc" || value == "desc" => page.is_ascending = value == "asc",
                "order" => return Err(invalid("asc or desc")),
                "after" => page.after = Some(value.into()),
                _ => {}
            }
        }
        Ok(page)
    }

    fn list(
        mut self,
        response_id: &str,
        response: &StoredResponse,
        budget: &Budget,
    ) -> Result<ResponseItemList> {
        let count = response.input.len();
        let mut data = Vec::new();
        let mut has_more = false;
        for position in 0..count {
            if data.len() == self.limit {
                has_more = true;
                break;
            }
            let index = if self.is_ascending {
                position
            } else {
                count - 1 - position
            };
            let json = &response.input[index];
            // For the item, and for its text in the list.
            let bytes = 2 * parsed_bytes(json.as_bytes());
            charge(budget, bytes)?;
            let item = listed_item(json, format!("item_{index}_{response_id}"));
            if self.after.is_none() {
                data.push(item);
            } else {
                self.after.take_if(|after| item["id"] == **after);
                budget.refund(bytes);
            }
        }
        if let Some(after) = self.after {
            let expected = "the id of one of the response's input items";
            return Err(ApiError::bad_value("after", expected, quote(after)));
        }
        let id_of = |item: &JsonObject| item["id"].as_str().map(String::from);
        Ok(ResponseItemList {
            object: "list",
            first_id: data.first().and_then(id_of),
            last_id: data.last().and_then(id_of),
            data,
            has_more,
        })
    }
}

/// An item with what a request may leave out: its id, its type, and a message's list of parts.
fn listed_item(json: &str, default_id: String) -> JsonObject {
    let mut item: JsonObject = serde_json::from_str(json).unwrap_or_default();
    item.retain(|_, value| !value.is_null());
    item.entry("id").or_insert(default_id.into());
    if *item.entry("type").or_insert("message".into()) == "message" {
        item.entry("status").or_insert("completed".into());
        let is_output = item.get("role").is_some_and(|role| role == "assistant");
        if let Some(content @ Value::String(_)) = item.get_mut("content") {
            *content = if is_output {
                json!([{"type": "output_text", "text": content, "annotations": []}])
            } else {
                json!([{"type": "input_text", "text": content}])
            };
        }
    }
    item
}
