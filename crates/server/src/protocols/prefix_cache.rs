//! vLLM's `POST /reset_prefix_cache`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use serde::Serialize;
use utoipa::ToSchema;

use crate::app::AppState;
use crate::blocking::run_blocking;
use crate::error::{ApiError, Result};

pub const RESET_PATH: &str = "/reset_prefix_cache";
/// The query's parameters, which are false by default.
pub const RESET_PARAMETERS: [&str; 2] = ["reset_running_requests", "reset_external"];

#[derive(Serialize, ToSchema)]
pub struct ResetPrefixCacheResponse {
    /// False while requests run, unless `reset_running_requests` is set.
    success: bool,
}

pub async fn reset(
    State(app): State<Arc<AppState>>,
    uri: Uri,
) -> Result<Json<ResetPrefixCacheResponse>> {
    let [running_requests, external] = parse_query(uri.query().unwrap_or_default())?;
    let slot = app.acquire_queue_slot()?;
    let reset = move || {
        let _slot = slot;
        Ok(app.engine.reset_prefix_cache(running_requests, external))
    };
    let success = run_blocking(false, reset).await?;
    Ok(Json(ResetPrefixCacheResponse { success }))
}

/// The value of each of [`RESET_PARAMETERS`].
fn parse_query(query: &str) -> Result<[bool; 2]> {
    let invalid = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
    let mut values = [false; 2];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let Some(index) = RESET_PARAMETERS.iter().position(|&known| known == name) else {
            let known = RESET_PARAMETERS.join(" or ");
            return Err(invalid(format!(
                "there is no parameter {name:?}; use {known}"
            )));
        };
        values[index] = match value.to_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => true,
            "false" | "0" | "no" | "off" => false,
            _ => {
                return Err(invalid(format!(
                    "{name} must be true or false, not {value:?}"
                )));
            }
        };
    }
    Ok(values)
}
