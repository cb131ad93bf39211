//! Gives each request an id, and logs a line for it that holds none of its text.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;

use crate::App;
use crate::app::random_id;

const HEADER: &str = "x-request-id";
/// Probes, scrapers and the page ask for these all the time.
const QUIET_PATHS: [&str; 5] = ["/load", "/health", "/ping", "/metrics", "/stats"];

#[derive(Clone)]
pub struct RequestId(pub String);

pub async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(HEADER)
        .and_then(|value| value.to_str().ok())
        .filter(|id| (1..=256).contains(&id.len()));
    let id = given.map_or_else(random_id, String::from);
    let began = Instant::now();
    let method = request.method().clone();
    let path = request.uri().path().chars().take(128).collect::<String>();
    request.extensions_mut().insert(RequestId(id.clone()));
    let mut response = next.run(request).await;
    if app.settings.log_access && !QUIET_PATHS.contains(&&*path) {
        let status = response.status().as_u16();
        let milliseconds = began.elapsed().as_millis() as u64;
        tracing::info!(
            request_id = id,
            method = method.as_str(),
            path,
            status,
            milliseconds,
            "answered"
        );
    }
    response.headers_mut().extend(
        HeaderValue::from_str(&id)
            .ok()
            .map(|id| (axum::http::HeaderName::from_static(HEADER), id)),
    );
    response
}
