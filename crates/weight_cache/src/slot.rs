//! Reads and writes the cache entry of one rank's weights.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cpu::Arena;
use ops::{Bytes, Result, error};
use tempfile::NamedTempFile;

use crate::digest::{digest, read_and_digest};
use crate::{
    CacheEntry, ENTRY_SUFFIX, HASH_OFFSET, HEADER_BYTES, LABEL_OFFSET, MAGIC, TEMP_SUFFIX,
    WeightCache, read_header,
};

const MAX_LABEL_BYTES: usize = 400;

/// The place of one rank's weights in the cache.
pub struct Slot<'a> {
    cache: &'a WeightCache,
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
    pub fn slot(&self, identity: &str, label: String, sizes: &[u64], rank: usize) -> Slot<'_> {
        let model_prefix = blake3::hash(identity.as_bytes()).to_hex()[..32].to_owned();
        Slot {
            cache: self,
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

impl Slot<'_> {
    pub(crate) fn path(&self) -> PathBuf {
        self.cache
            .folder
            .join(format!("{}{ENTRY_SUFFIX}", self.name))
    }

    /// Deletes the entries that this one supersedes, and the least recently used.
    fn evict(&self) {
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
            self.cache.free_bytes().unwrap_or(u64::MAX),
            |room, entry| room.saturating_add(entry.bytes),
        );
        // If even an empty cache would leave too little disk space, evicting for space is useless.
        let limit = if disk_bytes < self.bytes {
            self.cache.limit
        } else {
            self.cache.limit.min(disk_bytes)
        };
        let mut total = self.all_ranks_bytes;
        for entry in others {
            if entry.label != self.label && total + entry.bytes <= limit {
                total += entry.bytes;
            } else {
                fs::remove_file(entry.path).ok();
            }
        }
    }

    /// The weights, if the entry exists and is intact.
    pub fn restore(&self, mapped: bool, threads: usize) -> Option<Arena> {
        let path = self.path();
        if !path.is_file() {
            return None;
        }
        let file = File::open(&path).ok()?;
        let Some(arena) = self.read_verified(&file, mapped, threads) else {
            tracing::warn!("{} is damaged, so it is built again", path.display());
            return None;
        };
        // Eviction goes by the modification time.
        file.set_modified(SystemTime::now()).ok();
        Some(arena)
    }

    fn read_verified(&self, file: &File, mapped: bool, threads: usize) -> Option<Arena> {
        let header = read_header(file).ok()?;
        if header[..HASH_OFFSET] != [&MAGIC[..], self.key.as_bytes()].concat()
            || file.metadata().ok()?.len() != HEADER_BYTES + self.bytes
        {
            return None;
        }
        let is_intact = |hash: blake3::Hash| hash == header[HASH_OFFSET..LABEL_OFFSET];
        if mapped {
            let arena = Arena::in_file(file, HEADER_BYTES, self.bytes, true).ok()?;
            return is_intact(digest(arena.bytes())).then_some(arena);
        }
        Arena::restore(self.bytes, |bytes| {
            read_and_digest(file, HEADER_BYTES, bytes, threads).is_some_and(is_intact)
        })
    }

    fn create_temp_file(&self) -> io::Result<NamedTempFile> {
        fs::create_dir_all(&self.cache.folder)?;
        fs::remove_file(self.path()).ok();
        self.evict();
        let temp_file = tempfile::Builder::new()
            .prefix(&self.name)
            .suffix(TEMP_SUFFIX)
            .tempfile_in(&self.cache.folder)?;
        temp_file.as_file().try_lock().ok();
        Ok(temp_file)
    }

    /// An arena that packs straight into a new entry, for weights that memory cannot hold.
    pub fn map_new(&mut self) -> Result<Arena> {
        let arena = self.create_temp_file().and_then(|temp_file| {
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
        let folder: &Path = &self.cache.folder;
        if let Err(cause) = self.write(bytes) {
            tracing::info!(
                "notice: the packed weights are not cached in {} ({cause}), so the next start \
                 packs them again",
                folder.display()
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
                let temp_file = self.create_temp_file()?;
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
