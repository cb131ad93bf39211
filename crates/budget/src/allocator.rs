//! Makes glibc's allocator return freed memory to the system, as other allocators do by default.

#![allow(unsafe_code)]

/// By default glibc raises its thresholds after each large allocation, until every thread keeps up
/// to 64 MiB.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and holds the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // Grow heaps in large steps, because each step takes the kernel's mmap_lock.
        libc::mallopt(libc::M_TOP_PAD, 1 << 20);
        // Avoids priority inversion: a low-priority thread can hold the lock of an arena that it
        // shares.
        libc::mallopt(libc::M_ARENA_MAX, 256);
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes an integer, and touches only free chunks, under the allocator's
    // locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
