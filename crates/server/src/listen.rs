//! Accepts connections, and ends them: slow ones at once, and the rest when the server is told to stop.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Method};
use engine::Engine;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::{App, Settings, Tls, app, routes};

/// The most bytes of a request's head, and of a reply that waits for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;

pub struct Listening {
    pub listener: std::net::TcpListener,
    pub tls: Option<Tls>,
    pub cors: Option<Cors>,
    /// How long open requests may go on after SIGTERM.
    pub drain_timeout: Duration,
}

pub struct Cors(CorsLayer);

impl Cors {
    /// In each list, `*` allows any.
    pub fn new([origins, methods, headers]: [&[String]; 3], allows_credentials: bool) -> Result<Self, String> {
        fn parsed<T: std::str::FromStr>(flag: &str, list: &[String]) -> Result<Option<Vec<T>>, String> {
            let parse = |item: &String| {
                item.trim_end_matches('/').parse().map_err(|_| format!("--allowed-{flag} cannot hold {item:?}"))
            };
            list.iter().all(|item| item != "*").then(|| list.iter().map(parse).collect()).transpose()
        }
        // Browsers take no wildcard together with credentials.
        let any_origin = if allows_credentials { AllowOrigin::mirror_request() } else { AllowOrigin::any() };
        let layer = CorsLayer::new()
            .allow_origin(parsed::<HeaderValue>("origins", origins)?.map_or(any_origin, AllowOrigin::list))
            .allow_methods(
                parsed::<Method>("methods", methods)?.map_or(AllowMethods::mirror_request(), AllowMethods::list),
            )
            .allow_headers(
                parsed::<HeaderName>("headers", headers)?.map_or(AllowHeaders::mirror_request(), AllowHeaders::list),
            )
            .expose_headers(["x-request-id", "x-tokenmill-ignored-fields", "retry-after"].map(HeaderName::from_static));
        Ok(Self(layer.allow_credentials(allows_credentials)))
    }
}

impl Listening {
    /// Serves until SIGINT, or until SIGTERM and the end of the open requests. Fails if the engine does.
    pub fn serve(self, engine: Engine, settings: Settings) -> io::Result<()> {
        // Each stream takes a descriptor, and the usual soft limit is 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).ok();
        let (app, runtime) = (Arc::new(App::new(engine, settings)), app::runtime()?);
        let outcome = runtime.block_on(self.run(app));
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    }

    async fn run(self, app: Arc<App>) -> io::Result<()> {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        self.listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(self.listener)?;
        // Listening again replaces the short backlog of the standard library.
        rustix::net::listen(&listener, 4096).ok();
        tracing::info!(
            "serving at {}://{}/v1",
            if self.tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );
        let (mut router, connections) = (routes::router(app.clone()), GracefulShutdown::new());
        if let Some(Cors(layer)) = self.cors {
            router = router.layer(layer);
        }
        let accept = async {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => {
                        tokio::spawn(connect(
                            stream,
                            self.tls.clone(),
                            router.clone(),
                            app.settings.client_timeout,
                            connections.watcher(),
                        ));
                    }
                    Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(cause) => {
                        tracing::warn!("cannot accept a connection ({cause}); raise `ulimit -n`");
                        sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        };
        // It goes on answering while it drains, so that probes and routers learn to go elsewhere.
        let drain = async {
            terminate.recv().await;
            tracing::info!("finishing {} open requests; another signal ends the server at once", app.open_requests());
            tokio::select! {
                drained = timeout(self.drain_timeout, app.drain()) => drained.is_ok(),
                _ = terminate.recv() => false,
            }
        };
        let (has_failed, are_replies_ending) = tokio::select! {
            () = accept => (false, false),
            () = app.engine_stopped.notified() => (true, true),
            _ = interrupt.recv() => (false, false),
            is_drained = drain => (false, is_drained),
        };
        drop(listener);
        if are_replies_ending {
            timeout(Duration::from_secs(2), connections.shutdown()).await.ok();
        }
        if has_failed { Err(io::Error::other("the engine stopped")) } else { Ok(()) }
    }
}

async fn connect(stream: TcpStream, tls: Option<Tls>, router: Router, patience: Duration, watcher: Watcher) {
    stream.set_nodelay(true).ok();
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(patience));
    match tls {
        None => answer(Box::pin(stream), router, patience, watcher).await,
        Some(Tls(acceptor)) => {
            if let Ok(Ok(stream)) = timeout(patience, acceptor.accept(Box::pin(stream))).await {
                answer(stream, router, patience, watcher).await;
            }
        }
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    patience: Duration,
    watcher: Watcher,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(BUFFER_BYTES);
    // A client that goes away is no fault of the server's.
    watcher.watch(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))).await.ok();
}
