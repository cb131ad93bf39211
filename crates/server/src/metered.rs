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
/// Its buffer for reading grows to no more than this.
const MAX_READ_BYTES: usize = 128 << 10;
/// That buffer does not grow for a read of this size.
const SMALL_READ_BYTES: usize = 4 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Metered<'a, S> {
    stream: S,
    memory: Lease,
    phase: &'a Phase,
    idle_bytes: usize,
    read_since_reply: usize,
    retry: Option<Pin<Box<Sleep>>>,
}

/// What a connection's stream and its service tell each other.
#[derive(Default)]
pub struct Phase {
    /// From the end of a request's head until its reply begins.
    pub is_in_request: AtomicBool,
    pub has_grown: AtomicBool,
}

/// Waits for the memory of one more connection. Until then, clients wait in the kernel's backlog.
pub async fn reserve(connections: &Budget, has_tls: bool) -> Lease {
    let mut memory = connections.empty_lease();
    while memory
        .resize(IDLE_BYTES + if has_tls { TLS_BYTES } else { 0 })
        .is_err()
    {
        sleep(RETRY_INTERVAL).await;
    }
    memory
}

impl<'a, S> Metered<'a, S> {
    pub fn new(stream: S, memory: Lease, phase: &'a Phase) -> Self {
        Self {
            stream,
            idle_bytes: memory.bytes(),
            memory,
            phase,
            read_since_reply: 0,
            retry: None,
        }
    }

    /// Charges for the buffer, which doubles as it grows and is kept for the next request.
    fn may_grow(&mut self) -> bool {
        let growth = MAX_READ_BYTES.min(2 * self.read_since_reply.saturating_sub(SMALL_READ_BYTES));
        let is_paid = self
            .memory
            .resize(self.memory.bytes().max(self.idle_bytes + growth))
            .is_ok();
        self.phase
            .has_grown
            .store(self.memory.bytes() > self.idle_bytes, Ordering::Relaxed);
        is_paid
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<'_, S> {
    /// While memory is short, a body is read in small pieces, and a long head, which is held whole,
    /// waits.
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        loop {
            if self.may_grow() {
                ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
                break;
            }
            if self.phase.is_in_request.load(Ordering::Relaxed) {
                let mut piece = ReadBuf::new(
                    buffer.initialize_unfilled_to(SMALL_READ_BYTES.min(buffer.remaining())),
                );
                ready!(Pin::new(&mut self.stream).poll_read(context, &mut piece))?;
                let len = piece.filled().len();
                buffer.advance(len);
                break;
            }
            ready!(
                self.retry
                    .get_or_insert_with(|| Box::pin(sleep(RETRY_INTERVAL)))
                    .as_mut()
                    .poll(context)
            );
            self.retry = None;
        }
        self.read_since_reply += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<'_, S> {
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
