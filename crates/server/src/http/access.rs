//! The access log. It gives each request an id, and logs a line that holds none of its text.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;

use crate::app::{AppState, random_id};

pub const REQUEST_ID_HEADER: &str = "x-request-id";
pub const MAX_REQUEST_ID_BYTES: usize = 256;
const MAX_LOGGED_PATH_CHARS: usize = 128;
/// Probes, scrapers and the web page ask for these all the time.
const QUIET_PATHS: [&str; 5] = ["/load", "/health", "/ping", "/metrics", "/stats"];

#[derive(Clone)]
pub struct RequestId(pub String);

pub async fn log_access(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let client_id = request
        .headers()
        .get(REQUEST_ID_HEADER)
        .and_then(|value| value.to_str().ok())
        .filter(|id| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()));
    let request_id = client_id.map_or_else(random_id, String::from);
    let start = Instant::now();
    let method = request.method().clone();
    let path: String = request
        .uri()
        .path()
        .chars()
        .take(MAX_LOGGED_PATH_CHARS)
        .collect();
    request
        .extensions_mut()
        .insert(RequestId(request_id.clone()));
    let mut response = next.run(request).await;
    if app.settings.log_access && !QUIET_PATHS.contains(&path.as_str()) {
        let status = response.status().as_u16();
        let milliseconds = start.elapsed().as_millis() as u64;
        let method = method.as_str();
        tracing::info!(request_id, method, path, status, milliseconds, "answered");
    }
    if let Ok(value) = HeaderValue::from_str(&request_id) {
        response.headers_mut().insert(REQUEST_ID_HEADER, value);
    }
    response
}
