//! Prefixes on disk (`--kv-cache-dir`). The scheduler says what to save and restore, the executor
//! copies blocks between steps, and two threads of each replica read and write the files.

mod folder;
mod store;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use executor::{BlockShards, Executor};
pub use folder::Folder;
use ops::{Result, error};
use scheduler::{BlockKey, DiskWrite};
pub use store::{EntrySizes, Store};

use crate::command::{Command, CommandSender};

/// A change to the store.
enum Write {
    Save(BlockKey, BlockShards),
    Touch(Vec<BlockKey>),
}

/// An entry that has been read. It has no shards if it is absent or damaged.
pub struct Restored {
    pub key: BlockKey,
    pub shards: Option<BlockShards>,
}

/// A thread that runs jobs in order, and wakes the engine core after each. It ends with its handle.
struct IoThread<Job, Reply> {
    jobs: Sender<Job>,
    replies: Receiver<Reply>,
    /// The bytes of each job whose reply has not been taken.
    sizes: VecDeque<usize>,
    used_bytes: usize,
}

impl<Job: Send + 'static, Reply: Send + 'static> IoThread<Job, Reply> {
    fn spawn(
        name: &str,
        commands: CommandSender,
        run: impl Fn(Job) -> Reply + Send + 'static,
    ) -> Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let (sender, replies) = mpsc::channel();
        let serve = move || {
            for job in queue {
                if sender.send(run(job)).is_err() {
                    return;
                }
                commands.send(Command::DiskReady);
            }
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(serve)
            .map_err(|cause| error!("out-of-threads", "cannot start the thread {name}: {cause}"))?;
        Ok(Self {
            jobs,
            replies,
            sizes: VecDeque::new(),
            used_bytes: 0,
        })
    }

    fn send(&mut self, job: Job, bytes: usize) {
        self.sizes.push_back(bytes);
        self.used_bytes += bytes;
        _ = self.jobs.send(job);
    }

    /// Does not wait if there is no job.
    fn receive(&mut self, timeout: Duration) -> Option<Reply> {
        let bytes = *self.sizes.front()?;
        let reply = self.replies.recv_timeout(timeout).ok()?;
        self.sizes.pop_front();
        self.used_bytes -= bytes;
        Some(reply)
    }
}

/// One replica's way to the store.
pub struct DiskCache {
    pub store: Arc<Store>,
    reader: IoThread<BlockKey, Restored>,
    /// Entries to restore, for which the buffer has no room yet.
    unread: VecDeque<BlockKey>,
    /// Writes that wait for the ranks' shards or for an earlier write, each with its bytes.
    copying: VecDeque<(Write, usize)>,
    copying_bytes: usize,
    /// It replies with the entries that a touch found absent.
    writer: IoThread<Write, Vec<BlockKey>>,
}

impl DiskCache {
    pub fn new(store: Arc<Store>, commands: &CommandSender) -> Result<Self> {
        let source = store.clone();
        let read = move |key| Restored {
            key,
            shards: source.read(&key),
        };
        let destination = store.clone();
        let write = move |job| match job {
            Write::Touch(keys) => destination.touch(keys),
            Write::Save(key, shards) => {
                destination.write(&key, &shards);
                Vec::new()
            }
        };
        Ok(Self {
            store,
            reader: IoThread::spawn("kv-reader", commands.clone(), read)?,
            unread: VecDeque::new(),
            copying: VecDeque::new(),
            copying_bytes: 0,
            writer: IoThread::spawn("kv-writer", commands.clone(), write)?,
        })
    }

    fn entry_bytes(&self, key: &BlockKey) -> usize {
        self.store.sizes.num_blocks(key) * self.store.sizes.block_bytes()
    }

    pub fn restore(&mut self, keys: Vec<BlockKey>) {
        self.unread.extend(keys);
        self.read_ahead();
    }

    fn read_ahead(&mut self) {
        while let Some(&key) = self.unread.front() {
            let bytes = self.entry_bytes(&key);
            if self.reader.used_bytes + bytes > self.store.sizes.buffer_bytes {
                return;
            }
            self.unread.pop_front();
            self.reader.send(key, bytes);
        }
    }

    pub fn is_restoring(&self) -> bool {
        !self.reader.sizes.is_empty() || !self.unread.is_empty()
    }

    /// The last one that it gave must have been dropped, since its room is used again.
    pub fn next_restored(&mut self, deadline: Instant) -> Option<Restored> {
        self.read_ahead();
        self.reader
            .receive(deadline.saturating_duration_since(Instant::now()))
    }

    /// How many more blocks may be saved, or `None` if the buffer is full.
    pub fn num_free_write_blocks(&self) -> Option<usize> {
        let used_bytes = self.copying_bytes + self.writer.used_bytes;
        Some(
            self.store.sizes.buffer_bytes.checked_sub(used_bytes)? / self.store.sizes.block_bytes(),
        )
    }

    pub fn start_write(&mut self, write: DiskWrite, executor: &mut dyn Executor) -> Result<()> {
        let (write, bytes) = match write {
            DiskWrite::Save { key, blocks } => {
                executor.read_blocks(blocks)?;
                (Write::Save(key, Vec::new()), self.entry_bytes(&key))
            }
            DiskWrite::Touch(keys) => {
                let bytes = size_of_val(keys.as_slice());
                (Write::Touch(keys), bytes)
            }
        };
        self.copying.push_back((write, bytes));
        self.copying_bytes += bytes;
        Ok(())
    }

    /// Hands the writer those that the ranks have sent their shards for.
    pub fn send_writes(&mut self, executor: &mut dyn Executor, should_wait: bool) -> Result<()> {
        while let Some((mut write, bytes)) = self.copying.pop_front() {
            if let Write::Save(_, shards) = &mut write {
                let Some(copied) = executor.collect_blocks(should_wait)? else {
                    self.copying.push_front((write, bytes));
                    break;
                };
                *shards = copied;
            }
            self.copying_bytes -= bytes;
            self.writer.send(write, bytes);
        }
        Ok(())
    }

    pub fn is_writing(&self) -> bool {
        !self.writer.sizes.is_empty()
    }

    /// Waits for the oldest write. For a touch, it gives the entries that are absent.
    pub fn finish_write(&mut self, timeout: Duration) -> Option<Vec<BlockKey>> {
        self.writer.receive(timeout)
    }
}
