//! Reads a request's JSON within limits, away from the threads that stream replies.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponseParts, ResponseParts};
use engine::Invalid;
use futures_util::StreamExt;
use serde_json::Value;

use crate::App;
use crate::error::ApiError;
use crate::fields::{Fields, shown};
use crate::messages::image_urls;

const MAX_BYTES: usize = 32 << 20;
/// A parsed value takes many times the bytes that spell it.
pub const MAX_VALUES: usize = 2_000_000;
/// A client that is still sending cannot read a reply, so this much of an oversized body is read and dropped.
const MAX_DRAINED_BYTES: usize = 1 << 30;

/// The fields that a request set and that had no effect. They are named in a header and in the log.
pub struct Ignored(Vec<String>);

impl IntoResponseParts for Ignored {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        let printable = |name: &String| name.chars().take(64).flat_map(char::escape_default).collect::<String>();
        let names = self.0.iter().take(16).map(printable).collect::<Vec<_>>().join(", ");
        if let Some(value) = HeaderValue::from_str(&names).ok().filter(|_| !self.0.is_empty()) {
            tracing::warn!("these fields of a request have no effect: {names}");
            parts.headers_mut().insert("x-tokenmill-ignored-fields", value);
        }
        Ok(parts)
    }
}

/// Parses the body, checks its `model`, and gives the other fields to `read`.
pub async fn read<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    read: fn(&App, &mut Fields) -> Result<T, Invalid>,
) -> Result<(Ignored, T), ApiError> {
    let bytes = receive(request).await?;
    let permit = app.preparing.clone().acquire_owned().await;
    // A permit is held until the work ends, even if its client has gone.
    let (mut fields, mut permit) = blocking(move || Ok((parse(bytes)?, permit))).await?;
    let is_remote = |url: &str| url.trim_start().get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
    let downloads = image_urls(&fields).map(is_remote).max();
    if let Some(downloads) = downloads {
        drop(permit);
        permit = if downloads { &app.downloading } else { &app.reading_images }.clone().acquire_owned().await;
    }
    let app = app.clone();
    let prepare = move || {
        let _permit = permit;
        if let Some(model) =
            fields.get::<String>("model")?.filter(|name| !name.is_empty() && !app.settings.names.contains(name))
        {
            let message = format!(
                "The model {} does not exist. This server has: {}",
                shown(&model.into()),
                app.settings.names.join(", ")
            );
            return Err(ApiError { status: StatusCode::NOT_FOUND, message, field: Some("model".into()) });
        }
        let prepared = read(&app, &mut fields)?;
        Ok((Ignored(fields.into_unread()), prepared))
    };
    blocking(prepare).await
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let failed = |_| {
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared; see the server's log"))
    };
    tokio::task::spawn_blocking(work).await.unwrap_or_else(failed)
}

async fn receive(request: Request) -> Result<Vec<u8>, ApiError> {
    let too_large = |len| {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body must be at most {MAX_BYTES} bytes, got {len} or more"),
        )
    };
    let declared =
        request.headers().get("content-length").and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
    if declared > MAX_DRAINED_BYTES {
        return Err(too_large(declared));
    }
    let (mut chunks, mut bytes, mut len) = (request.into_body().into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = chunks.next().await.filter(|_| len <= MAX_DRAINED_BYTES) {
        let chunk = chunk
            .map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {cause}")))?;
        len += chunk.len();
        if len.max(declared) <= MAX_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if len > MAX_BYTES { Err(too_large(len)) } else { Ok(bytes) }
}

fn parse(bytes: Vec<u8>) -> Result<Fields, ApiError> {
    let values = count_values(&bytes);
    if values > MAX_VALUES {
        let message =
            format!("the body must hold at most {MAX_VALUES} JSON values, got {values}; send fewer prompts at once");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let malformed = |message| Err(ApiError::new(StatusCode::BAD_REQUEST, message));
    match serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)) {
        Ok(Value::Object(map)) => Ok(Fields::new(String::new(), map)),
        Ok(other) => malformed(format!("the body must be a JSON object, got {}", shown(&other))),
        Err(cause) => malformed(format!("the body is not valid JSON: {cause}")),
    }
}

pub fn count_values(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut escaped) = (0, false, false);
    for &byte in json {
        in_string ^= byte == b'"' && !escaped;
        escaped = in_string && byte == b'\\' && !escaped;
        count += usize::from(!in_string && matches!(byte, b',' | b'[' | b'{'));
    }
    count
}
