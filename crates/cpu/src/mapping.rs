//! Memory mappings, which take physical memory only as they are written.

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};
use ops::{Bytes, Result, error};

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
        let mapping = Self {
            map: map.into(),
            len,
        };
        mapping.prefer_huge_pages();
        Ok(mapping)
    }

    /// Huge pages read a quarter faster. Where the system has none, small ones work too.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if self.len >= HUGE_PAGE {
            self.map.advise(memmap2::Advice::HugePage).ok();
        }
    }

    /// Reads a file's pages, and gives an error where touching them would end the process.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn page_in(&self, range: Range<usize>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Err(cause) = self.map.advise_range(memmap2::Advice::PopulateRead, range.start, range.len())
            // Linux before 5.14 does not know this advice.
            && cause.kind() != io::ErrorKind::InvalidInput
        {
            return Err(cause);
        }
        Ok(())
    }

    /// Part of a file, whose pages the system may drop and read again.
    pub fn of_file(file: &File, offset: u64, len: usize, writable: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        if !writable {
            return Ok(Self {
                map: options.map_raw_read_only(file)?,
                len,
            });
        }
        #[cfg(target_os = "linux")]
        reserve_disk_space(file, offset + len as u64)?;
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

/// A write to a page that the disk has no room for would end the process.
#[cfg(target_os = "linux")]
fn reserve_disk_space(file: &File, len: u64) -> io::Result<()> {
    use std::os::fd::AsRawFd;

    // SAFETY: the descriptor is open, and the call touches no memory.
    let status = unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, len as i64) };
    match status {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}
