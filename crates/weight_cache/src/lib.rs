//! Packed weights, and compiled kernels, on disk. The cache is only ever a speed-up: whatever is
//! wrong with an entry costs a rebuild.
//!
//! An entry is one file, named by its key. Its header holds [`MAGIC`], the key, the hash of the
//! weights and a label, and the weights follow. It is written under another name and renamed, and
//! its hash is checked on every use.

mod digest;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cpu::Arena;
use ops::{Bytes, Result, error};
use tempfile::NamedTempFile;

use crate::digest::{digest, read_digesting};

/// Ends in the version of this layout.
const MAGIC: &[u8; 16] = b"tokenmill-pack-2";
/// A multiple of every page size, so that the weights can be mapped.
const HEADER_BYTES: u64 = 1 << 16;
const HASH_AT: usize = 48;
const LABEL_AT: usize = 80;
const ENTRY: &str = ".weights";
const DRAFT: &str = ".draft";

#[derive(Clone, Debug)]
pub struct WeightCache {
    pub folder: PathBuf,
    /// Entries that were used longest ago are deleted to stay below this.
    pub limit: u64,
}

pub struct CacheEntry {
    pub label: String,
    pub bytes: u64,
    pub used: SystemTime,
    path: PathBuf,
}

/// The place of one rank's weights in the cache.
pub struct Slot<'a> {
    cache: &'a WeightCache,
    key: blake3::Hash,
    /// What the names of all the model's ranks begin with. They are admitted together.
    family: String,
    all_ranks: u64,
    name: String,
    label: String,
    bytes: u64,
    draft: Option<NamedTempFile>,
}

impl WeightCache {
    /// Under `TOKENMILL_CACHE_DIR`, or else the XDG cache.
    pub fn from_env() -> Option<Self> {
        let variable = |name| {
            std::env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let standard = || {
            Some(
                variable("XDG_CACHE_HOME")
                    .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
                    .join("tokenmill"),
            )
        };
        Some(Self {
            folder: variable("TOKENMILL_CACHE_DIR").or_else(standard)?,
            limit: 32 << 30,
        })
    }

    fn files(&self, ending: &str) -> Vec<PathBuf> {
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
                && name.ends_with(ending)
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

    /// The most recently used first.
    pub fn entries(&self) -> Vec<CacheEntry> {
        let describe = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            let header = File::open(&path)
                .and_then(|file| read_header(&file))
                .ok()
                .filter(|header| header.starts_with(MAGIC));
            let label = header.map(|header| {
                String::from_utf8_lossy(&header[LABEL_AT..]).replace(char::is_control, "")
            });
            Some(CacheEntry {
                label: label.unwrap_or("(damaged, or from another version)".into()),
                bytes: metadata.len(),
                used: metadata.modified().ok()?,
                path,
            })
        };
        let mut entries: Vec<_> = self.files(ENTRY).into_iter().filter_map(describe).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        entries
    }

    /// Deletes every entry, and returns their size.
    pub fn clear(&self) -> Result<u64> {
        self.remove_abandoned_drafts(Duration::ZERO);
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

    /// A writer locks its draft just after creating it, and the lock ends with the writer.
    fn remove_abandoned_drafts(&self, age: Duration) {
        let is_old = |file: &File| {
            file.metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().unwrap_or(age) >= age)
        };
        for path in self.files(DRAFT) {
            if File::open(&path).is_ok_and(|file| is_old(&file) && file.try_lock().is_ok()) {
                fs::remove_file(path).ok();
            }
        }
    }

    /// The room on the folder's disk, if the folder can be written.
    fn free_bytes(&self) -> Option<u64> {
        let folder = std::path::absolute(&self.folder).ok()?;
        let existing = folder
            .ancestors()
            .find(|path| path.exists())
            .filter(|path| path.is_dir())?;
        rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).ok()?;
        rustix::fs::statvfs(existing)
            .ok()
            .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Whether its disk could hold this much, once old entries and drafts are gone.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        let sizes = [ENTRY, DRAFT]
            .into_iter()
            .flat_map(|ending| self.files(ending))
            .filter_map(|path| path.metadata().ok());
        self.free_bytes().is_some_and(|free| {
            sizes.fold(free, |free, file| free.saturating_add(file.len())) >= bytes
        })
    }

    /// `identity` must cover all that shapes the weights of the ranks, which take `sizes`.
    pub fn slot(&self, identity: &str, label: String, sizes: &[u64], rank: usize) -> Slot<'_> {
        let family = blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned();
        let key = blake3::hash(format!("{rank} {identity}").as_bytes());
        let name = format!("{family}-{rank}");
        let all_ranks = sizes.iter().map(|bytes| HEADER_BYTES + bytes).sum();
        Slot {
            cache: self,
            key,
            family,
            name,
            label,
            bytes: sizes[rank],
            all_ranks,
            draft: None,
        }
    }
}

