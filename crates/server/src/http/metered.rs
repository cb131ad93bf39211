//! Charges a connection for the buffers that its client makes it grow.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use budget::{Budget, Lease};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// A connection's task and its first buffers.
const IDLE_BYTES: usize = 16 << 10;
/// What TLS adds to that.
const TLS_BYTES: usize = 32 << 10;
/// The largest size of its read buffer.
const MAX_READ_BYTES: usize = 128 << 10;
/// That buffer does not grow for a read of this size.
const SMALL_READ_BYTES: usize = 4 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct MeteredStream<'a, S> {
    stream: S,
    memory: Lease,
    state: &'a ConnectionState,
    idle_bytes: usize,
    read_since_write: usize,
    retry: Option<Pin<Box<Sleep>>>,
}

/// What a connection's stream and its service tell each other.
#[derive(Default)]
pub struct ConnectionState {
    /// From the end of a request's headers until its response begins.
    pub is_in_request: AtomicBool,
    pub has_grown: AtomicBool,
}

/// Waits for the memory of one more connection. Until then, clients wait in the kernel's backlog.
pub async fn reserve_connection(connections: &Budget, has_tls: bool) -> Lease {
    let bytes = if has_tls {
        IDLE_BYTES + TLS_BYTES
    } else {
        IDLE_BYTES
    };
    let mut memory = connections.empty_lease();
    while memory.resize(bytes).is_err() {
        sleep(RETRY_INTERVAL).await;
    }
    memory
}

impl<'a, S> MeteredStream<'a, S> {
    pub fn new(stream: S, memory: Lease, state: &'a ConnectionState) -> Self {
        Self {
            stream,
            idle_bytes: memory.bytes(),
            memory,
            state,
            read_since_write: 0,
            retry: None,
        }
    }

    /// Charges for the buffer, which doubles as it grows and is kept for the next request.
    fn try_charge_growth(&mut self) -> bool {
        let growth = MAX_READ_BYTES.min(2 * self.read_since_write.saturating_sub(SMALL_READ_BYTES));
        let bytes = self.memory.bytes().max(self.idle_bytes + growth);
        let is_charged = self.memory.resize(bytes).is_ok();
        let has_grown = self.memory.bytes() > self.idle_bytes;
        self.state.has_grown.store(has_grown, Ordering::Relaxed);
        is_charged
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MeteredStream<'_, S> {
    /// While memory is short, a body is read in small chunks, and long headers, which are held
    /// whole, wait.
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        loop {
            if self.try_charge_growth() {
                ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
                break;
            }
            if self.state.is_in_request.load(Ordering::Relaxed) {
                let max_len = SMALL_READ_BYTES.min(buffer.remaining());
                let mut chunk = ReadBuf::new(buffer.initialize_unfilled_to(max_len));
                ready!(Pin::new(&mut self.stream).poll_read(context, &mut chunk))?;
                let len = chunk.filled().len();
                buffer.advance(len);
                break;
            }
            let retry = self
                .retry
                .get_or_insert_with(|| Box::pin(sleep(RETRY_INTERVAL)));
            ready!(retry.as_mut().poll(context));
            self.retry = None;
        }
        self.read_since_write += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MeteredStream<'_, S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.read_since_write = 0;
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
