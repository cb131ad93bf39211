//! The server's routes and middleware.

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, get};

use crate::app::AppState;
use crate::error::ApiError;
use crate::http::{access, auth};
use crate::metrics::record_request;
use crate::openapi::ApiRouter;
use crate::protocols::anthropic::{self, AnthropicCountTokensRequest, AnthropicMessagesRequest};
use crate::protocols::chat::ChatCompletionRequest;
use crate::protocols::completions::CompletionRequest;
use crate::protocols::embeddings::{ClassificationRequest, EmbeddingRequest};
use crate::protocols::invocations;
use crate::protocols::lora::{LoadLoraAdapterRequest, UnloadLoraAdapterRequest};
use crate::protocols::pooling::PoolingApiRequest;
use crate::protocols::prefix_cache::{
    self, RESET_PARAMETERS, RESET_PATH, ResetPrefixCacheResponse,
};
use crate::protocols::responses::stored::{self, DeletedResponse, ResponseItemList};
use crate::protocols::responses::{ResponsesRequest, ResponsesResponse};
use crate::protocols::score::{RerankRequest, ScoreRequest};
use crate::protocols::status::{
    self, LoadResponse, ModelCard, ModelList, StatsResponse, VersionResponse,
};
use crate::protocols::tokenize::{
    DetokenizeRequest, TokenizeRequest, TokenizerInfoResponse, tokenizer_info,
};

/// The web page runs only its own script, and talks only to this server.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'";

pub fn router(app: Arc<AppState>) -> Router {
    let mut api = invocations::add_route(api(), &app.engine);
    if app.settings.is_dev_mode {
        api = api.post_query::<ResetPrefixCacheResponse, _>(
            RESET_PATH,
            "Forget cached prefixes",
            &RESET_PARAMETERS,
            prefix_cache::reset,
        );
    }
    api.with_document("/openapi.json", &app.settings.root_path)
        .route(
            "/",
            page_file("text/html", include_str!("../page/index.html")),
        )
        .route(
            "/page.js",
            page_file("text/javascript", include_str!("../page/page.js")),
        )
        .route(
            "/page.css",
            page_file("text/css", include_str!("../page/page.css")),
        )
        .fallback(not_found)
        .method_not_allowed_fallback(method_not_allowed)
        .layer(from_fn_with_state(app.clone(), auth::authenticate))
        .layer(from_fn(anthropic::adapt_response))
        .layer(from_fn_with_state(app.clone(), access::log_access))
        .layer(from_fn_with_state(app.clone(), record_request))
        .with_state(app)
}

fn api() -> ApiRouter {
    let health = "Check that the engine is running and the server is not draining";
    let metrics_type = Some("application/openmetrics-text");
    ApiRouter::default()
        .post::<CompletionRequest>(&["/v1/completions"], "Continue prompts")
        .post::<ChatCompletionRequest>(&["/v1/chat/completions"], "Answer a conversation")
        .post::<ResponsesRequest>(&["/v1/responses"], "Create a response")
        .get_json::<ResponsesResponse, _>("/v1/responses/{id}", "Read a response", stored::retrieve)
        .delete_json::<DeletedResponse, _>("/v1/responses/{id}", "Delete it", stored::delete)
        .get_json::<ResponseItemList, _>(
            "/v1/responses/{id}/input_items",
            "List a response's input",
            stored::input_items,
        )
        .post::<AnthropicMessagesRequest>(&["/v1/messages"], "Create a message")
        .post::<AnthropicCountTokensRequest>(&["/v1/messages/count_tokens"], "Count tokens")
        .post::<EmbeddingRequest>(&["/v1/embeddings"], "Embed texts")
        .post::<ClassificationRequest>(&["/classify"], "Classify texts")
        .post::<PoolingApiRequest>(&["/pooling"], "Pool texts, or give each token a vector")
        .post::<ScoreRequest>(&["/score", "/v1/score"], "Score pairs of texts")
        .post::<RerankRequest>(&["/rerank", "/v1/rerank", "/v2/rerank"], "Rank documents")
        .post::<TokenizeRequest>(&["/tokenize"], "Tokenize a prompt or a conversation")
        .post::<DetokenizeRequest>(&["/detokenize"], "Turn tokens into text")
        .post::<LoadLoraAdapterRequest>(&["/v1/load_lora_adapter"], "Load an adapter")
        .post::<UnloadLoraAdapterRequest>(&["/v1/unload_lora_adapter"], "Unload an adapter")
        .get_json::<TokenizerInfoResponse, _>("/tokenizer_info", "Tokenizer config", tokenizer_info)
        .get_json::<ModelList, _>(
            "/v1/models",
            "List the model and its adapters",
            anthropic::models::list,
        )
        .get_json::<ModelCard, _>(
            "/v1/models/{*name}",
            "Describe a model",
            anthropic::models::describe,
        )
        .get_json::<VersionResponse, _>("/version", "The version", status::version)
        .get_json::<LoadResponse, _>("/load", "The number of open requests", status::load)
        .get_json::<StatsResponse, _>("/stats", "The memory plan and the load", status::stats)
        .get("/health", health, None, status::health)
        .get("/ping", health, None, status::health)
        .post_empty("/ping", health, status::health)
        // Claude Code opens its connection with this, and sends no key.
        .get("/api/hello", health, None, status::health)
        .get(
            "/metrics",
            "Prometheus metrics",
            metrics_type,
            status::metrics,
        )
}

fn page_file(media_type: &str, text: &'static str) -> MethodRouter<Arc<AppState>> {
    let headers = [
        (header::CONTENT_TYPE, format!("{media_type}; charset=utf-8")),
        (
            header::CONTENT_SECURITY_POLICY,
            CONTENT_SECURITY_POLICY.into(),
        ),
        (header::CACHE_CONTROL, "no-cache".into()),
    ];
    get((headers, text))
}

async fn not_found(uri: Uri) -> ApiError {
    let message = match uri.path() {
        RESET_PATH => format!("{RESET_PATH} is off; start the server with VLLM_SERVER_DEV_MODE=1"),
        path => format!("there is no route {path}"),
    };
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn method_not_allowed(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
