//! A file's checksum: the hash of its chunks' CRCs, so that threads can check a file as fast as
//! memory gives it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use blake3::{Hash, Hasher};
use cpu::Arena;

/// Small enough to be checked while it is still in the processor's cache.
const CHUNK_BYTES: usize = 1 << 18;

fn combine(checksums: impl Iterator<Item = u32>) -> Hash {
    let bytes: Vec<_> = checksums.flat_map(u32::to_le_bytes).collect();
    Hasher::new().update(&bytes).finalize()
}

pub fn digest(bytes: &[u8]) -> Hash {
    combine(bytes.chunks(CHUNK_BYTES).map(crc32fast::hash))
}

/// Fills `bytes` from `offset` on, and returns their digest. `None` if a read fails.
pub fn read_and_digest(file: &File, offset: u64, bytes: &mut [u8], threads: usize) -> Option<Hash> {
    let chunks = bytes.chunks_mut(CHUNK_BYTES).collect();
    digest_in_parallel(chunks, threads, |start, chunk| {
        file.read_exact_at(chunk, offset + start as u64).ok()?;
        Some(crc32fast::hash(chunk))
    })
}

/// The digest of an arena that maps a file. `None` if a read fails.
pub fn page_in_and_digest(arena: &Arena, threads: usize) -> Option<Hash> {
    let chunks = arena.bytes().chunks(CHUNK_BYTES).collect();
    digest_in_parallel(chunks, threads, |start, chunk| {
        arena.page_in(start..start + chunk.len()).ok()?;
        Some(crc32fast::hash(chunk))
    })
}

/// Each thread takes a run of chunks. `checksum` is given a chunk and where it starts.
fn digest_in_parallel<Chunk: Send>(
    mut chunks: Vec<Chunk>,
    threads: usize,
    checksum: impl Fn(usize, &mut Chunk) -> Option<u32> + Sync,
) -> Option<Hash> {
    let shard_len = chunks.len().div_ceil(threads).max(1);
    let check_shard = |index: usize, shard: &mut [Chunk]| -> Option<Vec<u32>> {
        let starts = (index * shard_len * CHUNK_BYTES..).step_by(CHUNK_BYTES);
        let chunks = starts.zip(shard);
        chunks
            .map(|(start, chunk)| checksum(start, chunk))
            .collect()
    };
    std::thread::scope(|scope| {
        let mut readers = Vec::new();
        for (index, shard) in chunks.chunks_mut(shard_len).enumerate() {
            let check = move || check_shard(index, shard);
            readers.push(std::thread::Builder::new().spawn_scoped(scope, check));
        }
        let mut checksums = Vec::new();
        for reader in readers {
            checksums.extend(reader.ok()?.join().ok()??);
        }
        Some(combine(checksums.into_iter()))
    })
}
