//! Keeps a mapped file as safe and as fast as a copy of it, without the wait for the copy.
//!
//! A read lease makes whoever would write or truncate the file wait. Meanwhile a thread moves the
//! mapping into the process's own memory, at the same addresses. It also does so, soon after the
//! start, if the file's pages would read more slowly than that memory.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::thread::JoinHandleExt;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use libc::c_int;

use crate::mapping::{HUGE_PAGE, Mapping};

/// Wakes the thread. Unlike SIGIO, which is the default, it does not end a process.
const SIGNAL: c_int = libc::SIGURG;
/// From Linux's `fcntl.h`. The libc crate has them for few targets.
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;
/// How long the first request has the cores to itself.
const PAUSE: Duration = Duration::from_secs(2);
/// Only the piece that is being moved is resident twice.
const MIN_PIECE_BYTES: usize = 4 * HUGE_PAGE;
/// Each piece counts against the system's limit on mappings.
const MAX_PIECES: usize = 4096;

pub struct Lease {
    keeper: Arc<Keeper>,
    thread: Option<JoinHandle<()>>,
}

struct Keeper {
    file: File,
    offset: u64,
    memory: Arc<Mapping>,
    is_in_use: AtomicBool,
    is_dropped: AtomicBool,
}

impl Lease {
    /// `memory` maps `file` from `offset` on. It fails if the file is another user's or is being
    /// written, or if its file system has no leases.
    pub fn take(file: File, offset: u64, memory: Arc<Mapping>) -> io::Result<Self> {
        let end = offset + memory.len() as u64;
        let keeper = Arc::new(Keeper {
            file,
            offset,
            memory,
            is_in_use: false.into(),
            is_dropped: false.into(),
        });
        keeper.fcntl(F_SETSIG, SIGNAL)?;
        keeper.fcntl(libc::F_SETLEASE, libc::F_RDLCK)?;
        let mut lease = Self {
            keeper: keeper.clone(),
            thread: None,
        };
        if keeper.file.metadata()?.len() < end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let builder = std::thread::Builder::new().name("weights".into());
        lease.thread = Some(builder.spawn(move || keeper.run())?);
        Ok(lease)
    }

    /// All pages have been read, so their size is known.
    pub fn begin_use(&self) {
        self.keeper.is_in_use.store(true, Ordering::SeqCst);
        self.wake();
    }

    fn wake(&self) {
        if let Some(thread) = &self.thread {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(thread.as_pthread_t() as _, SIGNAL) };
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.keeper.is_dropped.store(true, Ordering::SeqCst);
        self.wake();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
        self.keeper.release();
    }
}

impl Keeper {
    fn fcntl(&self, command: c_int, argument: c_int) -> io::Result<c_int> {
        // SAFETY: the descriptor is open, and this file's commands take an integer.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            value => Ok(value),
        }
    }

    fn release(&self) {
        self.fcntl(libc::F_SETLEASE, libc::F_UNLCK).ok();
    }

    fn is_dropped(&self) -> bool {
        self.is_dropped.load(Ordering::SeqCst)
    }

    fn has_waiting_writer(&self) -> bool {
        self.fcntl(libc::F_GETLEASE, 0).ok() != Some(libc::F_RDLCK)
    }

    fn run(&self) {
        let signal = Signal::receive_from(&self.file);
        let must_act = || self.is_dropped() || self.has_waiting_writer();
        signal.wait_until(None, || must_act() || self.is_in_use.load(Ordering::SeqCst));
        signal.wait_until(Some(PAUSE), must_act);
        if !must_act() && !self.would_be_faster_moved() {
            signal.wait_until(None, must_act);
        }
        for piece in self.pieces() {
            while !self.is_dropped() && self.move_piece(piece.clone()).is_err() {
                signal.wait_until(Some(PAUSE), || self.is_dropped());
            }
        }
        self.release();
    }

    /// Only some file systems cache a file in huge pages, and none on the reader's NUMA node.
    fn would_be_faster_moved(&self) -> bool {
        let has_huge_pages = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|modes| !modes.contains("[never]"));
        let smaps = fs::read_to_string("/proc/self/smaps").unwrap_or_default();
        let huge_bytes = bytes_in_huge_pages(&smaps, self.memory.pointer() as usize);
        // The two ends are never whole huge pages.
        let lacks_huge_pages = huge_bytes.unwrap_or(0) + 2 * HUGE_PAGE < self.memory.len() / 10 * 9;
        // The machine's nodes count, since a rank's threads may be pinned to one.
        let has_several_nodes = fs::exists("/sys/devices/system/node/node1").unwrap_or(false);
        has_huge_pages && lacks_huge_pages || has_several_nodes
    }

    /// Ranges of the mapping that meet only between huge pages.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.memory.len();
        let size = (len / MAX_PIECES).next_multiple_of(HUGE_PAGE);
        let size = size.max(MIN_PIECE_BYTES);
        let lead = self.memory.pointer() as usize % HUGE_PAGE;
        (0..lead + len)
            .step_by(size)
            .map(move |start| start.saturating_sub(lead)..len.min(start + size - lead))
    }

    fn move_piece(&self, piece: Range<usize>) -> io::Result<()> {
        let target = self.memory.pointer().wrapping_add(piece.start);
        // SAFETY: it takes an integer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let len = piece.len().next_multiple_of(page);
        let copy = map_aligned_with(target as usize, len)?;
        // SAFETY: the copy is this function's own, and is no shorter.
        let bytes = unsafe { std::slice::from_raw_parts_mut(copy, piece.len()) };
        let read = self
            .file
            .read_exact_at(bytes, self.offset + piece.start as u64);
        let result = read.and_then(|()| {
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the target is within the mapping, and gets the bytes that it already has. A
            // thread that reads it meanwhile waits in a page fault.
            match unsafe { libc::mremap(copy.cast(), len, len, flags, target) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        });
        if result.is_err() {
            // SAFETY: the copy has not moved, and is no longer used.
            unsafe { libc::munmap(copy.cast(), len) };
        }
        result
    }
}

