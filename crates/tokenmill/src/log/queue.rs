//! Non-blocking logging for the server: a thread writes queued lines, so that a full pipe on
//! standard error blocks no request.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Past this, the oldest lines are dropped: the newest say why a server ended.
const MAX_BYTES: usize = 1 << 20;
/// At exit, how long to wait for the reader to take the next line.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

struct LogQueue {
    has_writer_thread: bool,
    lines: VecDeque<Vec<u8>>,
    /// The size of `lines`, plus that of the line being written.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<LogQueue> = Mutex::new(LogQueue {
    has_writer_thread: false,
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
});
static CHANGED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, LogQueue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes to standard error, through the queue once its thread runs. Each write is one line.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = lock();
        if !queue.has_writer_thread {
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

/// Queues all guard lines. Only `serve` calls this: the log of other commands stays in order with
/// their output.
pub fn start_writer_thread() -> io::Result<()> {
    let mut queue = lock();
    if !queue.has_writer_thread {
        std::thread::Builder::new()
            .name("log".into())
            .spawn(write_lines)?;
        queue.has_writer_thread = true;
        // The default hook writes to standard error itself.
        std::panic::set_hook(Box::new(|panic| {
            let trace = Backtrace::capture();
            if trace.status() == BacktraceStatus::Captured {
                tracing::error!("{panic}\n{trace}");
            } else {
                tracing::error!("{panic}");
            }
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
        // Warn only once the queue is empty, so that the warning cannot push out another line.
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
            let (guard, wait) = CHANGED
                .wait_timeout(queue, FLUSH_TIMEOUT)
                .unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() {
                return;
            }
            queue = guard;
        }
    }
}
