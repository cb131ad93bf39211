//! A file's checksum: the hash of its chunks' hashes, so that threads can check a file as they read
//! it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use blake3::{Hash, Hasher};

/// Small enough to be hashed while it is still in the processor's cache.
const CHUNK_BYTES: usize = 1 << 18;

fn combine(hashes: impl Iterator<Item = Hash>) -> Hash {
    let mut hasher = Hasher::new();
    for hash in hashes {
        hasher.update(hash.as_bytes());
    }
    hasher.finalize()
}

pub fn digest(bytes: &[u8]) -> Hash {
    combine(bytes.chunks(CHUNK_BYTES).map(blake3::hash))
}

/// Fills `bytes` from `offset` on, and returns their digest. `None` if a read fails.
pub fn read_and_digest(file: &File, offset: u64, bytes: &mut [u8], threads: usize) -> Option<Hash> {
    let shard_bytes = bytes
        .len()
        .div_ceil(threads)
        .next_multiple_of(CHUNK_BYTES)
        .max(CHUNK_BYTES);
    std::thread::scope(|scope| {
        let shards = bytes
            .chunks_mut(shard_bytes)
            .zip((offset..).step_by(shard_bytes));
        let mut readers = Vec::new();
        for (shard, offset) in shards {
            let read = move || read_chunks(file, offset, shard);
            readers.push(std::thread::Builder::new().spawn_scoped(scope, read));
        }
        let mut hashes = Vec::new();
        for reader in readers {
            hashes.extend(reader.ok()?.join().ok()??);
        }
        Some(combine(hashes.into_iter()))
    })
}

fn read_chunks(file: &File, offset: u64, bytes: &mut [u8]) -> Option<Vec<Hash>> {
    let mut hashes = Vec::new();
    for (chunk, offset) in bytes
        .chunks_mut(CHUNK_BYTES)
        .zip((offset..).step_by(CHUNK_BYTES))
    {
        file.read_exact_at(chunk, offset).ok()?;
        hashes.push(blake3::hash(chunk));
    }
    Some(hashes)
}
