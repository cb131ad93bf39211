//! What this machine offers the process.

use ops::{Result, error};
use sysinfo::System;

const MAX_THREADS: usize = 1024;

/// `TOKENMILL_THREADS`, or the cores that the affinity mask and the cgroup's quota allow.
pub fn threads() -> Result<usize> {
    match std::env::var("TOKENMILL_THREADS").ok().filter(|text| !text.is_empty()) {
        Some(text) => text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)).ok_or_else(|| {
            error!("bad-flag", "TOKENMILL_THREADS is {text:?}, but must be a number from 1 to {MAX_THREADS}")
        }),
        None => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
    }
}

/// Free memory, counting page cache that can be reclaimed.
pub fn available_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let in_cgroup = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_cgroup)
}