/// New memory at the same place in a huge page as `address`, so that moving it splits none.
fn map_aligned_with(address: usize, len: usize) -> io::Result<*mut u8> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: it makes a new mapping, and trims and advises only that.
    unsafe {
        let padded = libc::mmap(null_mut(), len + HUGE_PAGE, protection, flags, -1, 0);
        if padded == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let head = address.wrapping_sub(padded as usize) % HUGE_PAGE;
        let start = padded.byte_add(head);
        if head > 0 {
            libc::munmap(padded, head);
        }
        libc::munmap(start.byte_add(len), HUGE_PAGE - head);
        libc::madvise(start, len, libc::MADV_HUGEPAGE);
        Ok(start.cast())
    }
}

/// Of the file mapping that starts at `address`.
fn bytes_in_huge_pages(smaps: &str, address: usize) -> Option<usize> {
    let heading = format!("{address:x}-");
    let mut lines = smaps.lines().skip_while(|line| !line.starts_with(&heading));
    let value = lines.find_map(|line| line.strip_prefix("FilePmdMapped:"))?;
    let kibibytes: usize = value.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

/// [`SIGNAL`], blocked in this thread so that none is lost between two waits.
struct Signal(libc::sigset_t);

impl Signal {
    fn receive_from(file: &File) -> Self {
        // SAFETY: a signal set may be all zeros, and the calls use only these locals. The owner is
        // laid out as `struct f_owner_ex`.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, SIGNAL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, null_mut());
            let owner = [F_OWNER_TID, libc::syscall(libc::SYS_gettid) as c_int];
            libc::fcntl(file.as_raw_fd(), F_SETOWN_EX, owner.as_ptr());
            Self(set)
        }
    }

    fn wait_until(&self, limit: Option<Duration>, is_done: impl Fn() -> bool) {
        let start = Instant::now();
        while !is_done() {
            let Some(left) = limit.map(|limit| limit.saturating_sub(start.elapsed())) else {
                // SAFETY: the set is valid, and the details are not asked for.
                unsafe { libc::sigwaitinfo(&self.0, null_mut()) };
                continue;
            };
            if left.is_zero() {
                return;
            }
            let timeout = libc::timespec {
                tv_sec: left.as_secs() as _,
                tv_nsec: left.subsec_nanos().into(),
            };
            // SAFETY: as above, and the timeout is valid.
            unsafe { libc::sigtimedwait(&self.0, null_mut(), &timeout) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_bytes_outlast_whatever_is_done_to_their_file() {
        const OFFSET: usize = 1 << 16;
        let mut bytes = vec![0; OFFSET + 2 * MIN_PIECE_BYTES + 12345];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        let path = std::env::temp_dir().join(format!("tokenmill-lease-{}", std::process::id()));
        let mut writer = File::create(&path).unwrap();
        writer.write_all(&bytes).unwrap();
        let file = File::open(&path).unwrap();
        let mapping = Mapping::of_file(&file, OFFSET as u64, bytes.len() - OFFSET, false);
        let memory = Arc::new(mapping.unwrap());
        let take = || Lease::take(file.try_clone().unwrap(), OFFSET as u64, memory.clone());
        assert!(take().is_err(), "it is still being written");
        drop(writer);
        // Some file systems have no leases.
        if let Ok(_lease) = take() {
            File::create(&path).unwrap();
            assert!(memory.bytes() == &bytes[OFFSET..]);
            assert!(take().is_err(), "it is too short");
        }
        fs::remove_file(path).unwrap();
    }

    #[test]
    fn huge_pages_are_read_from_the_right_mapping() {
        let smaps = "7f00-7f80 r--s 0 /a\nFilePmdMapped:     0 kB\n\
                     7f80-8000 r--s 0 /b\nRss: 8192 kB\nFilePmdMapped:  4096 kB\n";
        let found = [0x7f00, 0x7f80, 0x8000].map(|address| bytes_in_huge_pages(smaps, address));
        assert_eq!(found, [Some(0), Some(4 << 20), None]);
    }
}
