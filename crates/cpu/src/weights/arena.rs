//! The arena that holds packed weights: fresh memory, a copy of an earlier packing, or a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use ops::{Result, bail};

use crate::lease::Lease;
use crate::mapping::Mapping;

/// One mapping for all of a rank's packed weights, handed out in the order in which they load.
pub struct Arena {
    memory: Arc<Mapping>,
    used: usize,
    /// Whether it already holds the weights, so that none is read or packed.
    is_packed: bool,
    lease: Option<Arc<Lease>>,
}

/// One weight's bytes in an [`Arena`].
pub struct ArenaSlice {
    memory: Arc<Mapping>,
    range: Range<usize>,
}

impl Arena {
    pub fn new(bytes: u64) -> Result<Self> {
        Ok(Self {
            memory: Arc::new(Mapping::new(bytes as usize)?),
            used: 0,
            is_packed: false,
            lease: None,
        })
    }

    /// `fill` writes the [`Self::bytes`] of an earlier arena with the same weights, and says
    /// whether it could.
    pub fn restore(bytes: u64, fill: impl FnOnce(&mut [u8]) -> bool) -> Option<Self> {
        let mut memory = Mapping::new(bytes as usize).ok()?;
        fill(memory.bytes_mut()).then(|| Self {
            memory: Arc::new(memory),
            used: 0,
            is_packed: true,
            lease: None,
        })
    }

    /// Keeps the weights in a file from `offset` on. If they are not there yet, its space is
    /// claimed and they are packed into it. Nobody else may write to the file or shorten it.
    pub fn in_file(file: &File, offset: u64, bytes: u64, is_packed: bool) -> io::Result<Self> {
        Ok(Self {
            memory: Arc::new(Mapping::of_file(file, offset, bytes as usize, !is_packed)?),
            used: 0,
            is_packed,
            lease: None,
        })
    }

    /// Maps the weights that a file has from `offset` on, if it can be leased. They then stay as
    /// they are, whatever is done to the file. Check them, and call [`Self::begin_use`].
    pub fn leased(file: &File, offset: u64, bytes: u64) -> io::Result<Self> {
        let arena = Self::in_file(file, offset, bytes, true)?;
        arena.memory.prefer_huge_pages();
        let lease = Lease::take(file.try_clone()?, offset, arena.memory.clone())?;
        Ok(Self {
            lease: Some(Arc::new(lease)),
            ..arena
        })
    }

    /// Reads part of a mapped file. Unlike a page fault, it survives a failing disk.
    pub fn page_in(&self, range: Range<usize>) -> io::Result<()> {
        self.memory.page_in(range)
    }

    /// Lets leased weights move into faster memory, if there is any.
    pub fn begin_use(&self) {
        if let Some(lease) = &self.lease {
            lease.begin_use();
        }
    }

    /// The same weights, for a replica. They must all have been packed.
    pub fn share(&self) -> Self {
        Self {
            memory: self.memory.clone(),
            used: 0,
            is_packed: true,
            lease: self.lease.clone(),
        }
    }

    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    pub fn bytes(&self) -> &[u8] {
        self.memory.bytes()
    }

    pub(crate) fn rewind(&mut self) {
        assert!(
            Arc::strong_count(&self.memory) == 1 && !self.is_packed,
            "the arena's weights are still in use"
        );
        // Packing relies on padding that is zero.
        // SAFETY: in bounds, and no slice is left to read these bytes.
        unsafe { self.memory.pointer().write_bytes(0, self.used) };
        self.used = 0;
    }

    pub(crate) fn take(
        &mut self,
        len: usize,
        pack: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<ArenaSlice> {
        let range = self.used..self.used + len;
        if range.end > self.memory.len() {
            bail!(
                "internal",
                "the weights take more memory than their plan; please report this"
            );
        }
        self.used = range.end;
        if !self.is_packed {
            // SAFETY: in bounds and writable, and no earlier slice covers these bytes.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(self.memory.pointer().add(range.start), len)
            };
            pack(bytes)?;
        }
        Ok(ArenaSlice {
            memory: self.memory.clone(),
            range,
        })
    }
}

impl ArenaSlice {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: in bounds, and never written after `Arena::take` returned.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.pointer().add(self.range.start),
                self.range.len(),
            )
        }
    }
}
