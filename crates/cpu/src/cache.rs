//! The paged KV cache, whose blocks hold recurrent states too.

use ops::{CacheSpec, Entries, Pages, Result, Slice};

use crate::Level;
use crate::mapping::Mapping;

pub struct CpuCache {
    pub(crate) spec: CacheSpec,
    pub(crate) level: Level,
    memory: Mapping,
}

impl CpuCache {
    pub(crate) fn new(spec: &CacheSpec, blocks: usize, level: Level) -> Result<Self> {
        let memory = Mapping::new(blocks * spec.block_bytes)?;
        Ok(Self {
            spec: spec.clone(),
            level,
            memory,
        })
    }

    pub(crate) fn block(&self, block: u32) -> &[u8] {
        let len = self.spec.block_bytes;
        &self.memory.bytes()[block as usize * len..][..len]
    }

    pub(crate) fn block_mut(&mut self, block: u32) -> &mut [u8] {
        let len = self.spec.block_bytes;
        &mut self.memory.bytes_mut()[block as usize * len..][..len]
    }

    #[inline]
    fn address(&self, block: u32, offset: usize, bytes: usize) -> *mut u8 {
        let start = block as usize * self.spec.block_bytes + offset;
        assert!(offset + bytes <= self.spec.block_bytes && start + bytes <= self.memory.len());
        self.memory.pointer().wrapping_add(start)
    }

    /// `head` counts from this rank's first.
    #[inline]
    pub(crate) fn page(&self, block: u32, pages: &Pages, head: usize) -> *mut u8 {
        self.address(
            block,
            pages.offset + head * pages.page_bytes,
            pages.page_bytes,
        )
    }

    /// One head's part of a recurrent state. `head` counts from this rank's first.
    #[inline]
    pub(crate) fn cell(&self, state: &[u32], layer: usize, head: usize) -> *mut u8 {
        let cells = self.spec.cells(layer);
        let index = cells.first + head;
        self.address(
            state[index / cells.per_block],
            cells.offset + index % cells.per_block * cells.stride,
            cells.stride,
        )
    }

    /// Where one of a sequence's entries begins.
    #[inline]
    pub(crate) fn entry(&self, entries: &Entries, slice: &Slice, index: usize) -> *mut u8 {
        let (block, offset) = entries.locate(index);
        self.address(
            slice.block_tables[entries.group][block],
            offset,
            entries.spec.entry_bytes(),
        )
    }
}
