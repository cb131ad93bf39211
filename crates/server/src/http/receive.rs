//! Receives a request's body within limits of size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use budget::{Budget, Lease};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use crate::app::AppState;
use crate::blocking::throttle;
use crate::error::{ApiError, Result};

/// A body up to this size is processed in a few milliseconds, and never waits for a larger one.
pub const SMALL_BODY_BYTES: usize = 16 << 10;
/// A client that is still sending cannot read a response, so this much of a rejected body is read
/// and dropped.
const MAX_DRAINED_BYTES: usize = 1 << 30;
const MIN_BYTES_PER_SECOND: f64 = 8192.0;
/// A full body buffer grows by this factor, up to the Content-Length.
const BUFFER_GROWTH_FACTOR: usize = 16;
/// Large bodies may fill the requests' memory divided by this, which leaves enough to process them.
const LARGE_BODY_DIVISOR: usize = 12;

/// Limits the bytes of large bodies that have yet to be processed. The rest wait in their sockets.
pub struct BodyLimiter {
    /// A permit for each KiB.
    kib: Arc<Semaphore>,
    /// Lets one body exceed the limit, so that partly received bodies cannot deadlock.
    overdraft: Arc<Semaphore>,
}

/// What one body holds of the `BodyLimiter`.
#[derive(Default)]
pub struct BodyPermit {
    kib: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

pub struct ReceivedBody {
    pub bytes: Vec<u8>,
    pub memory: Lease,
    pub permit: BodyPermit,
}

impl BodyLimiter {
    pub fn new(pool_bytes: usize) -> Self {
        Self {
            kib: Arc::new(Semaphore::new(pool_bytes / LARGE_BODY_DIVISOR / 1024)),
            overdraft: Arc::new(Semaphore::new(1)),
        }
    }
}

impl BodyPermit {
    async fn grow_to(&mut self, len: usize, limiter: &BodyLimiter) {
        let held_kib = self
            .kib
            .as_ref()
            .map_or(0, OwnedSemaphorePermit::num_permits);
        let needed_kib = len.saturating_sub(SMALL_BODY_BYTES) / 1024 - held_kib;
        if needed_kib == 0 || self.overdraft.is_some() {
            return;
        }
        let acquire = limiter.kib.clone().acquire_many_owned(needed_kib as u32);
        tokio::select! {
            biased;
            Ok(permit) = acquire => match &mut self.kib {
                Some(held) => held.merge(permit),
                None => self.kib = Some(permit),
            },
            permit = limiter.overdraft.clone().acquire_owned() => self.overdraft = permit.ok(),
        }
    }
}

impl ReceivedBody {
    async fn append(mut self, chunk: &[u8], content_length: usize, app: &AppState) -> Result<Self> {
        let len = self.bytes.len() + chunk.len();
        let grow = self.permit.grow_to(len, &app.body_limiter);
        if timeout(app.settings.client_timeout, grow).await.is_err() {
            let message = "too many large bodies are waiting; try again shortly";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        self.memory.resize(len).map_err(ApiError::too_large)?;
        if len > self.bytes.capacity() {
            // Reallocate rarely, since it takes the kernel's mmap_lock. Untouched pages cost no
            // memory.
            let capacity = (BUFFER_GROWTH_FACTOR * len).min(content_length).max(len);
            self.bytes.reserve(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(chunk);
        Ok(self)
    }
}

pub async fn receive(app: &AppState, request: Request, budget: &Budget) -> Result<ReceivedBody> {
    let max_bytes = app.settings.max_body_bytes;
    let max_drained_bytes = MAX_DRAINED_BYTES.max(max_bytes);
    let client_timeout = app.settings.client_timeout;
    let too_large = |len| {
        let message = format!(
            "the body must be at most {max_bytes} bytes, got {len} or more; see --max-body-size"
        );
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let content_length = request.headers().get(CONTENT_LENGTH);
    let content_length = content_length
        .and_then(|value| value.to_str().ok()?.parse().ok())
        .unwrap_or(0);
    if content_length > max_drained_bytes {
        return Err(too_large(content_length));
    }
    let mut chunks = request.into_body().into_data_stream();
    let mut received = Ok(ReceivedBody {
        bytes: Vec::new(),
        memory: budget.empty_lease(),
        permit: BodyPermit::default(),
    });
    let mut len = 0;
    let mut deadline = Instant::now() + client_timeout;
    loop {
        let Ok(chunk) = timeout_at(deadline, chunks.next()).await else {
            let message = "the body came too slowly; see --client-timeout";
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        };
        let Some(chunk) = chunk.filter(|_| len <= max_drained_bytes) else {
            return received;
        };
        let chunk = chunk.map_err(|cause| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body could not be read: {cause}"),
            )
        })?;
        len += chunk.len();
        let wait_start = Instant::now();
        let min_total = len.max(content_length);
        if min_total > max_bytes {
            received = Err(too_large(min_total));
        } else if let Ok(body) = received {
            received = body.append(&chunk, content_length, app).await;
        }
        if len > SMALL_BODY_BYTES {
            throttle().await;
        }
        // The server's own waits do not count against the client.
        deadline += wait_start.elapsed();
        // Each chunk extends the deadline, but a fast start cannot pay for a slow trickle later.
        let extension = Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND);
        deadline = (deadline + extension).min(Instant::now() + client_timeout);
    }
}
