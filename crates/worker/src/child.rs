//! The main loops of the zygote and of a worker.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use budget::Priority;
use rustix::process::{Pid, Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::Service;
use crate::ffi::{self, Fork};
use crate::wire::{self, UsageReport};

/// Its pages count as the worker's memory once they are used.
const STACK_BYTES: usize = 16 << 20;
const REPORT_INTERVAL: Duration = Duration::from_millis(5);
/// A worker that needs no more than this for each call keeps the engine's priority.
const CHEAP_CALL: Duration = Duration::from_millis(2);
/// When a worker's CPU time beyond that exceeds these, its priority is lowered.
const LOW_PRIORITY_AFTER: Duration = Duration::from_millis(10);
const LOWEST_PRIORITY_AFTER: Duration = Duration::from_millis(500);

/// Forks a worker for each socket that arrives on standard input. It returns in every process,
/// which must then exit.
pub fn run_zygote<S: Service>() -> io::Result<()> {
    let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    ffi::ignore_signals();
    // Input can overflow a worker's stack, which is no reason for a core dump.
    setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    )?;

    let service = S::new(wire::decode(&wire::read_frame(&parent)?)?);
    budget::trim();
    let memory = service.as_ref().map(|_| {
        MemoryGauge::open()
            .and_then(|gauge| gauge.read())
            .unwrap_or(0)
    });
    wire::write_frame(&parent, &wire::encode(&memory)?)?;
    let service = service.map_err(io::Error::other)?;
    loop {
        let socket = wire::receive_socket(&parent)?;
        // If the fork fails, the closed socket tells the parent.
        if let Ok(Fork::Child) = ffi::fork() {
            // The parent learns that the zygote has died only if no worker holds its socket.
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
            drop(parent);
            return run_worker(service, &socket);
        }
    }
}

/// The thread that runs the service. It takes encoded requests and returns encoded replies.
struct ServiceThread {
    id: Pid,
    requests: Sender<Vec<u8>>,
    replies: Receiver<Vec<u8>>,
}

impl ServiceThread {
    fn spawn<S: Service>(mut service: S) -> io::Result<Self> {
        let (requests, request_receiver) = mpsc::channel::<Vec<u8>>();
        let (reply_sender, replies) = mpsc::channel();
        let (id_sender, id_receiver) = mpsc::channel();
        let serve = move || -> io::Result<()> {
            id_sender
                .send(rustix::thread::gettid())
                .map_err(io::Error::other)?;
            for frame in request_receiver {
                let request = wire::decode(&frame)?;
                drop(frame);
                let reply = wire::encode(&service.handle(request))?;
                reply_sender.send(reply).map_err(io::Error::other)?;
            }
            // Freeing it would only copy the pages that it shares with the zygote.
            std::mem::forget(service);
            Ok(())
        };
        std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(serve)?;
        let id = id_receiver.recv().map_err(io::Error::other)?;
        Ok(Self {
            id,
            requests,
            replies,
        })
    }
}

/// The service has its own thread, so that this one can report usage and notice a closed socket.
fn run_worker<S: Service>(service: S, socket: &UnixStream) -> io::Result<()> {
    let gauge = MemoryGauge::open()?;
    let inherited = gauge.read()?;
    let ServiceThread {
        id: thread_id,
        requests,
        replies,
    } = ServiceThread::spawn(service)?;
    let is_lowered: bool = wire::decode(&wire::read_frame(socket)?)?;
    if is_lowered {
        Priority::Low.apply_to(thread_id);
    }
    wire::write_frame(socket, &[])?;

    let mut allowance = Duration::ZERO;
    loop {
        requests
            .send(wire::read_frame(socket)?)
            .map_err(io::Error::other)?;
        allowance += CHEAP_CALL;
        loop {
            let reply = match replies.recv_timeout(REPORT_INTERVAL) {
                Ok(reply) => Some(reply),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(io::Error::other("the work panicked"));
                }
            };
            let report = UsageReport {
                cpu_time: clock_gettime(ClockId::ProcessCPUTime)
                    .try_into()
                    .unwrap_or_default(),
                memory: gauge.read()?.saturating_sub(inherited),
                reply_bytes: reply.as_ref().map(Vec::len),
            };
            wire::write_frame(socket, &wire::encode(&report)?)?;
            let excess = report.cpu_time.saturating_sub(allowance);
            if excess > LOWEST_PRIORITY_AFTER {
                Priority::Lowest.apply_to(thread_id);
            } else if excess > LOW_PRIORITY_AFTER {
                Priority::Low.apply_to(thread_id);
            }
            if let Some(reply) = reply {
                wire::write_frame(socket, &reply)?;
                break;
            }
        }
    }
}

/// Reads this process's anonymous resident memory.
struct MemoryGauge(File);

impl MemoryGauge {
    fn open() -> io::Result<Self> {
        File::open("/proc/self/statm").map(Self)
    }

    fn read(&self) -> io::Result<usize> {
        let mut line = [0; 256];
        let len = self.0.read_at(&mut line, 0)?;
        let line = String::from_utf8_lossy(&line[..len]);
        let pages: Vec<usize> = line
            .split_whitespace()
            .filter_map(|field| field.parse().ok())
            .collect();
        let [_, resident, file_backed, ..] = pages[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(resident.saturating_sub(file_backed) * rustix::param::page_size())
    }
}
