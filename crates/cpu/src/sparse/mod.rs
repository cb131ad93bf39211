//! What comes before sparse attention: writing an indexer's keys or compressed KV, and selecting
//! among them.

mod compressor;
mod indexer;

pub use compressor::compress;
pub use indexer::select_keys;
use ops::{Entries, Slice};

use crate::cache::CpuCache;
use crate::simd::{LANES, Simd};

/// Fills `values`, which is whole vectors, from one of a sequence's float16 entries.
#[inline(always)]
pub fn read_entry<S: Simd>(
    s: S,
    cache: &CpuCache,
    entries: &Entries,
    slice: &Slice,
    index: usize,
    values: &mut [f32],
) {
    let start = cache.entry(entries, slice, index).cast::<[u16; LANES]>();
    let len = entries.spec.entry_bytes() / size_of::<[u16; LANES]>();
    // SAFETY: the entry is in bounds and aligned. Only `compress` writes entries, and it borrows the
    // cache mutably.
    let halves = unsafe { std::slice::from_raw_parts(start, len) };
    for (values, &halves) in values.as_chunks_mut().0.iter_mut().zip(halves) {
        *values = s.lanes(s.widen_f16(halves));
    }
}
