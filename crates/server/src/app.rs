//! The server's settings, and the state that all requests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use budget::MemoryPool;
use engine::Engine;
use serde_json::{Map, Value};
use text::{ChatTemplate, Formats};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::blocking::{STACK_BYTES, WorkQueues};
use crate::error::ApiError;
use crate::http::receive::BodyLimiter;
use crate::metrics::Metrics;
use crate::protocols::responses::ResponseStore;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The served model names. Responses use the first.
    pub served_model_names: Vec<String>,
    /// A request must have one of these, unless there are none.
    pub api_keys: Vec<String>,
    pub chat_template_kwargs: Map<String, Value>,
    /// vLLM's names for formats. By default, they are derived from the chat template.
    pub tool_call_parser: Option<String>,
    pub reasoning_parser: Option<String>,
    /// Whether a request's `priority` has an effect.
    pub has_priorities: bool,
    /// Whether clients may load and unload LoRA adapters.
    pub allows_lora_updating: bool,
    /// Whether later requests can refer to a response of the Responses API.
    pub stores_responses: bool,
    /// Waiting and running together.
    pub max_requests: usize,
    pub max_body_bytes: usize,
    /// For a request's headers, for each chunk of its body, and for reading each chunk of a
    /// response.
    pub client_timeout: Duration,
    /// A longer step fails the health check.
    pub stall_timeout: Duration,
    pub log_requests: bool,
    pub log_access: bool,
    /// Whether `/reset_prefix_cache` is served, as with vLLM's `VLLM_SERVER_DEV_MODE`.
    pub is_dev_mode: bool,
    /// A prefix under which the routes are served too. Empty, or as in `/llm`.
    pub root_path: String,
    /// Whether every chunk of a stream has `usage`, whatever the request says.
    pub force_include_usage: bool,
    /// The default of the request field of that name.
    pub return_tokens_as_token_ids: bool,
    pub exclude_tools_when_tool_choice_none: bool,
}

impl Settings {
    pub const MAX_REQUESTS: usize = 4096;
    pub const MAX_BODY_BYTES: usize = 32 << 20;
    pub const CLIENT_SECONDS: u64 = 60;
    pub const STALL_SECONDS: u64 = 120;

    pub fn new(names: Vec<String>) -> Self {
        Self {
            served_model_names: names,
            api_keys: Vec::new(),
            chat_template_kwargs: Map::new(),
            tool_call_parser: None,
            reasoning_parser: None,
            has_priorities: true,
            allows_lora_updating: false,
            stores_responses: true,
            max_requests: Self::MAX_REQUESTS,
            max_body_bytes: Self::MAX_BODY_BYTES,
            client_timeout: Duration::from_secs(Self::CLIENT_SECONDS),
            stall_timeout: Duration::from_secs(Self::STALL_SECONDS),
            log_requests: false,
            log_access: false,
            is_dev_mode: false,
            root_path: String::new(),
            force_include_usage: false,
            return_tokens_as_token_ids: false,
            exclude_tools_when_tool_choice_none: false,
        }
    }
}

pub struct AppState {
    pub engine: Engine,
    pub settings: Settings,
    pub formats: Formats,
    pub start_time: u64,
    pub metrics: Metrics,
    pub work_queues: WorkQueues,
    pub memory: Arc<MemoryPool>,
    pub responses: Arc<ResponseStore>,
    pub body_limiter: BodyLimiter,
    pub engine_stopped: Arc<Notify>,
    queue_slots: Arc<Semaphore>,
    is_draining: AtomicBool,
}

struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// The chat template's formats, as the parser flags amend them.
fn formats(engine: &Engine, settings: &Settings) -> Formats {
    let derived = engine.chat_template().map(ChatTemplate::formats);
    let mut formats = derived.cloned().unwrap_or_default();
    if let Some(name) = &settings.tool_call_parser {
        formats = formats.with_tool_call_parser(name);
    }
    if let Some(name) = &settings.reasoning_parser {
        formats = formats.with_reasoning_parser(name);
    }
    formats
}

impl AppState {
    pub fn new(engine: Engine, settings: Settings) -> Self {
        let metrics = Metrics::new(&settings.served_model_names[0], &engine);
        let engine_stopped = Arc::new(Notify::new());
        let requests = metrics.requests.clone();
        // The engine drops its observer when it stops.
        let guard = NotifyOnDrop(engine_stopped.clone());
        engine.observe(Arc::new(move |event| {
            let _guard = &guard;
            requests.observe(event);
        }));
        let pool_bytes = engine.plan().request_bytes() as usize;
        let memory = MemoryPool::new(pool_bytes);
        Self {
            formats: formats(&engine, &settings),
            start_time: unix_time(),
            work_queues: WorkQueues::new(),
            responses: ResponseStore::new(&memory).into(),
            memory,
            body_limiter: BodyLimiter::new(pool_bytes),
            queue_slots: Arc::new(Semaphore::new(settings.max_requests)),
            is_draining: false.into(),
            engine,
            settings,
            metrics,
            engine_stopped,
        }
    }

    /// A request holds its slot until it ends.
    pub fn acquire_queue_slot(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        if self.is_draining() {
            return Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the server is shutting down; try another",
            ));
        }
        self.queue_slots.clone().try_acquire_owned().map_err(|_| {
            self.metrics.requests.rejections.inc();
            let message = format!(
                "the queue is full, at --max-num-queued-reqs {}; try again shortly",
                self.settings.max_requests
            );
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }

    pub fn num_open_requests(&self) -> usize {
        self.settings.max_requests - self.queue_slots.available_permits()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// Admits no more requests, and waits for the open ones.
    pub async fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
        let num_slots = self.settings.max_requests as u32;
        drop(self.queue_slots.acquire_many(num_slots).await);
    }

    pub fn served_model_name(&self) -> &str {
        &self.settings.served_model_names[0]
    }

    /// The served model names, and then those of the LoRA adapters.
    pub fn model_names(&self) -> Vec<String> {
        let mut names = self.settings.served_model_names.clone();
        names.extend(self.engine.adapters().names());
        names
    }
}

pub fn runtime() -> std::io::Result<Runtime> {
    // The kernels need the cores, and one thread writes many thousands of tokens a second.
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

/// It cannot be guessed, since it may give access to a stored response.
pub fn random_id() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the operating system has random numbers");
    format!("{:032x}", u128::from_le_bytes(bytes))
}
