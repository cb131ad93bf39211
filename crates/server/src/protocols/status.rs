//! The GET routes: models, health, load and metrics.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::app::AppState;
use crate::error::{ApiError, Result};

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    pub data: Vec<ModelCard>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelCard {
    pub id: String,
    object: &'static str,
    pub created: u64,
    owned_by: &'static str,
    /// The model's folder or repository.
    root: String,
    /// For a LoRA adapter, its base model.
    parent: Option<String>,
    pub max_model_len: usize,
    permission: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
pub struct VersionResponse {
    version: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct LoadResponse {
    /// The requests that are waiting or running.
    server_load: usize,
}

/// What the web page shows. It may change in any release.
#[derive(Serialize, ToSchema)]
pub struct StatsResponse {
    models: Vec<String>,
    summary: Vec<String>,
    takes_images: bool,
    plan: Value,
    running: usize,
    waiting: usize,
    kv_cache_usage: f64,
    prompt_tokens: u64,
    cached_tokens: u64,
    generation_tokens: u64,
}

pub async fn health(State(app): State<Arc<AppState>>) -> Result<()> {
    let step_time = app.engine.step_time();
    let message = if !app.engine.is_running() {
        "the engine has stopped".into()
    } else if app.is_draining() {
        "the server is shutting down".into()
    } else if step_time > app.settings.stall_timeout {
        format!("the engine has been at one step for {step_time:.1?}; see --stall-timeout")
    } else {
        return Ok(());
    };
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
}

pub async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    (
        [(CONTENT_TYPE, content_type)],
        app.metrics.encode(&app.engine),
    )
}

pub async fn load(State(app): State<Arc<AppState>>) -> Json<LoadResponse> {
    Json(LoadResponse {
        server_load: app.num_open_requests(),
    })
}

pub async fn stats(State(app): State<Arc<AppState>>) -> Json<StatsResponse> {
    let plan = app.engine.plan();
    let stats = app.engine.stats();
    let metrics = &app.metrics.requests;
    let mut models = vec![app.served_model_name().to_owned()];
    models.extend(app.engine.adapters().names());
    Json(StatsResponse {
        models,
        summary: plan.summary().map(String::from).into(),
        takes_images: app.engine.image_placeholder().is_some(),
        plan: plan.json(),
        running: stats.running,
        waiting: stats.waiting,
        kv_cache_usage: stats.used_blocks as f64 / plan.blocks() as f64,
        prompt_tokens: metrics.prompt_tokens.get(),
        cached_tokens: metrics.cached_tokens.get(),
        generation_tokens: metrics.generation_tokens.get(),
    })
}

pub async fn version() -> Json<VersionResponse> {
    Json(VersionResponse {
        version: env!("CARGO_PKG_VERSION"),
    })
}

pub async fn models(State(app): State<Arc<AppState>>) -> Json<ModelList> {
    Json(ModelList {
        object: "list",
        data: model_cards(&app),
    })
}

pub async fn model(
    State(app): State<Arc<AppState>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>> {
    let name = name.map(|Path(name)| name).unwrap_or_default();
    let card = model_cards(&app).into_iter().find(|card| card.id == name);
    card.map(Json).ok_or_else(|| {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "that model does not exist; see /v1/models",
        )
    })
}

/// The served model names, and then the LoRA adapters.
fn model_cards(app: &AppState) -> Vec<ModelCard> {
    let card = |id: &str, root: &str, parent: Option<&str>| ModelCard {
        id: id.into(),
        object: "model",
        created: app.start_time,
        owned_by: "tokenmill",
        root: root.into(),
        parent: parent.map(String::from),
        max_model_len: app.engine.max_model_len(),
        permission: Vec::new(),
    };
    let mut cards = Vec::new();
    for name in &app.settings.served_model_names {
        cards.push(card(name, &app.engine.plan().options().model, None));
    }
    for adapter in app.engine.adapters().list() {
        cards.push(card(
            &adapter.name,
            &adapter.path,
            Some(app.served_model_name()),
        ));
    }
    cards
}
