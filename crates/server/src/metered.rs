//! Charges a connection for the buffers that its client makes it grow.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use budget::{Budget, Lease};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A connection's task and its first buffers.
const IDLE_BYTES: usize = 16 << 10;
/// What TLS adds to that.
const TLS_BYTES: usize = 32 << 10;
/// Its buffer for reading grows to no more than this.
const MAX_READ_BYTES: usize = 128 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Metered<S> {
    stream: S,
    memory: Lease,
    idle_bytes: usize,
    read_since_reply: usize,
}

/// Waits for the memory of one more connection. Until then, clients wait in the kernel's backlog.
pub async fn reserve(connections: &Budget, has_tls: bool) -> Lease {
    let mut memory = connections.empty_lease();
    while memory.resize(IDLE_BYTES + if has_tls { TLS_BYTES } else { 0 }).is_err() {
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    memory
}

impl<S> Metered<S> {
    pub fn new(stream: S, memory: Lease) -> Self {
        Self { stream, idle_bytes: memory.bytes(), memory, read_since_reply: 0 }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.read_since_reply += buffer.filled().len() - before;
        // A buffer doubles as it grows, and is kept for the next request.
        let bytes = self.memory.bytes().max(self.idle_bytes + MAX_READ_BYTES.min(2 * self.read_since_reply));
        Poll::Ready(self.memory.resize(bytes).map_err(io::Error::other))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.read_since_reply = 0;
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
