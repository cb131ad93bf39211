//! The two calls of libc that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;

pub enum Fork {
    Parent,
    Child,
}

/// Fails in a process that has a second thread.
pub fn fork() -> io::Result<Fork> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other(
            "a process with several threads cannot fork",
        ));
    }
    // SAFETY: this is the only thread, so the child inherits no lock that is held and no value that
    // is half written.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(Fork::Child),
        _ => Ok(Fork::Parent),
    }
}

/// Workers must outlast a SIGTERM to the whole service, while the server drains. Ignoring SIGCHLD
/// has the kernel reap them.
pub fn ignore_signals() {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGCHLD] {
        // SAFETY: ignoring a signal installs no handler, so no code runs when it arrives.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
