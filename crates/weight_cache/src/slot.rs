//! Reads and writes the cache entry of one rank's weights.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use cpu::Arena;
use ops::{Bytes, Result, error};
use rustix::process::{Resource, getrlimit};
use tempfile::NamedTempFile;

use crate::digest::{digest, page_in_and_digest, read_and_digest};
use crate::{
    CacheEntry, Disk, ENTRY_SUFFIX, HASH_OFFSET, HEADER_BYTES, LABEL_OFFSET, MAGIC, TEMP_SUFFIX,
    WeightCache, read_header,
};

const MAX_LABEL_BYTES: usize = 400;
/// An entry that the model can do without leaves this much of the disk free, or a tenth of it.
const MAX_DISK_RESERVE: u64 = 4 << 30;

/// How an entry's weights get into memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Copied,
    /// Mapped under a lease, which is as safe as a copy. Copied if there is no lease to be had.
    Leased,
    /// Mapped, for weights that memory cannot hold.
    Mapped,
}

/// The place of one rank's weights in the cache.
pub struct Slot {
    cache: WeightCache,
    key: blake3::Hash,
    /// The start of the file names of all the model's ranks, which are admitted together.
    model_prefix: String,
    all_ranks_bytes: u64,
    name: String,
    label: String,
    bytes: u64,
    temp_file: Option<NamedTempFile>,
}

impl WeightCache {
    /// `identity` must cover all that affects the packed weights. `sizes` has each rank's bytes.
    pub fn slot(&self, identity: &str, label: String, sizes: &[u64], rank: usize) -> Slot {
        let model_prefix = blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned();
        Slot {
            cache: self.clone(),
            key: blake3::hash(format!("{rank} {identity}").as_bytes()),
            name: format!("{model_prefix}-{rank}"),
            model_prefix,
            label,
            bytes: sizes[rank],
            all_ranks_bytes: sizes.iter().map(|bytes| HEADER_BYTES + bytes).sum(),
            temp_file: None,
        }
    }
}

impl Slot {
    pub(crate) fn path(&self) -> PathBuf {
        self.cache
            .folder
            .join(format!("{}{ENTRY_SUFFIX}", self.name))
    }

    /// Deletes the entries that this one supersedes, and the least recently used. Returns whether
    /// it then fits on the disk, with `reserve` bytes to spare.
    fn evict(&self, reserve: u64) -> bool {
        self.cache
            .remove_abandoned_temp_files(Duration::from_millis(100));
        let is_sibling = |entry: &CacheEntry| {
            entry
                .path
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(&self.model_prefix))
        };
        let others: Vec<_> = self
            .cache
            .entries()
            .into_iter()
            .filter(|entry| !is_sibling(entry))
            .collect();
        let disk_bytes = others.iter().fold(
            self.cache.disk().map_or(u64::MAX, |disk| disk.free),
            |room, entry| room.saturating_add(entry.bytes),
        );
        let disk_bytes = disk_bytes.saturating_sub(reserve);
        let fits = disk_bytes >= self.bytes;
        // If even an empty cache would leave too little disk space, evicting for space is useless.
        let limit = if fits {
            self.cache.limit.min(disk_bytes)
        } else {
            self.cache.limit
        };
        let mut total = self.all_ranks_bytes;
        for entry in others {
            if entry.label != self.label && total + entry.bytes <= limit {
                total += entry.bytes;
            } else {
                fs::remove_file(entry.path).ok();
            }
        }
        fits
    }

    /// The weights, if the entry exists and is intact.
    pub fn restore(&self, access: Access, threads: usize) -> Option<Arena> {
        let path = self.path();
        if !path.is_file() {
            return None;
        }
        let file = File::open(&path).ok()?;
        let Some(arena) = self.read_verified(&file, access, threads) else {
            tracing::warn!("{} is damaged, so it is built again", path.display());
            return None;
        };
        // Eviction goes by the modification time.
        file.set_modified(SystemTime::now()).ok();
        Some(arena)
    }

    fn read_verified(&self, file: &File, access: Access, threads: usize) -> Option<Arena> {
        let header = read_header(file).ok()?;
        if header[..HASH_OFFSET] != [&MAGIC[..], self.key.as_bytes()].concat()
            || file.metadata().ok()?.len() != HEADER_BYTES + self.bytes
        {
            return None;
        }
        let is_intact = |hash: blake3::Hash| hash == header[HASH_OFFSET..LABEL_OFFSET];
        let mapped = match access {
            Access::Copied => None,
            Access::Leased => Arena::leased(file, HEADER_BYTES, self.bytes).ok(),
            Access::Mapped => Some(Arena::in_file(file, HEADER_BYTES, self.bytes, true).ok()?),
        };
        if let Some(arena) = mapped {
            page_in_and_digest(&arena, threads).filter(|&hash| is_intact(hash))?;
            arena.begin_use();
            return Some(arena);
        }
        Arena::restore(self.bytes, |bytes| {
            read_and_digest(file, HEADER_BYTES, bytes, threads).is_some_and(is_intact)
        })
    }

    fn create_temp_file(&self, reserve: u64) -> io::Result<NamedTempFile> {
        // A write past this limit would end the process.
        let max_bytes = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        if HEADER_BYTES + self.bytes > max_bytes {
            return Err(io::Error::other("they are over `ulimit -f`"));
        }
        fs::create_dir_all(&self.cache.folder)?;
        fs::remove_file(self.path()).ok();
        if !self.evict(reserve) {
            return Err(io::Error::other("its disk has too little free space"));
        }
        let temp_file = tempfile::Builder::new()
            .prefix(&self.name)
            .suffix(TEMP_SUFFIX)
            .tempfile_in(&self.cache.folder)?;
        temp_file.as_file().try_lock().ok();
        Ok(temp_file)
    }

    /// An arena that packs straight into a new entry, for weights that memory cannot hold.
    pub fn map_new(&mut self) -> Result<Arena> {
        let arena = self.create_temp_file(0).and_then(|temp_file| {
            Arena::in_file(
                self.temp_file.insert(temp_file).as_file(),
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
        if let Err(cause) = self.write(bytes) {
            tracing::info!(
                "notice: the packed weights are not cached in {} ({cause}), so the next start \
                 packs them again",
                self.cache.folder.display()
            );
        }
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let temp_file = match self.temp_file.take() {
            Some(temp_file) => temp_file,
            None if self.all_ranks_bytes > self.cache.limit => {
                return Err(io::Error::other(format!(
                    "they are over its limit of {}, which TOKENMILL_CACHE_SIZE sets",
                    Bytes(self.cache.limit)
                )));
            }
            None => {
                let temp_file = self.create_temp_file(self.cache.disk().map_or(0, reserve))?;
                temp_file.as_file().write_all_at(bytes, HEADER_BYTES)?;
                temp_file
            }
        };
        let label = &self.label.as_bytes()[self.label.len().saturating_sub(MAX_LABEL_BYTES)..];
        let hash = digest(bytes);
        let header = [&MAGIC[..], self.key.as_bytes(), hash.as_bytes(), label].concat();
        temp_file.as_file().write_all_at(&header, 0)?;
        temp_file.persist(self.path())?;
        Ok(())
    }
}

fn reserve(disk: Disk) -> u64 {
    MAX_DISK_RESERVE.min(disk.total / 10)
}
