//! Reads a request's JSON within limits, away from the threads that stream replies.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponseParts, ResponseParts};
use engine::Invalid;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;
use crate::fields::{Fields, shown};
use crate::messages::image_urls;
use crate::{App, constraints};

/// A parsed value takes many times the bytes that spell it.
pub const MAX_VALUES: usize = 2_000_000;
/// A client that is still sending cannot read a reply, so this much of an oversized body is read and dropped.
const MAX_DRAINED_BYTES: usize = 1 << 30;
const SLOWEST_BYTES_A_SECOND: usize = 8 << 10;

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

/// A request that has been checked.
pub struct Admitted<T> {
    pub checked: T,
    pub ignored: Ignored,
    /// Its place in the queue.
    pub place: OwnedSemaphorePermit,
    /// Its turn at being checked.
    pub turn: OwnedSemaphorePermit,
}

pub type Check<T> = fn(&App, &mut Fields) -> Result<T, Invalid>;

/// Answers a request that generates nothing.
pub async fn answer<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    check: Check<T>,
) -> Result<(Ignored, T), ApiError> {
    read(app, request, check).await.map(|admitted| (admitted.ignored, admitted.checked))
}

/// Parses the body, checks its `model`, and gives the fields to `check`.
pub async fn read<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    check: Check<T>,
) -> Result<Admitted<T>, ApiError> {
    // A router that knows the replicas names one.
    let replica = request
        .headers()
        .get("x-data-parallel-rank")
        .and_then(|value| value.to_str().ok())
        .map(|text| text.parse::<i64>().map_or(text.into(), Value::from));
    let (bytes, room) = receive(app, request).await?;
    let (place, mut turn) = (app.admit()?, wait_for(&app.lanes.plain).await?);
    // A turn is held until the work ends, even if its client has gone.
    let mut fields;
    (fields, turn) = blocking(move || Ok((parse(bytes)?, turn))).await?;
    replica.into_iter().for_each(|replica| fields.set("data_parallel_rank", replica));
    let lane = lane(app, &fields);
    if !Arc::ptr_eq(lane, &app.lanes.plain) {
        drop(turn);
        turn = wait_for(lane).await?;
    }
    let app = app.clone();
    let prepare = move || {
        let _room = room;
        check_model(&app, &fields)?;
        let checked = check(&app, &mut fields)?;
        fields.get::<String>("model")?;
        Ok(Admitted { checked, ignored: Ignored(fields.into_unread()), place, turn })
    };
    blocking(prepare).await
}

async fn wait_for(lane: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, ApiError> {
    lane.clone()
        .acquire_owned()
        .await
        .map_err(|_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"))
}

fn lane<'a>(app: &'a App, fields: &Fields) -> &'a Arc<Semaphore> {
    let is_remote = |url: &str| url.trim_start().get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
    match image_urls(fields).map(is_remote).max() {
        Some(true) => &app.lanes.downloads,
        Some(false) => &app.lanes.images,
        None if constraints::may_compile(fields) => &app.lanes.grammars,
        None => &app.lanes.plain,
    }
}

fn check_model(app: &App, fields: &Fields) -> Result<(), ApiError> {
    match fields.peek("model") {
        Some(model @ Value::String(name)) if !name.is_empty() && !app.model_names().any(|known| known == name) => {
            let known: Vec<&str> = app.model_names().map(String::as_str).collect();
            let message = format!("The model {} does not exist. This server has: {}", shown(model), known.join(", "));
            Err(ApiError { status: StatusCode::NOT_FOUND, message, field: Some("model".into()) })
        }
        _ => Ok(()),
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let failed = |_| {
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared; see the server's log"))
    };
    tokio::task::spawn_blocking(work).await.unwrap_or_else(failed)
}

/// Returns the body, and its share of the room for all bodies.
async fn receive(app: &App, request: Request) -> Result<(Vec<u8>, Vec<OwnedSemaphorePermit>), ApiError> {
    let (most, patience) = (app.settings.max_body_bytes, app.settings.client_timeout);
    let too_large = |len| {
        let message = format!("the body must be at most {most} bytes, got {len} or more; see --max-body-size");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let declared =
        request.headers().get("content-length").and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
    if declared > MAX_DRAINED_BYTES.max(most) {
        return Err(too_large(declared));
    }
    let (mut chunks, mut bytes, mut room, mut len) =
        (request.into_body().into_data_stream(), Vec::new(), Vec::new(), 0);
    let began = tokio::time::Instant::now();
    loop {
        // A body that trickles earns more time only as fast as it comes.
        let deadline = began + patience + Duration::from_secs((len / SLOWEST_BYTES_A_SECOND) as u64);
        let chunk = tokio::time::timeout_at(deadline.min(tokio::time::Instant::now() + patience), chunks.next()).await;
        let chunk = chunk.map_err(|_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly; see --client-timeout")
        })?;
        let Some(chunk) = chunk.filter(|_| len <= MAX_DRAINED_BYTES.max(most)) else {
            return if len > most { Err(too_large(len)) } else { Ok((bytes, room)) };
        };
        let chunk = chunk
            .map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the body could not be read: {cause}")))?;
        len += chunk.len();
        if len.max(declared) <= most {
            let kib = (len / 1024 - bytes.len() / 1024) as u32;
            let more = (kib > 0).then(|| app.body_room.clone().try_acquire_many_owned(kib)).transpose();
            room.extend(more.map_err(|_| {
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many large bodies are waiting; try again shortly")
            })?);
            bytes.extend_from_slice(&chunk);
        }
    }
}

fn parse(bytes: Vec<u8>) -> Result<Fields, ApiError> {
    let values = engine::count_json_values(&bytes);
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
