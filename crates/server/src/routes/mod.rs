mod anthropic;
mod chat;
mod completions;
mod embeddings;
mod responses;
mod scores;
mod status;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, get, post};

use crate::body::{self, Check};
use crate::error::ApiError;
use crate::job::{self, Job, Protocol};
use crate::{App, access, auth};

/// The page runs only its own script, and talks only to this server.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src \
                      'self'; img-src data:; frame-ancestors 'none'";

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/v1/completions", running(completions::read))
        .route("/v1/chat/completions", running(chat::read))
        .route("/v1/responses", running(responses::read))
        .route("/v1/messages", running(anthropic::read))
        .route("/v1/embeddings", running(embeddings::embed))
        .route("/classify", running(embeddings::classify))
        .route("/score", running(scores::score))
        .route("/v1/score", running(scores::score))
        .route("/rerank", running(scores::rerank))
        .route("/v1/rerank", running(scores::rerank))
        .route("/v2/rerank", running(scores::rerank))
        .route(
            "/v1/messages/count_tokens",
            answering(anthropic::count_tokens),
        )
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/tokenize", answering(tokens::tokenize))
        .route("/detokenize", answering(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::info))
        .route("/health", get(status::health))
        .route("/ping", get(status::health))
        .route("/version", get(status::version))
        .route("/metrics", get(status::metrics))
        .route("/load", get(status::load))
        .route("/stats", get(status::stats))
        .route("/openapi.json", get(status::openapi))
        .route(
            "/",
            file(
                "text/html; charset=utf-8",
                include_str!("../../page/index.html"),
            ),
        )
        .route(
            "/page.js",
            file(
                "text/javascript; charset=utf-8",
                include_str!("../../page/page.js"),
            ),
        )
        .route(
            "/page.css",
            file(
                "text/css; charset=utf-8",
                include_str!("../../page/page.css"),
            ),
        )
        .fallback(async |uri: Uri| {
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no route {}", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} does not take {method}", uri.path()),
            )
        })
        .layer(from_fn_with_state(app.clone(), auth::guard))
        .layer(from_fn(anthropic::reshape_errors))
        .layer(from_fn_with_state(app.clone(), access::record))
        .with_state(app)
}

fn running<P: Protocol>(check: Check<Job<P>>) -> MethodRouter<Arc<App>> {
    post(move |State(app), request: Request| job::answer(app, request, check))
}

fn answering(check: Check<String>) -> MethodRouter<Arc<App>> {
    post(
        move |State(app): State<Arc<App>>, request: Request| async move {
            body::answer(&app, request, check).await
        },
    )
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<Arc<App>> {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get(move || async move { (headers, text) })
}
