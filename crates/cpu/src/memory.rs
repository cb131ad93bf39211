//! Mappings, which take real memory only as they are written, and the tensors that live in them.

use std::marker::PhantomData;

use memmap2::{MmapOptions, MmapRaw};
use ops::{Bytes, Result, error};

use crate::simd::LANES;

pub const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned bytes.
pub struct Mapping {
    map: MmapRaw,
    len: usize,
}

impl Mapping {
    pub fn new(len: usize) -> Result<Self> {
        let map = MmapOptions::new()
            .len(len.max(1))
            .no_reserve_swap()
            .map_anon()
            .map_err(|cause| {
                error!(
                    "out-of-memory",
                    "the system refused {} of memory ({cause}); check `ulimit -v`",
                    Bytes(len as u64)
                )
            })?;
        // Huge pages read a quarter faster. Where the system has none, small ones work too.
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            map.advise(memmap2::Advice::HugePage).ok();
        }
        Ok(Self {
            map: map.into(),
            len,
        })
    }

    /// Part of a file, whose pages the system may drop and read again.
    pub fn of_file(
        file: &std::fs::File,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> std::io::Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        if !writable {
            return Ok(Self {
                map: options.map_raw_read_only(file)?,
                len,
            });
        }
        // A write to a page that the disk has no room for would end the process, so claim the room
        // first.
        #[cfg(target_os = "linux")]
        // SAFETY: the descriptor is open, and the call touches no memory.
        match unsafe {
            libc::posix_fallocate(
                std::os::fd::AsRawFd::as_raw_fd(file),
                0,
                offset as i64 + len as i64,
            )
        } {
            0 => {}
            code => return Err(std::io::Error::from_raw_os_error(code)),
        }
        file.set_len(offset + len as u64)?;
        Ok(Self {
            map: options.map_raw(file)?,
            len,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pointer(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping has `len` bytes, and whoever writes through `pointer` excludes
        // readers.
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
        Self {
            start: slice.as_mut_ptr(),
            len: slice.len(),
            borrow: PhantomData,
        }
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

/// A tensor that the tasks of one parallel loop write to, each in its own places.
pub struct SharedRows<'a> {
    values: Disjoint<'a, f32>,
    pub stride: usize,
}

impl SharedRows<'_> {
    /// # Safety
    /// No two slices that are alive together may overlap.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, row: usize, column: usize, len: usize) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.values.slice(row * self.stride + column, len) }
    }
}

pub struct Tensor {
    memory: Mapping,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Tensor {
    /// Rows start on cache lines, an odd number apart, so that a column does not crowd into one
    /// cache set.
    fn stride_for(columns: usize) -> usize {
        (columns.div_ceil(LANES) | 1) * LANES
    }

    pub(crate) fn bytes_for(rows: usize, columns: usize) -> usize {
        rows * Self::stride_for(columns) * size_of::<f32>()
    }

    pub(crate) fn new(max_rows: usize, max_columns: usize) -> Result<Self> {
        Ok(Self {
            memory: Mapping::new(Self::bytes_for(max_rows, max_columns))?,
            rows: 0,
            columns: 0,
        })
    }

    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        assert!(
            Self::bytes_for(rows, columns) <= self.memory.len(),
            "a tensor is smaller than its use"
        );
        self.rows = rows;
        self.columns = columns;
    }

    /// How many rows of this width it can hold.
    pub(crate) fn room(&self, columns: usize) -> usize {
        self.memory.len() / Self::bytes_for(1, columns)
    }

    pub(crate) fn stride(&self) -> usize {
        Self::stride_for(self.columns)
    }

    pub(crate) fn shared_rows(&mut self) -> SharedRows<'_> {
        SharedRows {
            stride: self.stride(),
            values: Disjoint::new(bytemuck::cast_slice_mut(self.memory.bytes_mut())),
        }
    }

    /// Sets the shape and the values, row after row.
    pub fn fill(&mut self, columns: usize, values: &[f32]) {
        self.reshape(values.len() / columns, columns);
        values
            .chunks(columns)
            .enumerate()
            .for_each(|(row, values)| self.row_mut(row).copy_from_slice(values));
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
