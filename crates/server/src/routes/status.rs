use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::App;
use crate::error::ApiError;

pub async fn health(State(app): State<Arc<App>>) -> StatusCode {
    if app.engine.is_running() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"object": "list", "data": app.settings.names.iter().map(|name| card(&app, name)).collect::<Value>()}))
}

pub async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let name = name.ok().filter(|name| app.settings.names.contains(name));
    name.map(|name| Json(card(&app, &name)))
        .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "that model does not exist; see /v1/models"))
}

fn card(app: &App, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "tokenmill",
        "root": app.settings.model,
        "parent": null,
        "max_model_len": app.engine.max_model_len(),
        "permission": [],
    })
}
