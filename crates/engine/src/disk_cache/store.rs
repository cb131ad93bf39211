//! One model's entries on disk. An entry is a file that holds one KV block or one recurrent state.
//!
//! A file has [`MAGIC`], a checksum, and then each rank's shard. The checksum is keyed by the model
//! and the entry, so a file passes only under its own name. It is written under another name and
//! renamed. Nothing is synced, since what a crash tears fails its checksum.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use executor::BlockShards;
use ops::{Bytes, Result, bail};
use plan::Plan;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps};
use scheduler::BlockKey;

use super::folder::{Folder, evict, size_on_disk};

/// Ends in the version of this layout.
const MAGIC: &[u8; 14] = b"tokenmill-kv-1";
const HEADER_BYTES: usize = MAGIC.len() + blake3::OUT_LEN;
/// The folder is listed, and old entries are evicted, each time that this fraction of the limit has
/// been written.
const EVICTION_FRACTION: u64 = 16;
/// After a failure, nothing is saved for this long.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// The sizes of a model's entries.
pub struct EntrySizes {
    /// On each rank.
    block_bytes: Vec<usize>,
    state_blocks: usize,
    /// The most that a replica holds of those that it saves, and of those that it restores.
    pub buffer_bytes: usize,
}

impl EntrySizes {
    /// Fails if `limit` could hold no prefix at all.
    pub fn new(plan: &Plan, limit: u64) -> Result<Self> {
        let groups = &plan.ranks[0].cache.groups;
        let sizes = Self {
            block_bytes: plan
                .ranks
                .iter()
                .map(|rank| rank.cache.block_bytes)
                .collect(),
            state_blocks: groups.state_blocks,
            buffer_bytes: plan.disk_buffer_bytes as usize,
        };
        let num_groups = groups.windows.len() as u64;
        let min_bytes = 2 * (num_groups * sizes.on_disk(1) + sizes.on_disk(sizes.state_blocks));
        if limit < min_bytes {
            bail!(
                "bad-flag",
                "--kv-cache-dir-size is {}, and this model's shortest prefixes need {}; raise it",
                Bytes(limit),
                Bytes(min_bytes)
            );
        }
        Ok(sizes)
    }

    /// Over all ranks.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes.iter().sum()
    }

    pub fn num_blocks(&self, key: &BlockKey) -> usize {
        if key.is_state() { self.state_blocks } else { 1 }
    }

    fn file_len(&self, num_blocks: usize) -> u64 {
        (HEADER_BYTES + num_blocks * self.block_bytes()) as u64
    }

    fn on_disk(&self, num_blocks: usize) -> u64 {
        size_on_disk(self.file_len(num_blocks))
    }
}

/// All replicas share one.
pub struct Store {
    folder: Folder,
    model: blake3::Hash,
    pub sizes: EntrySizes,
    limit: u64,
    space: Mutex<Space>,
    has_warned_of_damage: AtomicBool,
}

struct Space {
    /// The limit, or less on a disk that is nearly full.
    capacity: u64,
    /// What may be written before the next eviction.
    allowance: u64,
    /// When a save last failed, unless one has succeeded since.
    failed_at: Option<Instant>,
    has_warned_of_capacity: bool,
}

impl Space {
    fn is_paused(&self) -> bool {
        self.failed_at
            .is_some_and(|time| time.elapsed() < RETRY_DELAY)
    }
}

impl Store {
    /// `model` must cover all that shapes an entry and that its key does not.
    pub fn new(folder: Folder, model: [u8; 32], sizes: EntrySizes, limit: u64) -> Self {
        Self {
            folder,
            model: model.into(),
            sizes,
            limit,
            space: Mutex::new(Space {
                capacity: limit,
                allowance: 0,
                failed_at: None,
                has_warned_of_capacity: false,
            }),
            has_warned_of_damage: AtomicBool::new(false),
        }
    }

    fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn entry_id(&self, key: &BlockKey) -> blake3::Hash {
        blake3::Hasher::new_keyed(self.model.as_bytes())
            .update(&key.hash)
            .update(&key.cache_group.to_le_bytes())
            .finalize()
    }

    fn path(&self, key: &BlockKey) -> PathBuf {
        self.folder.entry_path(&self.model, &self.entry_id(key))
    }

    fn header(&self, key: &BlockKey, shards: &BlockShards) -> Vec<u8> {
        let mut checksum = blake3::Hasher::new_keyed(self.entry_id(key).as_bytes());
        for shard in shards {
            checksum.update(shard);
        }
        [MAGIC.as_slice(), checksum.finalize().as_bytes()].concat()
    }

    /// Reads none of its bytes, so the entry may yet be damaged.
    pub fn contains(&self, key: &BlockKey) -> bool {
        let len = self.sizes.file_len(self.sizes.num_blocks(key));
        let file = self.path(key).symlink_metadata();
        file.is_ok_and(|file| self.folder.is_ours(&file) && file.len() == len)
    }

