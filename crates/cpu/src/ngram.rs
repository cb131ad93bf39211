//! Looks up n-gram embeddings.

use ops::{Batch, Float, NgramHash};

use crate::cache::CpuCache;
use crate::gemm::CpuLinear;

/// Caches the step's tokens, and gives each one's rows of the table.
pub fn table_rows(
    hash: &NgramHash<Vec<f32>>,
    batch: &Batch,
    cache: &mut CpuCache,
) -> Vec<Vec<u32>> {
    let history = cache.spec.entries(hash.cache_layer);
    assert_eq!(history.spec.float, Float::F32);
    let mut rows = Vec::new();
    for ((slice, position), &token) in batch.rows().zip(&batch.tokens) {
        let slot = |position| cache.entry(&history, slice, position).cast::<u32>();
        // SAFETY: an entry is in bounds and aligned, and the cache is borrowed mutably.
        unsafe { slot(position).write(token) };
        let tokens = (0..hash.ngram_size).map(|age| match position.checked_sub(age) {
            // SAFETY: as above.
            Some(earlier) => unsafe { slot(earlier).read() },
            None => hash.eos_token_id,
        });
        rows.push(hash.rows(&hash.multipliers, tokens));
    }
    rows
}

/// Writes the embeddings that this rank has, each in its head's place.
pub fn look_up(table: &CpuLinear, ids: &[u32], out: &mut [f32]) {
    let head_dim = out.len() / ids.len();
    for (&id, out) in ids.iter().zip(out.chunks_exact_mut(head_dim)) {
        let id = id as usize;
        let index = table.parts.partition_point(|part| part.columns().end <= id);
        if let Some(part) = table.parts.get(index).filter(|part| part.column <= id) {
            part.weight
                .unpack_row(id - part.column)
                .dequantize_row(0, out);
        }
    }
}
