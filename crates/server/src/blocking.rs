//! Runs blocking work, such as tokenizing a request or writing a large response, off the threads
//! that stream responses.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::http::StatusCode;
use budget::{CpuShare, Priority, thread_cpu_time};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::{ApiError, Result};

/// Enough for the most deeply nested JSON and templates that are allowed.
pub const STACK_BYTES: usize = 8 << 20;

/// The CPU time that costly work may take at the engine's priority. It is global, as the cores are.
static COSTLY_SHARE: LazyLock<CpuShare> = LazyLock::new(CpuShare::default);

/// One queue for each kind of request, so that no kind blocks another.
pub struct WorkQueues {
    pub small_bodies: WorkQueue,
    pub large_bodies: WorkQueue,
    grammars: WorkQueue,
    images: WorkQueue,
    downloads: WorkQueue,
    adapters: WorkQueue,
    histories: WorkQueue,
}

/// Limits how many requests are processed at once.
pub struct WorkQueue {
    permits: Arc<Semaphore>,
    /// Whether its work may run at a lower priority than the engine.
    pub is_costly: bool,
    concurrency: usize,
}

/// What a request needs beyond tokenizing.
#[derive(Clone, Copy)]
pub enum Workload {
    Grammar,
    Image,
    Download,
    Adapter,
    /// Stored items, which may be large and need any of the others.
    History,
}

/// A value that may be slow to free. If its client left, the listener's thread would have to.
pub struct DropInBackground<T: Send + 'static> {
    value: Option<T>,
    is_costly: bool,
}

impl WorkQueues {
    pub fn new() -> Self {
        let queue = |concurrency, is_costly| WorkQueue {
            permits: Arc::new(Semaphore::new(concurrency)),
            is_costly,
            concurrency,
        };
        Self {
            small_bodies: queue(8, false),
            large_bodies: queue(4, true),
            // Its threads only wait for worker processes.
            grammars: queue(32, false),
            images: queue(4, true),
            downloads: queue(16, true),
            adapters: queue(2, true),
            histories: queue(16, true),
        }
    }

    pub fn for_workload(&self, workload: Workload) -> &WorkQueue {
        match workload {
            Workload::Grammar => &self.grammars,
            Workload::Image => &self.images,
            Workload::Download => &self.downloads,
            Workload::Adapter => &self.adapters,
            Workload::History => &self.histories,
        }
    }
}

impl WorkQueue {
    pub async fn acquire(&self) -> Result<OwnedSemaphorePermit> {
        self.acquire_share(0.0).await
    }

    /// Takes at least one of the queue's places, and at least this share of them.
    pub async fn acquire_share(&self, share: f64) -> Result<OwnedSemaphorePermit> {
        let places = (share * self.concurrency as f64).ceil() as usize;
        let places = places.clamp(1, self.concurrency) as u32;
        let permit = self.permits.clone().acquire_many_owned(places).await;
        permit.map_err(|_| {
            ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is shutting down",
            )
        })
    }
}

impl<T: Send + 'static> DropInBackground<T> {
    pub fn new(value: T, is_costly: bool) -> Self {
        Self {
            value: Some(value),
            is_costly,
        }
    }

    pub fn into_inner(mut self) -> T {
        self.value
            .take()
            .expect("only this and `drop` take the value")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        if self.is_costly
            && let Some(value) = self.value.take()
        {
            spawn_costly(move || drop(value)).ok();
        }
    }
}

pub async fn run_blocking<T: Send + 'static>(
    is_costly: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    let run = move || drop(sender.send(work()));
    if !is_costly {
        tokio::task::spawn_blocking(run);
    } else if spawn_costly(run).is_err() {
        let message = "no thread is free; try again shortly";
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    receiver.await.unwrap_or_else(|_| {
        let message = "the request failed; see the server's log";
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message))
    })
}

/// Runs at the engine's priority for as long as `COSTLY_SHARE` allows, and then below it.
fn spawn_costly(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let runtime = Handle::try_current().ok();
    let run = move || {
        let grace = COSTLY_SHARE.available();
        let thread = rustix::thread::gettid();
        let demotion = match runtime {
            Some(runtime) if !grace.is_zero() => Some(runtime.spawn(async move {
                tokio::time::sleep(grace).await;
                COSTLY_SHARE.spend(grace);
                Priority::Low.apply_to(thread);
            })),
            _ => {
                Priority::Low.apply_to(thread);
                None
            }
        };
        work();
        if let Some(demotion) = demotion {
            demotion.abort();
        }
        COSTLY_SHARE.spend(thread_cpu_time());
    };
    // A thread cannot regain its priority, so none is taken from tokio's pool.
    let builder = std::thread::Builder::new().name("costly".into());
    builder.stack_size(STACK_BYTES).spawn(run).map(drop)
}

/// Called between two chunks of a large body, which only the listener's thread can read. It slows
/// the reading down once costly work has used its share.
pub async fn throttle() {
    if COSTLY_SHARE.available().is_zero() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    } else {
        tokio::task::yield_now().await;
    }
}
