//! Writes a server's log from a thread of its own, so that a pipe that nobody reads holds up no
//! request.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Past this, the oldest lines are dropped: the newest say why a server ended.
const MAX_BYTES: usize = 1 << 20;
/// How long the process's end waits for one line to be read.
const PATIENCE: Duration = Duration::from_secs(2);

struct Queue {
    has_writer: bool,
    lines: VecDeque<Vec<u8>>,
    /// Of those lines, and of the one that is being written.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    has_writer: false,
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
});
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Standard error. Each write is one line.
pub struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = lock();
        if !queue.has_writer {
            drop(queue);
            return io::stderr().write_all(line).map(|()| line.len());
        }
        queue.bytes += line.len();
        while queue.bytes > MAX_BYTES
            && let Some(oldest) = queue.lines.pop_front()
        {
            queue.bytes -= oldest.len();
            queue.dropped += 1;
        }
        queue.lines.push_back(line.into());
        CHANGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// From here on lines are queued. Other commands write theirs at once, in order with their output.
pub fn never_block() -> io::Result<()> {
    let mut queue = lock();
    if !queue.has_writer {
        std::thread::Builder::new()
            .name("log".into())
            .spawn(write_lines)?;
        queue.has_writer = true;
        // The default hook writes to standard error itself.
        std::panic::set_hook(Box::new(|panic| match Backtrace::capture() {
            trace if trace.status() == BacktraceStatus::Captured => {
                tracing::error!("{panic}\n{trace}")
            }
            _ => tracing::error!("{panic}"),
        }));
    }
    Ok(())
}

fn write_lines() {
    loop {
        let mut queue = CHANGED
            .wait_while(lock(), |queue| queue.lines.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let line = queue.lines.pop_front().unwrap_or_default();
        // Once the reader has caught up, so that the warning itself displaces nothing.
        let dropped = if queue.lines.is_empty() {
            std::mem::take(&mut queue.dropped)
        } else {
            0
        };
        drop(queue);
        // A closed log is no reason to stop serving.
        io::stderr().write_all(&line).ok();
        if dropped > 0 {
            tracing::warn!(
                "{dropped} lines of the log were dropped, since standard error was not read in \
                 time"
            );
        }
        lock().bytes -= line.len();
        CHANGED.notify_all();
    }
}

/// Waits for the queued lines, for as long as they are being read.
pub struct FlushOnDrop;

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        let mut queue = lock();
        while queue.bytes > 0 {
            let (later, wait) = CHANGED
                .wait_timeout(queue, PATIENCE)
                .unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() {
                return;
            }
            queue = later;
        }
    }
}
