//! Authentication: a request must come from an allowed site, and have an API key if any is set.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::sites::Sites;
use crate::app::AppState;
use crate::error::ApiError;

/// Probes and scrapers carry no key, and the web page and the OpenAPI document are the same on
/// every server.
pub const OPEN_PATHS: [&str; 8] = [
    "/health",
    "/ping",
    "/api/hello",
    "/metrics",
    "/",
    "/page.js",
    "/page.css",
    "/openapi.json",
];

/// A hash of the key that a request came with, or 0 where it needed none. Every request's
/// extensions have one. Prefixes on disk outlast the list of keys, so a key's index would not do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenant(pub usize);

pub async fn authenticate(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    // The listener adds this. The lines of a batch file come from no site.
    if let Some(sites) = request.extensions().get::<Arc<Sites>>()
        && let Err(message) = sites.check(request.method(), request.headers())
    {
        return ApiError::new(StatusCode::FORBIDDEN, message).into_response();
    }
    let keys = &app.settings.api_keys;
    let tenant = find_tenant(keys, request.headers());
    if tenant.is_some() || keys.is_empty() || OPEN_PATHS.contains(&request.uri().path()) {
        request.extensions_mut().insert(tenant.unwrap_or_default());
        return next.run(request).await;
    }
    let error = ApiError::new(
        StatusCode::UNAUTHORIZED,
        "the API key is missing or wrong; send `Authorization: Bearer KEY`",
    );
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

fn find_tenant(keys: &[String], headers: &HeaderMap) -> Option<Tenant> {
    let key_header = headers.get("x-api-key").map(|key| key.as_bytes());
    for given in [bearer_token(headers), key_header].into_iter().flatten() {
        let is_match = |key: &String| key.as_bytes().ct_eq(given).into();
        if keys.iter().any(is_match) {
            let hash = blake3::derive_key("tokenmill tenant", given);
            return Some(Tenant(usize::from_le_bytes(*hash.first_chunk()?)));
        }
    }
    None
}

fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let value = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, token) = value.split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then_some(token.as_bytes())
}
