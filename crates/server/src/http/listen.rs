//! Accepts connections until the server is told to stop, and then shuts down gracefully.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use budget::Budget;
use engine::Engine;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, SHUTDOWN_GRACE};
use super::cors::Cors;
use super::metered::reserve_connection;
use super::root_path;
use super::sites::Sites;
use super::socket::{AsyncListener, Listener};
use super::tls::Tls;
use crate::app::{self, AppState, Settings};
use crate::routes;

pub struct HttpServer {
    pub listener: Listener,
    pub tls: Option<Tls>,
    pub cors: Option<Cors>,
    pub sites: Sites,
    /// How long open requests may go on after SIGTERM.
    pub drain_timeout: Duration,
}

struct Acceptor {
    app: Arc<AppState>,
    listener: AsyncListener,
    router: Router,
    tls: Option<Tls>,
    /// Tells the connections to close. Each holds a receiver until it has.
    closing: watch::Sender<bool>,
}

impl HttpServer {
    /// Serves until SIGINT, or until SIGTERM and the end of the open requests. Fails if the engine
    /// does.
    pub fn serve(self, engine: Engine, settings: Settings) -> io::Result<()> {
        // Each stream takes a descriptor, and the usual soft limit is 1,024.
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = limit.maximum;
        setrlimit(Resource::Nofile, limit).ok();
        let app = Arc::new(AppState::new(engine, settings));
        let runtime = app::runtime()?;
        let outcome = runtime.block_on(self.run(app.clone()));
        runtime.shutdown_timeout(Duration::from_secs(1));
        // A task that is still running would keep the engine from being dropped.
        app.engine.flush_prefixes();
        outcome
    }

    async fn run(self, app: Arc<AppState>) -> io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let listener = self.listener.into_async()?;
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let root = &app.settings.root_path;
        let address = listener.describe(scheme, &format!("{root}/v1"))?;
        tracing::info!("serving at {address}");
        let mut router = root_path::mount(routes::router(app.clone()), root)
            .layer(Extension(Arc::new(self.sites)));
        if let Some(Cors(layer)) = self.cors {
            router = router.layer(layer);
        }
        let acceptor = Acceptor {
            app: app.clone(),
            listener,
            router,
            tls: self.tls,
            closing: watch::Sender::new(false),
        };
        // It goes on accepting while it drains, so that probes and routers learn to go elsewhere.
        let drain = async {
            terminate.recv().await;
            tracing::info!(
                "finishing {} open requests; another signal ends the server at once",
                app.num_open_requests()
            );
            let finish = async {
                app.drain().await;
                acceptor.close_connections().await;
            };
            tokio::select! {
                _ = timeout(self.drain_timeout, finish) => {}
                _ = terminate.recv() => {}
            }
        };
        tokio::select! {
            () = acceptor.accept_forever() => Ok(()),
            () = drain => Ok(()),
            _ = interrupt.recv() => Ok(()),
            () = app.engine_stopped.notified() => {
                timeout(SHUTDOWN_GRACE, acceptor.close_connections()).await.ok();
                Err(io::Error::other("the engine stopped"))
            }
        }
    }
}

impl Acceptor {
    async fn accept_forever(&self) {
        // Connections share one budget, so that they leave part of the pool to requests.
        let budget = Budget::new(&self.app.memory);
        loop {
            let memory = reserve_connection(&budget, self.tls.is_some()).await;
            match self.listener.accept().await {
                Ok(stream) => {
                    // Those that come during shutdown are only rejected, so nothing waits for them.
                    let is_closing = *self.closing.borrow();
                    let connection = Connection {
                        app: self.app.clone(),
                        router: self.router.clone(),
                        closing: (!is_closing).then(|| self.closing.subscribe()),
                    };
                    tokio::spawn(connection.serve(stream, self.tls.clone(), memory));
                }
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    tracing::warn!("cannot accept a connection ({cause}); raise `ulimit -n`");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn close_connections(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}
