//! What comes before attention: queries and keys are normed and rotated, and keys and values cached.

use ops::{BLOCK_TOKENS, Batch};

use super::{Layer, Task};
use crate::cache::Cache;
use crate::level::with_simd;
use crate::memory::{SharedRows, Tensor};
use crate::rowwise::{normalize, rotate};
use crate::simd::{LANES, Simd, prefetch};
use crate::workers::Workers;

/// Tokens times KV heads that are not worth waking another core for.
const FEW_HEADS: usize = 8;

impl Layer<'_> {
    pub fn store(&self, workers: &mut Workers, batch: &Batch, angles: Option<&Tensor>, qkv: &mut Tensor) {
        let tasks = self.tasks(batch, |slice, _| {
            let end = slice.start + slice.len;
            let blocks = slice.start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
            blocks.map(move |block| slice.start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS))
        });
        let together = if qkv.rows * self.kv_heads.len() <= FEW_HEADS { FEW_HEADS } else { 1 };
        let (level, qkv) = (workers.level, qkv.shared_rows());
        workers.for_each(tasks.len().div_ceil(together), 0, |index, _| {
            for task in tasks[index * together..].iter().take(together) {
                with_simd!(level, s => s.enter(#[inline(always)] || self.store_block(s, task, angles, &qkv)));
            }
        });
    }

    #[inline(always)]
    fn store_block<S: Simd>(&self, s: S, task: &Task, angles: Option<&Tensor>, qkv: &SharedRows) {
        let heads = self.attention.heads;
        let (page, queries) = (self.page(task, task.range.start / BLOCK_TOKENS), self.queries_of(task.kv_head));
        // SAFETY: the page is in bounds. One sequence writes to a block, and one task to each head's page in it.
        let page = unsafe { std::slice::from_raw_parts_mut(page, 2 * Cache::half_page_bytes(&self.cache.spec)) };
        for position in task.range.clone() {
            let row = task.first_row + position - task.slice.start;
            // SAFETY: in these rows, the columns of this KV head and of its queries belong to this task.
            let (queries, key, value) = unsafe {
                (
                    qkv.slice(row, queries.start * heads.dim, queries.len() * heads.dim),
                    qkv.slice(row, heads.key_column(task.kv_head), heads.dim),
                    qkv.slice(row, heads.value_column(task.kv_head), heads.dim),
                )
            };
            // The rows lie too far apart for the processor to see that the next ones are coming.
            for vector in [&*queries, key, value] {
                vector.chunks(LANES).for_each(|line| prefetch(line.as_ptr().wrapping_add(2 * qkv.stride).cast(), true));
            }
            for (kind, vectors) in [queries, &mut *key].into_iter().enumerate() {
                for head in vectors.chunks_exact_mut(heads.dim) {
                    if let Some(norms) = &self.attention.qk_norms {
                        normalize(s, &norms[kind], head);
                    }
                    if let Some(angles) = angles {
                        rotate(head, angles.row(row));
                    }
                }
            }
            self.cache.write(page, position, key, value, self.kv_scales);
        }
    }
}
