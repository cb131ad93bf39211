//! The HTTP server, in vLLM's dialect of OpenAI's protocol.

mod auth;
mod body;
mod error;
mod fields;
mod generate;
mod logprobs;
mod messages;
mod params;
mod routes;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::serve::ListenerExt;
use engine::Engine;
use serde_json::{Map, Value};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

/// Requests that are parsed and tokenized at once, which bounds the memory that this takes.
const PREPARING: usize = 4;
/// The same for requests with images, and for those that must download them. Neither kind holds up another.
const READING_IMAGES: usize = 4;
const DOWNLOADING: usize = 16;
/// KiB of resized images in all unfinished requests. A request with more runs alone.
const IMAGE_KIB: usize = 256 << 10;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The model as it was given.
    pub model: String,
    /// The names that it answers to. Replies use the first.
    pub names: Vec<String>,
    /// Any of these opens the server. With none, it is open.
    pub api_keys: Vec<String>,
    pub chat_template_kwargs: Map<String, Value>,
    pub log_requests: bool,
}

struct App {
    engine: Engine,
    settings: Settings,
    started: u64,
    preparing: Arc<Semaphore>,
    reading_images: Arc<Semaphore>,
    downloading: Arc<Semaphore>,
    image_room: Arc<Semaphore>,
}

/// Serves until SIGINT or SIGTERM, or fails if the engine does.
pub fn serve(listener: TcpListener, engine: Engine, settings: Settings) -> io::Result<()> {
    let [preparing, reading_images, downloading, image_room] =
        [PREPARING, READING_IMAGES, DOWNLOADING, IMAGE_KIB].map(|permits| Semaphore::new(permits).into());
    let app =
        Arc::new(App { engine, settings, started: unix_time(), preparing, reading_images, downloading, image_room });
    // The kernels want the cores, and one thread writes many thousands of tokens a second.
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(16));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    listener.set_nonblocking(true)?;
    let outcome = runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let engine_stopped = async {
            while app.engine.is_running() {
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        };
        tokio::select! {
            outcome = axum::serve(listener, routes::router(app.clone())) => outcome,
            () = engine_stopped => Err(io::Error::other("the engine stopped; please report the message above")),
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    });
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
