//! Where requests are checked and long replies are written: never on the threads that stream replies.

use std::sync::Arc;

use axum::http::StatusCode;
use budget::Priority;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::{constraints, messages};

/// For JSON and templates that nest as deeply as they may.
pub const STACK_BYTES: usize = 8 << 20;

/// Each bounds how many requests of one kind are checked at once. No kind holds up another.
pub struct Lanes {
    pub small: Lane,
    pub large: Lane,
    grammars: Lane,
    images: Lane,
    downloads: Lane,
}

pub struct Lane {
    turns: Arc<Semaphore>,
    /// Whether its work runs below the engine's threads.
    pub is_costly: bool,
}

impl Lanes {
    pub fn new() -> Self {
        let lane = |turns, is_costly| Lane { turns: Arc::new(Semaphore::new(turns)), is_costly };
        Self {
            small: lane(8, false),
            large: lane(4, true),
            // Its threads only wait for worker processes.
            grammars: lane(32, false),
            images: lane(4, true),
            downloads: lane(16, true),
        }
    }

    /// The lane of a request that needs more than text.
    pub fn special(&self, fields: &Fields) -> Option<&Lane> {
        let is_remote = |url: &str| url.trim_start().get(..4).is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
        match messages::image_urls(fields).map(is_remote).max() {
            Some(true) => Some(&self.downloads),
            Some(false) => Some(&self.images),
            None => constraints::may_compile(fields).then_some(&self.grammars),
        }
    }
}

impl Lane {
    pub async fn turn(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let turn = self.turns.clone().acquire_owned().await;
        turn.map_err(|_| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"))
    }
}

pub async fn run_blocking<T: Send + 'static>(
    is_costly: bool,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (sender, outcome) = oneshot::channel();
    let run = move || drop(sender.send(work()));
    if is_costly {
        // A thread cannot regain its priority, so none is taken from the pool.
        let thread = std::thread::Builder::new().name("costly".into()).stack_size(STACK_BYTES);
        let started = thread.spawn(|| {
            Priority::Low.apply_to_this_thread();
            run();
        });
        started.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "no thread is free; try again shortly"))?;
    } else {
        tokio::task::spawn_blocking(run);
    }
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request failed; see the server's log");
    outcome.await.map_err(failed)?
}
