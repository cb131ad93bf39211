//! Lets in only requests from allowed sites, and with a key where the server has any.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::error::ApiError;
use crate::{App, Sites};

/// Probes and scrapers carry no key, and the page and the schema are the same on every server.
const OPEN_PATHS: [&str; 7] = [
    "/health",
    "/ping",
    "/metrics",
    "/",
    "/page.js",
    "/page.css",
    "/openapi.json",
];

/// The index of the key that a request came with, or 0 where it needed none. Every request's
/// extensions have one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenant(pub usize);

pub async fn guard(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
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
    let header = headers
        .get(AUTHORIZATION)
        .and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    let bearer = header
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, key)| key.as_bytes());
    let mut given = bearer
        .into_iter()
        .chain(headers.get("x-api-key").map(|key| key.as_bytes()));
    given
        .find_map(|given| {
            keys.iter()
                .position(|key| key.as_bytes().ct_eq(given).into())
        })
        .map(Tenant)
}