impl cuda::KernelCache for WeightCache {
    fn find(&self, identity: &str) -> Option<Vec<u8>> {
        let len = self
            .slot(identity, String::new(), &[0], 0)
            .path()
            .metadata()
            .ok()?
            .len();
        let bytes = len
            .checked_sub(HEADER_BYTES)
            .filter(|&bytes| bytes < 1 << 30)?;
        Some(
            self.slot(identity, String::new(), &[bytes], 0)
                .restore(false, 1)?
                .bytes()
                .into(),
        )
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

impl Slot<'_> {
    fn path(&self) -> PathBuf {
        self.cache.folder.join(format!("{}{ENTRY}", self.name))
    }

    /// Deletes what this entry supersedes, and what was used longest ago.
    fn make_room(&self) {
        self.cache
            .remove_abandoned_drafts(Duration::from_millis(100));
        let is_sibling = |entry: &CacheEntry| {
            entry
                .path
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(&self.family))
        };
        let others: Vec<_> = self
            .cache
            .entries()
            .into_iter()
            .filter(|entry| !is_sibling(entry))
            .collect();
        let on_disk = others.iter().fold(
            self.cache.free_bytes().unwrap_or(u64::MAX),
            |room, entry| room.saturating_add(entry.bytes),
        );
        // Where even an empty cache would not make room on the disk, the others may as well stay.
        let mut total = self.all_ranks;
        let limit = if on_disk < self.bytes {
            self.cache.limit
        } else {
            self.cache.limit.min(on_disk)
        };
        for entry in others {
            if entry.label != self.label && total + entry.bytes <= limit {
                total += entry.bytes;
            } else {
                fs::remove_file(entry.path).ok();
            }
        }
    }

    /// The weights, if the entry is there and whole.
    pub fn restore(&self, mapped: bool, threads: usize) -> Option<Arena> {
        let file = Some(self.path())
            .filter(|path| path.is_file())
            .and_then(|path| File::open(path).ok())?;
        let header = read_header(&file)
            .ok()
            .filter(|header| header[..HASH_AT] == [&MAGIC[..], self.key.as_bytes()].concat());
        let header = header.filter(|_| {
            file.metadata()
                .is_ok_and(|metadata| metadata.len() == HEADER_BYTES + self.bytes)
        });
        let arena = header.and_then(|header| {
            let is_whole = |hash: blake3::Hash| hash == header[HASH_AT..LABEL_AT];
            if mapped {
                return Arena::in_file(&file, HEADER_BYTES, self.bytes, true)
                    .ok()
                    .filter(|arena| is_whole(digest(arena.bytes())));
            }
            Arena::restore(self.bytes, |bytes| {
                read_digesting(&file, HEADER_BYTES, bytes, threads).is_some_and(is_whole)
            })
        });
        match arena {
            Some(_) => drop(file.set_modified(SystemTime::now())),
            None => tracing::warn!("{} is damaged, so it is built again", self.path().display()),
        }
        arena
    }

    fn begin(&self) -> io::Result<NamedTempFile> {
        fs::create_dir_all(&self.cache.folder)?;
        fs::remove_file(self.path()).ok();
        self.make_room();
        let draft = tempfile::Builder::new()
            .prefix(&self.name)
            .suffix(DRAFT)
            .tempfile_in(&self.cache.folder)?;
        draft.as_file().try_lock().ok();
        Ok(draft)
    }

    /// An arena that packs straight into a new entry, for weights that memory cannot hold.
    pub fn map_new(&mut self) -> Result<Arena> {
        let arena = self.begin().and_then(|draft| {
            Arena::in_file(
                self.draft.insert(draft).as_file(),
                HEADER_BYTES,
                self.bytes,
                false,
            )
        });
        arena.map_err(|cause| {
            let folder = self.cache.folder.display();
            let bytes = Bytes(self.bytes);
            error!(
                "unwritable-cache",
                "the weights fit neither in memory nor in {folder} ({bytes}: {cause}); quantize \
                 them, or set TOKENMILL_CACHE_DIR"
            )
        })
    }

    pub fn store(mut self, bytes: &[u8]) {
        let folder: &Path = &self.cache.folder;
        if let Err(cause) = self.write(bytes) {
            tracing::info!(
                "notice: the packed weights are not cached in {} ({cause}), so the next start \
                 packs them again",
                folder.display()
            );
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let draft = match self.draft.take() {
            Some(draft) => draft,
            None if self.all_ranks > self.cache.limit => {
                return Err(io::Error::other(format!(
                    "they are over its limit of {}, which TOKENMILL_CACHE_SIZE sets",
                    Bytes(self.cache.limit)
                )));
            }
            None => self.begin().and_then(|draft| {
                draft
                    .as_file()
                    .write_all_at(bytes, HEADER_BYTES)
                    .map(|()| draft)
            })?,
        };
        let label = &self.label.as_bytes()[self.label.len().saturating_sub(400)..];
        draft.as_file().write_all_at(
            &[
                &MAGIC[..],
                self.key.as_bytes(),
                digest(bytes).as_bytes(),
                label,
            ]
            .concat(),
            0,
        )?;
        draft
            .persist(self.path())
            .map(drop)
            .map_err(|failure| failure.error)
    }
}