    /// The entry, if it is there and intact.
    pub fn read(&self, key: &BlockKey) -> Option<BlockShards> {
        let path = self.path(key);
        // Opening a pipe would wait.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(&path, flags, Mode::empty()).ok()?);
        if !self.folder.is_ours(&file.metadata().ok()?) {
            return None;
        }
        let shards = self.read_verified(&file, key);
        if shards.is_none() {
            if !self.has_warned_of_damage.swap(true, Ordering::Relaxed) {
                tracing::warn!(
                    "{} is damaged, so its tokens are computed again",
                    path.display()
                );
            }
            fs::remove_file(path).ok();
        }
        shards
    }

    fn read_verified(&self, mut file: &File, key: &BlockKey) -> Option<BlockShards> {
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header).ok()?;
        let mut shards = Vec::new();
        for block_bytes in &self.sizes.block_bytes {
            let mut shard = vec![0; self.sizes.num_blocks(key) * block_bytes];
            file.read_exact(&mut shard).ok()?;
            shards.push(shard);
        }
        (self.header(key, &shards) == header).then_some(shards)
    }

    /// A failure costs a warning.
    pub fn write(&self, key: &BlockKey, shards: &BlockShards) {
        let mut space = self.space();
        if space.is_paused() {
            return;
        }
        let bytes = self.sizes.on_disk(self.sizes.num_blocks(key));
        let written = self
            .reserve(&mut space, bytes)
            .and_then(|()| self.write_file(key, shards));
        if let Err(cause) = &written
            && space.failed_at.is_none()
        {
            tracing::warn!(
                "prefixes cannot be saved in {} ({cause}); free some space, or check its permissions",
                self.folder.path.display()
            );
        }
        space.failed_at = written.is_err().then(Instant::now);
    }

    fn write_file(&self, key: &BlockKey, shards: &BlockShards) -> io::Result<()> {
        let path = self.path(key);
        if path
            .symlink_metadata()
            .is_ok_and(|file| !self.folder.is_ours(&file))
        {
            return Ok(());
        }
        let mut file = self.folder.temp_file(&self.model, &self.entry_id(key))?;
        file.as_file_mut().write_all(&self.header(key, shards))?;
        for shard in shards {
            file.as_file_mut().write_all(shard)?;
        }
        // The kernel's own time lags, and could rank this file below one that was touched earlier.
        file.as_file().set_modified(SystemTime::now())?;
        file.persist(path)?;
        Ok(())
    }

    /// Makes room for a file of this size.
    fn reserve(&self, space: &mut Space, bytes: u64) -> io::Result<()> {
        if space.allowance < bytes {
            let entries = self.folder.entries();
            let used: u64 = entries.iter().map(|entry| entry.bytes).sum();
            // Half of the free space is left to other programs.
            let available = self
                .folder
                .free_bytes()
                .map_or(u64::MAX, |free| used + free / 2);
            space.capacity = self.limit.min(available);
            if space.capacity < bytes {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let allowance = bytes.max(space.capacity / EVICTION_FRACTION);
            let max_used = space.capacity - allowance;
            if used > max_used && available < self.limit && !space.has_warned_of_capacity {
                space.has_warned_of_capacity = true;
                tracing::warn!(
                    "the disk of {} is nearly full, so only {} of prefixes are kept",
                    self.folder.path.display(),
                    Bytes(space.capacity)
                );
            }
            evict(entries, max_used)?;
            space.allowance = allowance;
        }
        space.allowance -= bytes;
        Ok(())
    }

    /// Marks a request's entries as used, and returns those that are absent and have room.
    ///
    /// The first count as the most recent, since a block is of no use without those before it.
    pub fn touch(&self, keys: Vec<BlockKey>) -> Vec<BlockKey> {
        let mut room = match &*self.space() {
            space if space.is_paused() => 0,
            space => space.capacity - 2 * (space.capacity / EVICTION_FRACTION),
        };
        let mut time = SystemTime::now() + Duration::from_micros(keys.len() as u64);
        let mut absent = Vec::new();
        for key in keys {
            time -= Duration::from_micros(1);
            let bytes = self.sizes.on_disk(self.sizes.num_blocks(&key));
            let is_present = self.set_used(&key, time).is_ok();
            if !is_present && bytes <= room {
                absent.push(key);
            }
            // Few of the places where a state could be have one.
            if is_present || !key.is_state() {
                room = room.saturating_sub(bytes);
            }
        }
        absent
    }

    fn set_used(&self, key: &BlockKey, time: SystemTime) -> io::Result<()> {
        let since_epoch = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let time = Timespec::try_from(since_epoch).map_err(io::Error::other)?;
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(rustix::fs::utimensat(
            CWD,
            self.path(key),
            &times,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Deletes all its entries, and returns whether it could.
    pub fn clear(&self) -> bool {
        let cleared = self.folder.clear(&self.model);
        if let Err(cause) = &cleared {
            tracing::warn!(
                "prefixes cannot be deleted from {} ({cause})",
                self.folder.path.display()
            );
        }
        cleared.is_ok()
    }
}
