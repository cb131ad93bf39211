//! Receives a request's body within limits of size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use budget::{Budget, Lease};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::error::ApiError;
use crate::{App, lanes};

/// A body up to this size is checked in a few milliseconds, and never waits for a larger one.
pub const SMALL_BODY_BYTES: usize = 16 << 10;
/// A client that is still sending cannot read a reply, so this much of a refused body is read and
/// dropped.
const MAX_DRAINED_BYTES: usize = 1 << 30;
const SLOWEST_BYTES_A_SECOND: usize = 8 << 10;
/// A full body buffer grows by this factor, up to the Content-Length.
const BUFFER_GROWTH_FACTOR: usize = 16;
/// Large bodies may fill one part in this many of the requests' memory, which leaves enough to
/// check them all.
const ROOM_PARTS: usize = 12;

/// Bounds the large bodies that are not yet checked. The rest wait in their sockets.
pub struct BodyRoom {
    /// A permit for each KiB.
    kib: Arc<Semaphore>,
    /// Lets one body go past that, so that bodies which have partly arrived cannot all wait for
    /// each other.
    overdraft: Arc<Semaphore>,
}

pub struct Received {
    pub bytes: Vec<u8>,
    pub memory: Lease,
    pub room: Share,
}

/// One body's part of the room.
#[derive(Default)]
pub struct Share {
    kib: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl BodyRoom {
    pub fn new(request_bytes: usize) -> Self {
        Self {
            kib: Arc::new(Semaphore::new(request_bytes / ROOM_PARTS / 1024)),
            overdraft: Arc::new(Semaphore::new(1)),
        }
    }
}

impl Share {
    async fn grow_to(&mut self, len: usize, room: &BodyRoom) {
        let held = self
            .kib
            .as_ref()
            .map_or(0, OwnedSemaphorePermit::num_permits);
        let more = len.saturating_sub(SMALL_BODY_BYTES) / 1024 - held;
        if more == 0 || self.overdraft.is_some() {
            return;
        }
        tokio::select! {
            biased;
            Ok(more) = room.kib.clone().acquire_many_owned(more as u32) => match &mut self.kib {
                Some(held) => held.merge(more),
                None => self.kib = Some(more),
            },
            overdraft = room.overdraft.clone().acquire_owned() => self.overdraft = overdraft.ok(),
        }
    }
}

impl Received {
    async fn with(mut self, chunk: &[u8], declared: usize, app: &App) -> Result<Self, ApiError> {
        let len = self.bytes.len() + chunk.len();
        let deadline = Instant::now() + app.settings.client_timeout;
        timeout_at(deadline, self.room.grow_to(len, &app.body_room))
            .await
            .map_err(|_| {
                ApiError::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    "too many large bodies are waiting; try again shortly",
                )
            })?;
        self.memory.resize(len).map_err(ApiError::too_large)?;
        if len > self.bytes.capacity() {
            // Reallocate rarely, since it takes the kernel's mmap_lock. Untouched pages cost no
            // memory.
            let capacity = (BUFFER_GROWTH_FACTOR * len).min(declared).max(len);
            self.bytes.reserve(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(chunk);
        Ok(self)
    }
}

pub async fn receive(app: &App, request: Request, budget: &Budget) -> Result<Received, ApiError> {
    let most = app.settings.max_body_bytes;
    let patience = app.settings.client_timeout;
    let too_large = |len| {
        let message = format!(
            "the body must be at most {most} bytes, got {len} or more; see --max-body-size"
        );
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let declared = request
        .headers()
        .get("content-length")
        .and_then(|value| value.to_str().ok()?.parse().ok())
        .unwrap_or(0);
    if declared > MAX_DRAINED_BYTES.max(most) {
        return Err(too_large(declared));
    }
    let mut chunks = request.into_body().into_data_stream();
    let mut received = Ok(Received {
        bytes: Vec::new(),
        memory: budget.empty_lease(),
        room: Share::default(),
    });
    let mut len = 0;
    let mut deadline = Instant::now() + patience;
    loop {
        let chunk = timeout_at(deadline, chunks.next()).await.map_err(|_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "the body came too slowly; see --client-timeout",
            )
        })?;
        let Some(chunk) = chunk.filter(|_| len <= MAX_DRAINED_BYTES.max(most)) else {
            return received;
        };
        let chunk = chunk.map_err(|cause| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body could not be read: {cause}"),
            )
        })?;
        len += chunk.len();
        let wait_began = Instant::now();
        received = match received {
            _ if len.max(declared) > most => Err(too_large(len.max(declared))),
            Ok(received) => received.with(&chunk, declared, app).await,
            refused => refused,
        };
        if len > SMALL_BODY_BYTES {
            lanes::give_way().await;
        }
        // A wait for room is no fault of the client's.
        deadline += wait_began.elapsed();
        // A body earns time as fast as it comes, and cannot save it up to trickle later.
        let earned = Duration::from_secs_f64(chunk.len() as f64 / SLOWEST_BYTES_A_SECOND as f64);
        deadline = (deadline + earned).min(Instant::now() + patience);
    }
}
