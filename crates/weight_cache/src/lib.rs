//! An LRU cache on disk of packed weights and compiled kernels. The cache is only ever a speed-up:
//! whatever is wrong with an entry costs a rebuild.
//!
//! An entry is one file, named by its key. Its header holds [`MAGIC`], the key, the digest of the
//! weights and a label, and the weights follow. It is written under another name and renamed, and
//! its digest is checked on every use.

mod digest;
mod slot;
mod writer;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ops::{Result, error};
pub use slot::{Access, Slot};
pub use writer::Writer;

/// Ends in the version of this layout.
const MAGIC: &[u8; 16] = b"tokenmill-pack-3";
/// A multiple of every page size, so that the weights can be mapped.
const HEADER_BYTES: u64 = 1 << 16;
const HASH_OFFSET: usize = 48;
const LABEL_OFFSET: usize = 80;
const ENTRY_SUFFIX: &str = ".weights";
const TEMP_SUFFIX: &str = ".draft";

#[derive(Clone, Debug)]
pub struct WeightCache {
    pub folder: PathBuf,
    /// The least recently used entries are evicted to stay below this.
    pub limit: u64,
}

pub struct CacheEntry {
    pub label: String,
    pub bytes: u64,
    pub used: SystemTime,
    path: PathBuf,
}

struct Disk {
    free: u64,
    total: u64,
}

impl WeightCache {
    /// Under `TOKENMILL_CACHE_DIR`, or else the XDG cache.
    pub fn from_env() -> Option<Self> {
        let variable = |name| {
            std::env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let default_folder = || {
            let cache_home = variable("XDG_CACHE_HOME")
                .or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
            Some(cache_home.join("tokenmill"))
        };
        Some(Self {
            folder: variable("TOKENMILL_CACHE_DIR").or_else(default_folder)?,
            limit: 32 << 30,
        })
    }

    fn files(&self, suffix: &str) -> Vec<PathBuf> {
        let paths = self
            .folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        // Only names that this code gives, since the folder may hold the user's own files too.
        let is_ours = |name: &str| {
            name.len() >= 32
                && name.bytes().take(32).all(|digit| digit.is_ascii_hexdigit())
                && name.ends_with(suffix)
        };
        paths
            .filter(|path| {
                path.is_file()
                    && path
                        .file_name()
                        .and_then(|name| name.to_str())
                        .is_some_and(is_ours)
            })
            .collect()
    }

    /// Whether the first rank has an entry, which may yet prove damaged.
    pub fn has(&self, identity: &str) -> bool {
        self.slot(identity, String::new(), &[0], 0).path().is_file()
    }

    /// The most recently used first.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let describe = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            let header = File::open(&path)
                .and_then(|file| read_header(&file))
                .ok()
                .filter(|header| header.starts_with(MAGIC));
            let label = header.map(|header| {
                String::from_utf8_lossy(&header[LABEL_OFFSET..]).replace(char::is_control, "")
            });
            Some(CacheEntry {
                label: label.unwrap_or("(damaged, or from another version)".into()),
                bytes: metadata.len(),
                used: metadata.modified().ok()?,
                path,
            })
        };
        let mut entries: Vec<_> = self
            .files(ENTRY_SUFFIX)
            .into_iter()
            .filter_map(describe)
            .collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        entries
    }

    /// Deletes every entry, and returns their size.
    pub fn clear(&self) -> Result<u64> {
        self.remove_abandoned_temp_files(Duration::ZERO);
        let remove = |entry: CacheEntry| match fs::remove_file(&entry.path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(error!(
                "unwritable-cache",
                "cannot delete {}: {cause}",
                entry.path.display()
            )),
            _ => Ok(entry.bytes),
        };
        self.entries().into_iter().map(remove).sum()
    }

    /// A writer locks its temporary file just after creating it, and the lock ends with the writer.
    fn remove_abandoned_temp_files(&self, age: Duration) {
        let is_old = |file: &File| {
            file.metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().unwrap_or(age) >= age)
        };
        for path in self.files(TEMP_SUFFIX) {
            if File::open(&path).is_ok_and(|file| is_old(&file) && file.try_lock().is_ok()) {
                fs::remove_file(path).ok();
            }
        }
    }

    /// The folder's disk, if the folder can be written.
    fn disk(&self) -> Option<Disk> {
        let folder = std::path::absolute(&self.folder).ok()?;
        let existing = folder
            .ancestors()
            .find(|path| path.exists())
            .filter(|path| path.is_dir())?;
        rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).ok()?;
        let disk = rustix::fs::statvfs(existing).ok()?;
        Some(Disk {
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
            total: disk.f_blocks.saturating_mul(disk.f_frsize),
        })
    }

    /// Whether its disk could hold this much, once old entries and temporary files are gone.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        let sizes = [ENTRY_SUFFIX, TEMP_SUFFIX]
            .into_iter()
            .flat_map(|suffix| self.files(suffix))
            .filter_map(|path| path.metadata().ok());
        self.disk().is_some_and(|disk| {
            sizes.fold(disk.free, |free, file| free.saturating_add(file.len())) >= bytes
        })
    }
}

impl cuda::KernelCache for WeightCache {
    fn find(&self, identity: &str) -> Option<Vec<u8>> {
        let path = self.slot(identity, String::new(), &[0], 0).path();
        let bytes = path.metadata().ok()?.len().checked_sub(HEADER_BYTES)?;
        if bytes >= 1 << 30 {
            return None;
        }
        let slot = self.slot(identity, String::new(), &[bytes], 0);
        Some(slot.restore(Access::Copied, 1)?.bytes().into())
    }

    fn keep(&self, identity: &str, label: String, code: &[u8]) {
        // Compiling again takes a few seconds, which is worth no notice.
        self.slot(identity, label, &[code.len() as u64], 0)
            .write(code)
            .ok();
    }
}

fn read_header(file: &File) -> io::Result<[u8; 512]> {
    let mut header = [0; 512];
    file.read_exact_at(&mut header, 0).map(|()| header)
}
