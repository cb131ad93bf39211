//! A hash of the hashes of pieces, so that threads can check a file as they read it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use blake3::{Hash, Hasher};

/// Small enough to be hashed while it is still in the processor's cache.
const PIECE: usize = 1 << 18;

fn join(pieces: impl Iterator<Item = Hash>) -> Hash {
    let mut hasher = Hasher::new();
    pieces.for_each(|piece| _ = hasher.update(piece.as_bytes()));
    hasher.finalize()
}

pub fn digest(bytes: &[u8]) -> Hash {
    join(bytes.chunks(PIECE).map(blake3::hash))
}

/// Fills `bytes` from `offset` on, and gives their digest if they could all be read.
pub fn read_digesting(file: &File, offset: u64, bytes: &mut [u8], threads: usize) -> Option<Hash> {
    let share = bytes
        .len()
        .div_ceil(threads)
        .next_multiple_of(PIECE)
        .max(PIECE);
    let read = |(bytes, start): (&mut [u8], u64)| -> Option<Vec<Hash>> {
        let pieces = bytes.chunks_mut(PIECE).zip((start..).step_by(PIECE));
        pieces
            .map(|(piece, at)| {
                file.read_exact_at(piece, at)
                    .ok()
                    .map(|()| blake3::hash(piece))
            })
            .collect()
    };
    let shares: Option<Vec<_>> = std::thread::scope(|scope| {
        let shares = bytes.chunks_mut(share).zip((offset..).step_by(share));
        let readers: Vec<_> = shares
            .map(|share| std::thread::Builder::new().spawn_scoped(scope, move || read(share)))
            .collect();
        readers
            .into_iter()
            .map(|reader| reader.ok()?.join().ok()?)
            .collect()
    });
    Some(join(shares?.into_iter().flatten()))
}
