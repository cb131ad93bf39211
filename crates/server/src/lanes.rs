//! Where requests are checked and long replies are written: never on the threads that stream
//! replies.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::http::StatusCode;
use budget::{CpuShare, Priority, thread_cpu_time};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::JoinHandle;

use crate::error::ApiError;
use crate::fields::Fields;
use crate::{constraints, messages};

/// For JSON and templates that nest as deeply as they may.
pub const STACK_BYTES: usize = 8 << 20;

/// The cores are the process's, and so is this.
static COSTLY_SHARE: LazyLock<CpuShare> = LazyLock::new(CpuShare::default);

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
    /// Whether its work may be put below the engine's threads.
    pub is_costly: bool,
}

/// What a request needs beyond text.
#[derive(Clone, Copy)]
pub enum Special {
    Grammar,
    Image,
    Download,
}

/// A value that takes long to free, and that the listener would be left with if its client went
/// away.
pub struct DropAside<T: Send + 'static> {
    value: Option<T>,
    is_costly: bool,
}

impl Lanes {
    pub fn new() -> Self {
        let lane = |turns, is_costly| Lane {
            turns: Arc::new(Semaphore::new(turns)),
            is_costly,
        };
        Self {
            small: lane(8, false),
            large: lane(4, true),
            // Its threads only wait for worker processes.
            grammars: lane(32, false),
            images: lane(4, true),
            downloads: lane(16, true),
        }
    }

    pub fn special(&self, special: Special) -> &Lane {
        match special {
            Special::Grammar => &self.grammars,
            Special::Image => &self.images,
            Special::Download => &self.downloads,
        }
    }
}

impl Special {
    /// It walks all messages, so the listener must not call it.
    pub fn of(fields: &Fields) -> Option<Self> {
        let is_remote = |url: &str| {
            url.trim_start()
                .get(..4)
                .is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"))
        };
        match messages::image_urls(fields).map(is_remote).max() {
            Some(true) => Some(Self::Download),
            Some(false) => Some(Self::Image),
            None => constraints::may_compile(fields).then_some(Self::Grammar),
        }
    }
}

impl<T: Send + 'static> DropAside<T> {
    pub fn new(value: T, is_costly: bool) -> Self {
        Self {
            value: Some(value),
            is_costly,
        }
    }

    pub fn into_inner(mut self) -> T {
        self.value
            .take()
            .expect("only this and dropping take the value")
    }
}

impl<T: Send + 'static> Drop for DropAside<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take_if(|_| self.is_costly) {
            spawn_costly(move || drop(value)).ok();
        }
    }
}

impl Lane {
    pub async fn turn(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let turn = self.turns.clone().acquire_owned().await;
        turn.map_err(|_| {
            ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is shutting down",
            )
        })
    }
}

pub async fn run_blocking<T: Send + 'static>(
    is_costly: bool,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (sender, outcome) = oneshot::channel();
    let run = move || drop(sender.send(work()));
    if is_costly {
        spawn_costly(run).map_err(|_| {
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "no thread is free; try again shortly",
            )
        })?;
    } else {
        tokio::task::spawn_blocking(run);
    }
    let failed = |_| {
        ApiError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request failed; see the server's log",
        )
    };
    outcome.await.map_err(failed)?
}

/// Runs at the engine's priority for as long as the share allows, and then below it.
fn spawn_costly(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let runtime = Handle::try_current().ok();
    let run = move || {
        let grace = COSTLY_SHARE.available();
        let thread = rustix::thread::gettid();
        let demotion = runtime.filter(|_| !grace.is_zero()).map(|runtime| {
            runtime.spawn(async move {
                tokio::time::sleep(grace).await;
                COSTLY_SHARE.spend(grace);
                Priority::Low.apply_to(thread);
            })
        });
        if demotion.is_none() {
            Priority::Low.apply_to(thread);
        }
        work();
        demotion.inspect(JoinHandle::abort);
        COSTLY_SHARE.spend(thread_cpu_time());
    };
    // A thread cannot regain its priority, so none is taken from the pool.
    std::thread::Builder::new()
        .name("costly".into())
        .stack_size(STACK_BYTES)
        .spawn(run)
        .map(drop)
}

/// Between two pieces of a large body, which only the listener can read. In a flood they come more
/// slowly.
pub async fn give_way() {
    if COSTLY_SHARE.available().is_zero() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    } else {
        tokio::task::yield_now().await;
    }
}
