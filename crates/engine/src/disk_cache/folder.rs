//! The folder of prefixes on disk: which files in it are ours, and their LRU eviction.
//!
//! There is no index, and a file's modification time is its last use. So any number of processes
//! may share the folder.

use std::fs::{self, DirBuilder, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ops::{Result, error};
use tempfile::NamedTempFile;

/// Within `--kv-cache-dir`, whose own permissions and files are the user's.
const SUBFOLDER: &str = "tokenmill-kv";
const ENTRY_SUFFIX: &str = ".kv";
const TEMP_SUFFIX: &str = ".partial";
/// A name starts with so many hex digits for the model, and so many for the entry.
const MODEL_DIGITS: usize = 16;
const ENTRY_DIGITS: usize = 48;
/// A temporary file that is older has lost its writer.
const MAX_TEMP_AGE: Duration = Duration::from_secs(600);
const DISK_BLOCK_BYTES: u64 = 4096;

pub struct Folder {
    pub path: PathBuf,
    /// The user that our files belong to.
    owner: u32,
}

/// One of our files.
pub struct Listed {
    pub path: PathBuf,
    pub bytes: u64,
    used: SystemTime,
}

/// What a file of this length counts for against the size limit.
pub fn size_on_disk(len: u64) -> u64 {
    len.next_multiple_of(DISK_BLOCK_BYTES)
}

fn stem(model: &blake3::Hash, entry: &blake3::Hash) -> String {
    let model = &model.to_hex()[..MODEL_DIGITS];
    format!("{model}{}", &entry.to_hex()[..ENTRY_DIGITS])
}

/// What follows the stem, in a name that has one.
fn after_stem(name: &str) -> Option<&str> {
    let (stem, rest) = name.split_at_checked(MODEL_DIGITS + ENTRY_DIGITS)?;
    let is_hex = stem.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_hex.then_some(rest)
}

fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Folder {
    /// Creates it if need be, and checks that it can be written.
    pub fn open(kv_cache_dir: &Path) -> Result<Self> {
        let open = || {
            let path = std::path::absolute(kv_cache_dir)?.join(SUBFOLDER);
            create_private_folder(&path)?;
            let owner = match tempfile::tempfile_in(&path) {
                Ok(probe) => probe.metadata()?.uid(),
                // That is no mistake in the flags, and the first save warns of it.
                Err(cause) if is_full(&cause) => path.metadata()?.uid(),
                Err(cause) => return Err(cause),
            };
            Ok(Self { path, owner })
        };
        open().map_err(|cause: io::Error| {
            error!(
                "unwritable-cache",
                "cannot keep prefixes in {} ({cause}); give --kv-cache-dir a folder that this \
                 user can write to",
                kv_cache_dir.display()
            )
        })
    }

    pub fn entry_path(&self, model: &blake3::Hash, entry: &blake3::Hash) -> PathBuf {
        self.path.join(stem(model, entry) + ENTRY_SUFFIX)
    }

    /// Only its owner can read it.
    pub fn temp_file(
        &self,
        model: &blake3::Hash,
        entry: &blake3::Hash,
    ) -> io::Result<NamedTempFile> {
        let stem = stem(model, entry) + ".";
        let mut builder = tempfile::Builder::new();
        builder.prefix(&stem).suffix(TEMP_SUFFIX);
        builder.tempfile_in(&self.path).or_else(|_| {
            // The folder may be deleted at any time.
            create_private_folder(&self.path)?;
            builder.tempfile_in(&self.path)
        })
    }

    /// Whether a file with one of our names may be read and deleted. Another user's could hold
    /// anything.
    pub fn is_ours(&self, file: &Metadata) -> bool {
        file.is_file() && file.uid() == self.owner
    }

    /// The entries of all models, the least recently used first. Deletes abandoned temporary files.
    pub fn entries(&self) -> Vec<Listed> {
        let mut entries = Vec::new();
        for file in self.path.read_dir().into_iter().flatten().flatten() {
            let name = file.file_name();
            let Some(rest) = name.to_str().and_then(after_stem) else {
                continue;
            };
            let Some(metadata) = file.metadata().ok().filter(|file| self.is_ours(file)) else {
                continue;
            };
            let used = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            if rest == ENTRY_SUFFIX {
                entries.push(Listed {
                    path: file.path(),
                    bytes: size_on_disk(metadata.len()),
                    used,
                });
            } else if rest.ends_with(TEMP_SUFFIX)
                && used.elapsed().is_ok_and(|age| age > MAX_TEMP_AGE)
            {
                fs::remove_file(file.path()).ok();
            }
        }
        entries.sort_by_key(|entry| entry.used);
        entries
    }

    /// Deletes one model's entries.
    pub fn clear(&self, model: &blake3::Hash) -> io::Result<()> {
        let model = &model.to_hex()[..MODEL_DIGITS];
        for entry in self.entries() {
            let name = entry.path.file_name().unwrap_or_default();
            if name.to_string_lossy().starts_with(model) {
                remove(&entry.path)?;
            }
        }
        Ok(())
    }

    /// `None` if the file system does not say.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::statvfs(&self.path).ok()?;
        (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

/// Deletes the first of `entries` until the rest take at most `max_bytes`.
pub fn evict(entries: Vec<Listed>, max_bytes: u64) -> io::Result<()> {
    let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    for entry in entries {
        if total <= max_bytes {
            break;
        }
        remove(&entry.path)?;
        total -= entry.bytes;
    }
    Ok(())
}

/// Another process may have been quicker.
fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(()),
    }
}

fn is_full(cause: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(cause.kind(), StorageFull | QuotaExceeded)
}
