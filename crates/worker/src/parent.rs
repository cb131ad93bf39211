//! The server's handles on a zygote and on its workers.

use std::ffi::OsString;
use std::io;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use budget::{Budget, Lease, Priority, SetAside};
use ops::{Bytes, Error, Result, bail, error};

use crate::wire::{self, UsageReport};
use crate::{SUBCOMMAND, Service};

/// The CPU time that a worker starts with, and the most that it can accumulate.
const CPU_LIMIT: Duration = Duration::from_secs(10);
/// The CPU time that each call adds, so that a long output can have a mask for every token.
const CPU_PER_CALL: Duration = Duration::from_millis(50);
/// Applies even if the budget is unlimited.
const MEMORY_LIMIT: usize = 2 << 30;
/// Page tables, kernel stacks and copies of the zygote's pages, which a worker cannot measure.
const OVERHEAD_BYTES: usize = 512 << 10;
/// A child that is silent for so long has been stopped from outside.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

static PROGRAM: OnceLock<Vec<OsString>> = OnceLock::new();

/// Starts zygotes. A process inherits its starter's priority, and a request's thread may have a low
/// one.
static LAUNCHER: LazyLock<Sender<Launch>> = LazyLock::new(|| {
    let (sender, launches) = mpsc::channel::<Launch>();
    let launch_all = move || {
        for Launch { mut command, child } in launches {
            child.send(command.spawn()).ok();
        }
    };
    std::thread::Builder::new()
        .name("launcher".into())
        .spawn(launch_all)
        .ok();
    sender
});

struct Launch {
    command: Command,
    child: Sender<io::Result<Child>>,
}

/// Names the command that runs this program again. Given [`SUBCOMMAND`] and a name, it must call
/// `run_zygote`.
pub fn set_program(words: Vec<OsString>) {
    PROGRAM.set(words).ok();
}

/// The process starts at the first fork, and restarts if it has died.
pub struct Zygote<S: Service> {
    setup: Box<dyn Fn() -> S::Setup + Send + Sync>,
    /// An estimate of what starting takes, in both processes together.
    setup_bytes: usize,
    process: Mutex<Option<ZygoteProcess>>,
}

struct ZygoteProcess {
    child: Child,
    socket: UnixStream,
    memory: Option<SetAside>,
}

/// Dropping it ends its process.
pub struct Worker<S: Service> {
    socket: UnixStream,
    budget: Budget,
    memory: Lease,
    /// As of its last report.
    cpu_time: Duration,
    cpu_time_left: Duration,
    service: PhantomData<fn(S)>,
}

fn cannot_start(cause: io::Error) -> Error {
    error!(
        "no-worker",
        "a worker process cannot start ({cause}); check the limits on processes and open files"
    )
}

fn died(_: io::Error) -> Error {
    error!("over-budget", "it ran out of stack or memory; simplify it")
}

impl<S: Service> Zygote<S> {
    pub fn new(setup_bytes: usize, setup: impl Fn() -> S::Setup + Send + Sync + 'static) -> Self {
        LazyLock::force(&LAUNCHER);
        Self {
            setup: Box::new(setup),
            setup_bytes,
            process: Mutex::new(None),
        }
    }

    /// A new worker, whose memory is charged to `budget`. It has the priority of the calling
    /// thread.
    pub fn fork(&self, budget: &Budget) -> Result<Worker<S>> {
        self.try_fork(budget).inspect_err(|error| {
            if error.code == "no-worker" {
                budget.note_no_worker();
            }
        })
    }

