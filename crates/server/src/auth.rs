use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::App;
use crate::error::ApiError;

/// Probes and scrapers carry no key, and the page and the schema are the same on every server.
const OPEN_PATHS: [&str; 7] = ["/health", "/ping", "/metrics", "/", "/page.js", "/page.css", "/openapi.json"];

/// Which of the API keys a request came with.
#[derive(Clone, Copy)]
pub struct Tenant(pub usize);

pub async fn guard(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let keys = &app.settings.api_keys;
    let header =
        request.headers().get(AUTHORIZATION).and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    let given = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.as_bytes());
    let mut given = given.into_iter().chain(request.headers().get("x-api-key").map(|key| key.as_bytes()));
    let known = given.find_map(|given| keys.iter().position(|key| key.as_bytes().ct_eq(given).into()));
    if keys.is_empty() || known.is_some() || OPEN_PATHS.contains(&request.uri().path()) {
        request.extensions_mut().insert(Tenant(known.unwrap_or(0)));
        return next.run(request).await;
    }
    let error =
        ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong; send `Authorization: Bearer KEY`");
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}
