//! Between steps: saving prefixes to disk, restoring them, and resetting the prefix cache.

use std::time::{Duration, Instant};

use ops::Result;

use super::EngineCore;
use crate::command::ResetScope;
use crate::disk_cache::Restored;

/// A copy waits for the step in flight. So while steps overlap and only decode, saves wait until
/// there are this many.
const MIN_SAVES_WHILE_DECODING: usize = 64;
/// A flush gives up on a disk that takes this long over one file.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

impl EngineCore {
    /// Saves and restores what it can. It may wait for restores as long as the step before it took,
    /// so that long steps do not hold them up. Returns whether a restore has ended.
    pub fn transfer_blocks(&mut self, step_time: Duration) -> Result<bool> {
        if self.disk_cache.is_none() {
            return Ok(false);
        }
        let is_device_idle = self.in_flight.is_empty();
        if is_device_idle
            || !self.are_all_decoding()
            || self.scheduler.disk_backlog() >= MIN_SAVES_WHILE_DECODING
        {
            self.save_blocks(is_device_idle)?;
        }
        self.restore_blocks(Instant::now() + step_time)
    }

    /// Copies out as many unsaved blocks as the buffer has room for. It may wait for the other
    /// ranks, but never for the disk.
    fn save_blocks(&mut self, waits_for_ranks: bool) -> Result<()> {
        let Some(disk) = &mut self.disk_cache else {
            return Ok(());
        };
        while let Some(absent) = disk.finish_write(Duration::ZERO) {
            self.scheduler.save_again(absent);
        }
        while let Some(max_blocks) = disk.num_free_write_blocks()
            && let Some(write) = self.scheduler.next_disk_write(max_blocks)
        {
            disk.start_write(write, &mut *self.executor)?;
        }
        disk.send_writes(&mut *self.executor, waits_for_ranks)
    }

    fn restore_blocks(&mut self, deadline: Instant) -> Result<bool> {
        let Some(disk) = &mut self.disk_cache else {
            return Ok(false);
        };
        let mut has_restored = false;
        while let Some(Restored { key, shards }) = disk.next_restored(deadline) {
            has_restored = true;
            if let Some(blocks) = self.scheduler.finish_restore(&key, shards.is_some())
                && let Some(shards) = shards
            {
                self.executor.write_blocks(blocks, shards)?;
            }
            if Instant::now() > deadline {
                break;
            }
        }
        Ok(has_restored)
    }

    /// Waits until all that is to be saved is on disk.
    pub fn flush_prefixes(&mut self) -> Result<()> {
        loop {
            self.save_blocks(true)?;
            let Some(disk) = self.disk_cache.as_mut().filter(|disk| disk.is_writing()) else {
                return Ok(());
            };
            let Some(absent) = disk.finish_write(FLUSH_TIMEOUT) else {
                tracing::warn!("--kv-cache-dir does not respond, so some prefixes are not saved");
                return Ok(());
            };
            self.scheduler.save_again(absent);
        }
    }

    /// See [`crate::Engine::reset_prefix_cache`].
    pub fn reset_prefix_cache(&mut self, scope: ResetScope) -> Result<bool> {
        while !self.in_flight.is_empty() {
            self.update(false)?;
        }
        if scope.running_requests {
            self.scheduler.preempt_all();
        }
        if self.scheduler.stats().running > 0 {
            return Ok(false);
        }
        self.flush_prefixes()?;
        self.scheduler.reset_prefix_cache();
        self.publish_status();
        Ok(match &self.disk_cache {
            Some(disk) if scope.external => disk.store.clear(),
            _ => true,
        })
    }
}
