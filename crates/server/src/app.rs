//! What all requests share, and the bounds on how many are at work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use budget::MemoryPool;
use engine::{CallFormat, Engine};
use serde_json::{Map, Value};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;
use crate::lanes::{Lanes, STACK_BYTES};
use crate::metrics::Metrics;
use crate::receive::BodyRoom;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The names that the model answers to. Replies use the first.
    pub names: Vec<String>,
    /// Any of these opens the server. With none, it is open.
    pub api_keys: Vec<String>,
    pub chat_template_kwargs: Map<String, Value>,
    /// By default, the chat template's.
    pub call_format: Option<CallFormat>,
    /// Whether reasoning is split out. By default, it is where the chat template has it.
    pub splits_reasoning: Option<bool>,
    pub has_priorities: bool,
    /// Waiting and running together.
    pub max_requests: usize,
    pub max_body_bytes: usize,
    /// For a request's head, for each part of its body, and for each part of a reply to be read.
    pub client_timeout: Duration,
    /// A longer step fails the health check.
    pub stall_timeout: Duration,
    pub log_requests: bool,
    pub log_access: bool,
}

impl Settings {
    pub const MAX_REQUESTS: usize = 4096;
    pub const MAX_BODY_BYTES: usize = 32 << 20;
    pub const CLIENT_SECONDS: u64 = 60;
    pub const STALL_SECONDS: u64 = 120;

    pub fn new(names: Vec<String>) -> Self {
        Self {
            names,
            api_keys: Vec::new(),
            chat_template_kwargs: Map::new(),
            call_format: None,
            splits_reasoning: None,
            has_priorities: true,
            max_requests: Self::MAX_REQUESTS,
            max_body_bytes: Self::MAX_BODY_BYTES,
            client_timeout: Duration::from_secs(Self::CLIENT_SECONDS),
            stall_timeout: Duration::from_secs(Self::STALL_SECONDS),
            log_requests: false,
            log_access: false,
        }
    }
}

pub struct App {
    pub engine: Engine,
    pub settings: Settings,
    pub started: u64,
    pub metrics: Metrics,
    pub lanes: Lanes,
    pub memory: Arc<MemoryPool>,
    pub body_room: BodyRoom,
    pub engine_stopped: Arc<Notify>,
    places: Arc<Semaphore>,
    is_draining: AtomicBool,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl App {
    pub fn new(engine: Engine, settings: Settings) -> Self {
        let metrics = Metrics::new(&settings.names[0], &engine);
        let engine_stopped = Arc::new(Notify::new());
        let counts = metrics.counts.clone();
        let guard = NotifyOnDrop(engine_stopped.clone());
        engine.observe(Arc::new(move |event| {
            let _held = &guard;
            counts.observe(event);
        }));
        let request_bytes = engine.plan().request_bytes() as usize;
        Self {
            started: unix_time(),
            lanes: Lanes::new(),
            memory: MemoryPool::new(request_bytes),
            body_room: BodyRoom::new(request_bytes),
            places: Arc::new(Semaphore::new(settings.max_requests)),
            is_draining: false.into(),
            engine,
            settings,
            metrics,
            engine_stopped,
        }
    }

    /// A place in the queue, for as long as the request lasts.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        if self.is_draining() {
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is shutting down; try another",
            ));
        }
        self.places.clone().try_acquire_owned().map_err(|_| {
            self.metrics.counts.rejections.inc();
            let message = format!(
                "the queue is full, at --max-num-queued-reqs {}; try again shortly",
                self.settings.max_requests
            );
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }

    pub fn open_requests(&self) -> usize {
        self.settings.max_requests - self.places.available_permits()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// Admits no more, and waits for those that are open.
    pub async fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
        drop(
            self.places
                .acquire_many(self.settings.max_requests as u32)
                .await,
        );
    }

    /// The model's own names, and then its adapters'.
    pub fn model_names(&self) -> impl Iterator<Item = &String> {
        self.settings.names.iter().chain(self.engine.adapters())
    }
}

pub fn runtime() -> std::io::Result<Runtime> {
    // The kernels want the cores, and one thread writes many thousands of tokens a second.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(16));
    Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("server")
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_secs())
}

pub fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
