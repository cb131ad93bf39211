//! Errors in Anthropic's format, and the header by which its clients quote a request.

use std::borrow::Cow;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;

use super::models::is_anthropic_client;
use crate::error::ApiError;
use crate::http::access::RequestId;
use crate::response::json::to_json;

pub const REQUEST_ID_HEADER: &str = "request-id";
/// How the engine's errors about the context's length start.
const CONTEXT_LENGTH_ERROR: &str = "This model's maximum context length";

#[derive(Serialize, ToSchema)]
pub struct AnthropicErrorResponse<'a> {
    r#type: &'static str,
    error: AnthropicError<'a>,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicError<'a> {
    r#type: &'static str,
    message: Cow<'a, str>,
}

impl<'a> From<&'a ApiError> for AnthropicError<'a> {
    fn from(error: &'a ApiError) -> Self {
        let r#type = match error.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // On these words, Claude Code compacts its conversation and goes on.
        let message = if error.message.starts_with(CONTEXT_LENGTH_ERROR) {
            format!("prompt is too long. {}", error.message).into()
        } else {
            error.message.as_str().into()
        };
        Self { r#type, message }
    }
}

pub fn is_anthropic_path(path: &str) -> bool {
    path.starts_with("/v1/messages")
}

/// Middleware that gives this API's responses their header, and its errors their own format,
/// wherever they arose.
pub async fn adapt_response(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let lists_models = path.starts_with("/v1/models") && is_anthropic_client(request.headers());
    if !is_anthropic_path(path) && !lists_models {
        return next.run(request).await;
    }
    let id = request.extensions().get::<RequestId>();
    let id = id.and_then(|id| HeaderValue::from_str(&id.0).ok());
    let mut response = next.run(request).await;
    if let Some(id) = id {
        response.headers_mut().insert(REQUEST_ID_HEADER, id);
    }
    if let Some(error) = response.extensions().get::<ApiError>() {
        let json = to_json(&AnthropicErrorResponse {
            r#type: "error",
            error: error.into(),
        });
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = Body::from(json);
    }
    response
}
