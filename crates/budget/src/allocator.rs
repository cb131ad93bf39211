//! Makes glibc's allocator return freed memory to the system. Other allocators do so unasked.

#![allow(unsafe_code)]

/// Left alone, glibc raises its thresholds after each large allocation, until every thread keeps up
/// to 64 MiB.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and holds the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // Grow heaps in large steps, because each step takes the kernel's mmap_lock.
        libc::mallopt(libc::M_TOP_PAD, 1 << 20);
        // A thread that shares an arena with one of low priority waits for its lock until that one
        // runs again.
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
