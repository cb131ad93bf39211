//! Serves one connection, and ends it without cutting a reply short.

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
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tower::ServiceExt;

use crate::metered::{Metered, Phase};
use crate::{App, Tls};

/// The most bytes of a request's head, and of a reply that waits for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;
/// How long a server that is ending waits for a reply that has not begun.
pub const GRACE: Duration = Duration::from_secs(2);

pub struct Connection {
    pub app: Arc<App>,
    pub router: Router,
    /// Turns true when the last request has run. The server then waits until this is dropped.
    pub closing: Option<watch::Receiver<bool>>,
}

impl Connection {
    pub async fn serve(mut self, mut stream: TcpStream, tls: Option<Tls>, memory: Lease) {
        stream.set_nodelay(true).ok();
        let patience = self.app.settings.client_timeout;
        let phase = Phase::default();
        let mut timed = Box::pin(TimeoutWriter::new(Metered::new(
            &mut stream,
            memory,
            &phase,
        )));
        timed.as_mut().set_timeout_pinned(Some(patience));
        let is_whole = match tls {
            None => self.answer(timed, &phase).await,
            Some(Tls(acceptor)) => {
                let handshake = tokio::select! {
                    handshake = timeout(patience, acceptor.accept(timed)) => handshake,
                    () = self.until_closing() => return,
                };
                let Ok(Ok(encrypted)) = handshake else {
                    return;
                };
                self.answer(encrypted, &phase).await
            }
        };
        if is_whole && self.app.is_draining() {
            linger(stream, patience).await;
        }
    }

    async fn until_closing(&mut self) {
        match &mut self.closing {
            Some(closing) => drop(closing.wait_for(|&is_closing| is_closing).await),
            None => std::future::pending().await,
        }
    }

    /// Gives whether it ended in good order. A client that goes away is no fault of the server's.
    async fn answer(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin, phase: &Phase) -> bool {
        let router = self.router.clone();
        let has_reply = &AtomicBool::new(false);
        let pool = &self.app.memory.clone();
        let service = service_fn(move |request| {
            has_reply.store(false, Ordering::Relaxed);
            phase.is_in_request.store(true, Ordering::Relaxed);
            let reply = router.clone().oneshot(request);
            async move {
                let Ok(mut response) = reply.await;
                has_reply.store(true, Ordering::Relaxed);
                phase.is_in_request.store(false, Ordering::Relaxed);
                // An idle connection would keep its large buffer from the requests that need the
                // memory.
                if phase.has_grown.load(Ordering::Relaxed) && pool.used() > pool.capacity() / 3 {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).max_buf_size(BUFFER_BYTES);
        builder.header_read_timeout(self.app.settings.client_timeout);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = &mut connection => return outcome.is_ok(),
            () = self.until_closing() => connection.as_mut().graceful_shutdown(),
        }
        match timeout(GRACE, &mut connection).await {
            Ok(outcome) => outcome.is_ok(),
            // A request that is still arriving would only be refused.
            Err(_) => has_reply.load(Ordering::Relaxed) && connection.await.is_ok(),
        }
    }
}

/// Waits until the client has what the kernel still holds, since a container's network ends with
/// its process.
async fn linger(stream: TcpStream, patience: Duration) {
    if let Ok(stream) = stream.into_std() {
        set_socket_linger(&stream, Some(patience)).ok();
        tokio::task::spawn_blocking(move || drop(stream)).await.ok();
    }
}