    fn try_fork(&self, budget: &Budget) -> Result<Worker<S>> {
        let memory = budget.lease(OVERHEAD_BYTES)?;
        let (socket, workers_end) = UnixStream::pair().map_err(cannot_start)?;
        socket
            .set_read_timeout(Some(READ_TIMEOUT))
            .map_err(cannot_start)?;
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        if process
            .as_ref()
            .is_none_or(|process| wire::send_socket(&process.socket, &workers_end).is_err())
        {
            *process = None;
            let started = process.insert(self.start(budget)?);
            wire::send_socket(&started.socket, &workers_end).map_err(cannot_start)?;
        }
        drop((process, workers_end));
        // The handshake tells a worker that failed to start from one that a request kills later.
        let handshake = wire::encode(&Priority::is_lowered())
            .and_then(|frame| wire::write_frame(&socket, &frame));
        handshake
            .and_then(|()| wire::read_frame(&socket))
            .map_err(cannot_start)?;
        Ok(Worker {
            socket,
            budget: budget.clone(),
            memory,
            cpu_time: Duration::ZERO,
            cpu_time_left: CPU_LIMIT,
            service: PhantomData,
        })
    }

    fn start(&self, budget: &Budget) -> Result<ZygoteProcess> {
        let mut memory = budget.set_aside(self.setup_bytes)?;
        let mut process = ZygoteProcess::spawn(S::NAME).map_err(cannot_start)?;
        let started = process.set_up(&(self.setup)()).map_err(cannot_start)?;
        let bytes = started.map_err(|message| Error::new("worker-refused", message))?;
        if let Some(memory) = &mut memory {
            memory.resize(bytes);
        }
        process.memory = memory;
        Ok(process)
    }
}

impl ZygoteProcess {
    fn spawn(service: &str) -> io::Result<Self> {
        let Some([program, arguments @ ..]) = PROGRAM.get().map(Vec::as_slice) else {
            return Err(io::Error::other(
                "this program has not said how to run itself",
            ));
        };
        let (socket, zygotes_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .args([SUBCOMMAND, service])
            .stdin(OwnedFd::from(zygotes_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // The terminal's signals are for the parent.
            .process_group(0);
        let (sender, launched) = mpsc::channel();
        LAUNCHER
            .send(Launch {
                command,
                child: sender,
            })
            .ok();
        let child = launched
            .recv()
            .map_err(|_| io::Error::other("no thread could be started"))??;
        Ok(Self {
            child,
            socket,
            memory: None,
        })
    }

    /// Returns the zygote's memory, or its service's error.
    fn set_up(
        &self,
        setup: &impl serde::Serialize,
    ) -> io::Result<std::result::Result<usize, String>> {
        wire::write_frame(&self.socket, &wire::encode(setup)?)?;
        wire::decode(&wire::read_frame(&self.socket)?)
    }
}

impl Drop for ZygoteProcess {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl<S: Service> Worker<S> {
    /// Waits for the reply. After an error the worker must be dropped.
    pub fn call(&mut self, request: &S::Request) -> Result<S::Reply> {
        self.cpu_time_left = CPU_LIMIT.min(self.cpu_time_left + CPU_PER_CALL);
        wire::encode(request)
            .and_then(|frame| wire::write_frame(&self.socket, &frame))
            .map_err(died)?;
        let reply_bytes = loop {
            let report = wire::read_frame(&self.socket)
                .and_then(|frame| wire::decode(&frame))
                .map_err(died)?;
            self.account_for(report)?;
            if let Some(bytes) = report.reply_bytes {
                break bytes;
            }
        };
        // Once as bytes, and once decoded.
        let _reply_memory = self.budget.lease(2 * reply_bytes)?;
        let reply: std::result::Result<S::Reply, String> = wire::read_frame(&self.socket)
            .and_then(|frame| wire::decode(&frame))
            .map_err(died)?;
        reply.map_err(|message| Error::new("worker-refused", message))
    }

    fn account_for(&mut self, report: UsageReport) -> Result<()> {
        self.budget.check_cancelled()?;
        if report.memory > MEMORY_LIMIT {
            bail!(
                "over-budget",
                "it takes over {} of memory; simplify it",
                Bytes(MEMORY_LIMIT as u64)
            );
        }
        self.memory.resize(OVERHEAD_BYTES + report.memory)?;
        let spent = report.cpu_time.saturating_sub(self.cpu_time);
        if spent > self.cpu_time_left {
            bail!(
                "over-budget",
                "it takes over {CPU_LIMIT:?} of CPU time; simplify it"
            );
        }
        self.cpu_time = report.cpu_time;
        self.cpu_time_left -= spent;
        Ok(())
    }
}
