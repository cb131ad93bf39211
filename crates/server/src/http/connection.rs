//! Serves one connection, and ends it without cutting a response short.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use budget::Lease;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tower::ServiceExt;

use super::metered::{ConnectionState, MeteredStream};
use super::socket::Stream;
use super::tls::Tls;
use crate::app::AppState;

/// For a request's headers, and for a response that waits for a slow reader.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// How long a server that is shutting down waits for a connection's first request, and for a
/// response that has not begun.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

pub struct Connection {
    pub app: Arc<AppState>,
    pub router: Router,
    /// Turns true when the last request has run. The server then waits until this is dropped.
    pub closing: Option<watch::Receiver<bool>>,
}

impl Connection {
    pub(super) async fn serve(
        mut self,
        mut stream: Box<dyn Stream>,
        tls: Option<Tls>,
        memory: Lease,
    ) {
        let client_timeout = self.app.settings.client_timeout;
        let state = ConnectionState::default();
        let metered = MeteredStream::new(&mut stream, memory, &state);
        let mut timed = Box::pin(TimeoutWriter::new(metered));
        timed.as_mut().set_timeout_pinned(Some(client_timeout));
        let is_clean = match tls {
            None => self.serve_http(timed, &state).await,
            Some(Tls(acceptor)) => {
                let gives_up = async {
                    self.until_closing().await;
                    sleep(SHUTDOWN_GRACE).await;
                };
                let handshake = tokio::select! {
                    handshake = timeout(client_timeout, acceptor.accept(timed)) => handshake,
                    () = gives_up => return,
                };
                let Ok(Ok(encrypted)) = handshake else {
                    return;
                };
                self.serve_http(encrypted, &state).await
            }
        };
        if is_clean && self.app.is_draining() {
            linger(stream, client_timeout).await;
        }
    }

    async fn until_closing(&mut self) {
        match &mut self.closing {
            Some(closing) => drop(closing.wait_for(|&is_closing| is_closing).await),
            None => std::future::pending().await,
        }
    }

    /// Returns whether the connection ended cleanly. A client that disconnects is not logged.
    async fn serve_http(
        &mut self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        state: &ConnectionState,
    ) -> bool {
        let router = self.router.clone();
        let has_response = &AtomicBool::new(false);
        let request_began = &Notify::new();
        let pool = &self.app.memory.clone();
        let service = service_fn(move |request| {
            request_began.notify_one();
            has_response.store(false, Ordering::Relaxed);
            state.is_in_request.store(true, Ordering::Relaxed);
            let response = router.clone().oneshot(request);
            async move {
                let Ok(mut response) = response.await;
                has_response.store(true, Ordering::Relaxed);
                state.is_in_request.store(false, Ordering::Relaxed);
                // An idle connection would keep its large buffer from the requests that need the
                // memory.
                if state.has_grown.load(Ordering::Relaxed) && pool.used() > pool.capacity() / 3 {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .max_buf_size(MAX_BUFFER_BYTES);
        builder.header_read_timeout(self.app.settings.client_timeout);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        // hyper closes a connection whose first request it has not read yet. Clients retry only on
        // a connection that they have used before, so that request would be lost.
        let may_close = async {
            self.until_closing().await;
            timeout(SHUTDOWN_GRACE, request_began.notified()).await.ok();
        };
        tokio::select! {
            outcome = &mut connection => return outcome.is_ok(),
            () = may_close => connection.as_mut().graceful_shutdown(),
        }
        match timeout(SHUTDOWN_GRACE, &mut connection).await {
            Ok(outcome) => outcome.is_ok(),
            // A request that is still arriving would only be rejected.
            Err(_) => has_response.load(Ordering::Relaxed) && connection.await.is_ok(),
        }
    }
}

/// Waits until the client has what the kernel still holds, since a container's network ends with
/// its process.
async fn linger(stream: Box<dyn Stream>, client_timeout: Duration) {
    set_socket_linger(&stream, Some(client_timeout)).ok();
    tokio::task::spawn_blocking(move || drop(stream)).await.ok();
}
