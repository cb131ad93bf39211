//! Mappings, which take real memory only as they are written, and the tensors that live in them.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use ops::{Bytes, Result, bail, error};

use crate::simd::LANES;

pub const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned bytes.
pub struct Mapping {
    map: MmapRaw,
    len: usize,
}

impl Mapping {
    pub fn new(len: usize) -> Result<Self> {
        let map = MmapOptions::new().len(len.max(1)).no_reserve_swap().map_anon().map_err(|cause| {
            error!("out-of-memory", "the system refused {} of memory ({cause}); check `ulimit -v`", Bytes(len as u64))
        })?;
        // Huge pages read a quarter faster. Where the system has none, small ones work too.
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            map.advise(memmap2::Advice::HugePage).ok();
        }
        Ok(Self { map: map.into(), len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pointer(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping has `len` bytes, and whoever writes through `pointer` excludes readers.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping has `len` bytes, and it is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.len) }
    }
}

/// A slice that the tasks of one parallel loop write to, each in its own places.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and the callers of `slice` keep their ranges apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No two slices that are alive together may overlap.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

pub struct Tensor {
    memory: Mapping,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Tensor {
    /// Rows start on cache lines, an odd number apart, so that a column does not crowd into one cache set.
    fn stride_for(columns: usize) -> usize {
        (columns.div_ceil(LANES) | 1) * LANES
    }

    pub(crate) fn bytes_for(rows: usize, columns: usize) -> usize {
        rows * Self::stride_for(columns) * size_of::<f32>()
    }

    pub(crate) fn new(max_rows: usize, max_columns: usize) -> Result<Self> {
        Ok(Self { memory: Mapping::new(Self::bytes_for(max_rows, max_columns))?, rows: 0, columns: 0 })
    }

    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        assert!(Self::bytes_for(rows, columns) <= self.memory.len(), "a tensor is smaller than its use");
        (self.rows, self.columns) = (rows, columns);
    }

    pub(crate) fn stride(&self) -> usize {
        Self::stride_for(self.columns)
    }

    pub(crate) fn disjoint(&mut self) -> Disjoint<'_, f32> {
        Disjoint::new(bytemuck::cast_slice_mut(self.memory.bytes_mut()))
    }

    /// Sets the shape and the values, row after row.
    pub fn fill(&mut self, columns: usize, values: &[f32]) {
        self.reshape(values.len() / columns, columns);
        values.chunks(columns).enumerate().for_each(|(row, values)| self.row_mut(row).copy_from_slice(values));
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(self.memory.bytes())[row * self.stride()..][..self.columns]
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let start = row * self.stride();
        &mut bytemuck::cast_slice_mut(self.memory.bytes_mut())[start..][..self.columns]
    }
}

/// One mapping for all of a rank's packed weights, handed out in the order in which they load.
pub struct Arena {
    memory: Arc<Mapping>,
    used: usize,
}

/// One weight's bytes in an [`Arena`].
pub struct Blob {
    memory: Arc<Mapping>,
    range: Range<usize>,
}

impl Arena {
    pub fn new(bytes: u64) -> Result<Self> {
        Ok(Self { memory: Arc::new(Mapping::new(bytes as usize)?), used: 0 })
    }

    pub(crate) fn take(&mut self, len: usize, pack: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Blob> {
        let range = self.used..self.used + len;
        if range.end > self.memory.len() {
            bail!("internal", "the weights take more memory than their plan; please report this");
        }
        self.used = range.end;
        // SAFETY: in bounds, and no earlier blob covers these bytes.
        pack(unsafe { std::slice::from_raw_parts_mut(self.memory.pointer().add(range.start), len) })?;
        Ok(Blob { memory: self.memory.clone(), range })
    }
}

impl Blob {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: in bounds, and never written after `Arena::take` returned.
        unsafe { std::slice::from_raw_parts(self.memory.pointer().add(self.range.start), self.range.len()) }
    }
}
