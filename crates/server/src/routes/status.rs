use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::App;
use crate::error::ApiError;

pub async fn health(State(app): State<Arc<App>>) -> Result<(), ApiError> {
    let trouble = match app.engine.step_time() {
        _ if !app.engine.is_running() => "the engine has stopped".into(),
        _ if app.is_draining() => "the server is shutting down".into(),
        time if time > app.settings.stall_timeout => {
            format!("the engine has been at one step for {time:.1?}; see --stall-timeout")
        }
        _ => return Ok(()),
    };
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, trouble))
}

pub async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    (
        [(
            header::CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        app.metrics.text(&app.engine),
    )
}

pub async fn load(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({"server_load": app.open_requests()}))
}

/// What the page shows.
pub async fn stats(State(app): State<Arc<App>>) -> Json<Value> {
    let plan = app.engine.plan();
    let stats = app.engine.stats();
    let counts = &app.metrics.counts;
    Json(json!({
        "models": app.settings.names[..1].iter().chain(app.engine.adapters()).collect::<Vec<_>>(),
        "summary": plan.summary(),
        "takes_images": app.engine.image_placeholder().is_some(),
        "plan": plan.json(),
        "running": stats.running,
        "waiting": stats.waiting,
        "kv_cache_usage": stats.used_blocks as f64 / plan.blocks() as f64,
        "prompt_tokens": counts.prompt_tokens.get(),
        "cached_tokens": counts.cached_tokens.get(),
        "generation_tokens": counts.generation_tokens.get(),
    }))
}

pub async fn openapi() -> Json<Value> {
    static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
        let mut schema: Value =
            yaml_serde::from_str(include_str!("../../openapi.yaml")).expect("the schema is fixed");
        schema["info"]["version"] = env!("CARGO_PKG_VERSION").into();
        schema
    });
    Json(SCHEMA.clone())
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    Json(
        json!({"object": "list", "data": app.model_names().map(|name| gpu(&app, name)).collect::<Value>()}),
    )
}

pub async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let name = name
        .ok()
        .filter(|name| app.model_names().any(|known| *known == **name));
    name.map(|name| Json(gpu(&app, &name))).ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "that model does not exist; see /v1/models",
        )
    })
}

fn gpu(app: &App, name: &str) -> Value {
    let options = app.engine.plan().options();
    let adapter = options.adapters.iter().find(|(known, _)| known == name);
    json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "tokenmill",
        "root": adapter.map_or(&options.model, |(_, folder)| folder),
        "parent": adapter.map(|_| &app.settings.names[0]),
        "max_model_len": app.engine.max_model_len(),
        "permission": [],
    })
}
