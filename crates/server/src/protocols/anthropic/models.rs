//! `/v1/models`, which Anthropic's API shares with OpenAI's. Its clients get its own form.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Serialize;

use crate::app::AppState;
use crate::error::Result;
use crate::protocols::status::{self, ModelCard};

#[derive(Serialize)]
struct AnthropicModelList {
    object: &'static str,
    first_id: Option<String>,
    last_id: Option<String>,
    has_more: bool,
    data: Vec<AnthropicModel>,
}

/// It keeps OpenAI's keys, for clients that send the header to every server.
#[derive(Serialize)]
struct AnthropicModel {
    r#type: &'static str,
    display_name: String,
    created_at: String,
    lifecycle: &'static str,
    max_input_tokens: usize,
    max_tokens: usize,
    #[serde(flatten)]
    card: ModelCard,
}

impl From<ModelCard> for AnthropicModel {
    fn from(card: ModelCard) -> Self {
        let created = Timestamp::from_second(card.created as i64).unwrap_or_default();
        Self {
            r#type: "model",
            display_name: card.id.clone(),
            created_at: created.to_string(),
            lifecycle: "active",
            max_input_tokens: card.max_model_len,
            max_tokens: card.max_model_len,
            card,
        }
    }
}

pub fn is_anthropic_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

pub async fn list(app: State<Arc<AppState>>, headers: HeaderMap) -> Response {
    let Json(list) = status::models(app).await;
    if !is_anthropic_client(&headers) {
        return Json(list).into_response();
    }
    let list = AnthropicModelList {
        object: "list",
        first_id: list.data.first().map(|card| card.id.clone()),
        last_id: list.data.last().map(|card| card.id.clone()),
        has_more: false,
        data: list.data.into_iter().map(AnthropicModel::from).collect(),
    };
    Json(list).into_response()
}

pub async fn describe(
    app: State<Arc<AppState>>,
    name: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response> {
    let Json(card) = status::model(app, name).await?;
    Ok(if is_anthropic_client(&headers) {
        Json(AnthropicModel::from(card)).into_response()
    } else {
        Json(card).into_response()
    })
}
