//! Accepts connections until the server is told to stop, and then drains them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::http::{HeaderName, HeaderValue, Method};
use budget::Budget;
use engine::Engine;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use crate::connection::{Connection, GRACE};
use crate::{App, Settings, Sites, Tls, app, metered, routes};

pub struct Listening {
    pub listener: std::net::TcpListener,
    pub tls: Option<Tls>,
    pub cors: Option<Cors>,
    pub sites: Sites,
    /// How long open requests may go on after SIGTERM.
    pub drain_timeout: Duration,
}

pub struct Cors(CorsLayer);

impl Cors {
    /// In each list, `*` allows any.
    pub fn new(
        [origins, methods, headers]: [&[String]; 3],
        allows_credentials: bool,
    ) -> Result<Self, String> {
        fn parsed<T: std::str::FromStr>(
            flag: &str,
            list: &[String],
        ) -> Result<Option<Vec<T>>, String> {
            let parse = |item: &String| {
                item.trim_end_matches('/')
                    .parse()
                    .map_err(|_| format!("--allowed-{flag} cannot hold {item:?}"))
            };
            list.iter()
                .all(|item| item != "*")
                .then(|| list.iter().map(parse).collect())
                .transpose()
        }
        // Browsers take no wildcard together with credentials.
        let any_origin = if allows_credentials {
            AllowOrigin::mirror_request()
        } else {
            AllowOrigin::any()
        };
        let layer = CorsLayer::new()
            .allow_origin(
                parsed::<HeaderValue>("origins", origins)?.map_or(any_origin, AllowOrigin::list),
            )
            .allow_methods(
                parsed::<Method>("methods", methods)?
                    .map_or(AllowMethods::mirror_request(), AllowMethods::list),
            )
            .allow_headers(
                parsed::<HeaderName>("headers", headers)?
                    .map_or(AllowHeaders::mirror_request(), AllowHeaders::list),
            )
            .expose_headers(
                ["x-request-id", "x-tokenmill-ignored-fields", "retry-after"]
                    .map(HeaderName::from_static),
            );
        Ok(Self(layer.allow_credentials(allows_credentials)))
    }
}

impl Listening {
    /// Serves until SIGINT, or until SIGTERM and the end of the open requests. Fails if the engine
    /// does.
    pub fn serve(self, engine: Engine, settings: Settings) -> io::Result<()> {
        // Each stream takes a descriptor, and the usual soft limit is 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most,
                maximum: most,
            },
        )
        .ok();
        let app = Arc::new(App::new(engine, settings));
        let runtime = app::runtime()?;
        let outcome = runtime.block_on(self.run(app));
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    }

    async fn run(self, app: Arc<App>) -> io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        self.listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(self.listener)?;
        // Listening again replaces the short backlog of the standard library.
        rustix::net::listen(&listener, 4096).ok();
        tracing::info!(
            "serving at {}://{}/v1",
            if self.tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );
        let mut router = routes::router(app.clone()).layer(Extension(Arc::new(self.sites)));
        if let Some(Cors(layer)) = self.cors {
            router = router.layer(layer);
        }
        let closing = watch::Sender::new(false);
        let close_connections = async || {
            closing.send_replace(true);
            closing.closed().await;
        };
        let accept = async {
            // With one budget between them, they leave part of the pool to requests.
            let connections = Budget::new(&app.memory);
            loop {
                let memory = metered::reserve(&connections, self.tls.is_some()).await;
                match listener.accept().await {
                    Ok((stream, _)) => {
                        // Those that come later are only refused, so nothing waits for them.
                        let is_awaited = !*closing.borrow();
                        let closing = is_awaited.then(|| closing.subscribe());
                        let connection = Connection {
                            app: app.clone(),
                            router: router.clone(),
                            closing,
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
        };
        // It goes on answering while it drains, so that probes and routers learn to go elsewhere.
        let drain = async {
            terminate.recv().await;
            tracing::info!(
                "finishing {} open requests; another signal ends the server at once",
                app.open_requests()
            );
            let finish = async {
                app.drain().await;
                close_connections().await;
            };
            tokio::select! {
                _ = timeout(self.drain_timeout, finish) => {}
                _ = terminate.recv() => {}
            }
        };
        tokio::select! {
            () = accept => Ok(()),
            () = drain => Ok(()),
            _ = interrupt.recv() => Ok(()),
            () = app.engine_stopped.notified() => {
                timeout(GRACE, close_connections()).await.ok();
                Err(io::Error::other("the engine stopped"))
            }
        }
    }
}
