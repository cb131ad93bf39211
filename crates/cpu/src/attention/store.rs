//! What comes before attention: QK norms and RoPE, and then vLLM's `reshape_and_cache`.

use std::slice::from_raw_parts_mut;

use ops::{BLOCK_TOKENS, Batch, KvSource, Norm};

use super::{AttentionTask, PagedAttention};
use crate::Cpu;
use crate::level::with_simd;
use crate::rowwise::{apply_rope, normalize};
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::Workers;

/// Tokens times KV heads that are not worth waking another core for.
const FEW_HEADS: usize = 8;

impl PagedAttention<'_> {
    pub fn rope_and_cache_kv(
        &self,
        workers: &mut Workers,
        batch: &Batch,
        cos_sin: Option<&CpuTensor>,
        qkv: &mut CpuTensor,
    ) {
        let tasks = self.tasks(batch, |slice, _| {
            let end = slice.start + slice.len;
            let blocks = slice.start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
            blocks.map(move |block| {
                slice.start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS)
            })
        });
        let blocks_per_task = if qkv.rows * self.local_heads.kv.len() <= FEW_HEADS {
            FEW_HEADS
        } else {
            1
        };
        let level = workers.level;
        let qkv = qkv.shared_rows();
        workers.for_each(tasks.len().div_ceil(blocks_per_task), 0, |index, _| {
            for task in tasks[index * blocks_per_task..]
                .iter()
                .take(blocks_per_task)
            {
                with_simd!(level, |s| self.store_block(s, task, cos_sin, &qkv));
            }
        });
    }

    #[inline(always)]
    fn store_block<S: Simd>(
        &self,
        s: S,
        task: &AttentionTask,
        cos_sin: Option<&CpuTensor>,
        qkv: &SharedRows,
    ) {
        let attention = self.attention;
        let heads = attention.heads;
        let has_keys = attention.kv_source != KvSource::Shared;
        let has_values = attention.kv_source == KvSource::Own;
        let page = self.page(task, task.range.start / BLOCK_TOKENS);
        let query_heads = self.query_heads_of(task.kv_head);
        let opens_block =
            task.range.start.is_multiple_of(BLOCK_TOKENS) && task.range.len() < BLOCK_TOKENS;
        if opens_block && has_keys && self.cache.spec.has_mixed_blocks() {
            // Unwritten values are multiplied by zero, so they must not read as NaN.
            // SAFETY: the page is in bounds, belongs to this task, and holds no position yet.
            unsafe { page.write_bytes(0, self.pages.page_bytes) };
        }
        for position in task.range.clone() {
            let row = task.first_row + position - task.slice.start;
            let cos_sin = cos_sin.map(|cos_sin| cos_sin.row(row));
            // SAFETY: in these rows, the columns of this KV head and of its queries belong to this
            // task.
            let queries = unsafe {
                qkv.slice(
                    row,
                    query_heads.start * heads.dim,
                    query_heads.len() * heads.dim,
                )
            };
            self.norm_and_rope(s, queries, attention.q_norm.as_ref(), cos_sin, qkv.stride);
            if let Some(query_scale) = attention.options.query_scale {
                let factor = query_scale.at(position);
                for value in queries.iter_mut() {
                    *value *= factor;
                }
            }
            if !has_keys {
                continue;
            }
            // SAFETY: as above.
            let key = unsafe { qkv.slice(row, heads.key_column(task.kv_head), heads.dim) };
            self.norm_and_rope(s, key, attention.k_norm.as_ref(), cos_sin, qkv.stride);
            let mut was_non_finite = clear_non_finite(key);
            let mut value = None;
            if has_values {
                // SAFETY: as for the key.
                let own = unsafe { qkv.slice(row, heads.value_column(task.kv_head), heads.dim) };
                self.norm_and_rope(s, own, attention.v_norm.as_ref(), None, qkv.stride);
                was_non_finite |= clear_non_finite(own);
                value = Some(own);
            }
            // SAFETY: the page is in bounds. One sequence writes to a block, and one task to each
            // head's page in it.
            let page = unsafe { from_raw_parts_mut(page, self.pages.page_bytes) };
            self.write_position(s, page, position % BLOCK_TOKENS, key, value);
            // The cache has been kept clean, so the token's own query must show the overflow.
            if was_non_finite {
                queries.fill(f32::NAN);
            }
        }
    }

    /// With MLA there is no value.
    #[inline(always)]
    fn write_position<S: Simd>(
        &self,
        s: S,
        page: &mut [u8],
        slot: usize,
        key: &mut [f32],
        value: Option<&mut [f32]>,
    ) {
        let layout = &self.layout;
        if layout.codec.is_integer() {
            let value = value.expect("the plan gives MLA a cache of floats");
            return layout.write_quantized(s, page, slot, key, value);
        }
        let mut buffer = [0; _];
        let bytes = layout.position_bytes(&mut buffer);
        layout.encode(key, self.k_scale, bytes);
        layout.write_key(page, slot, bytes);
        if let Some(value) = value {
            layout.encode(value, self.v_scale, bytes);
            layout.write_value(&mut page[layout.values_offset..], slot, bytes);
        }
    }

    /// On each of some neighbouring heads, in a tensor whose rows are `row_stride` apart.
    #[inline(always)]
    fn norm_and_rope<S: Simd>(
        &self,
        s: S,
        heads: &mut [f32],
        norm: Option<&Norm<Cpu>>,
        cos_sin: Option<&[f32]>,
        row_stride: usize,
    ) {
        let dim = self.attention.heads.dim;
        let options = &self.attention.options;
        // The rows lie too far apart for the hardware prefetcher.
        for line in heads.chunks(LANES) {
            prefetch(
                line.as_ptr().wrapping_add(2 * row_stride).cast(),
                CacheLevel::L1,
            );
        }
        for head in heads.chunks_exact_mut(dim) {
            if let Some(norm) = norm.filter(|_| !options.norms_after_rope) {
                normalize(s, norm, &mut head[dim - norm.weight.len()..]);
            }
            if let Some(cos_sin) = cos_sin {
                apply_rope(head, cos_sin, options.rope_style, 1.0);
            }
            if let Some(norm) = norm.filter(|_| options.norms_after_rope) {
                normalize(s, norm, head);
            }
        }
    }
}

/// Zeroes what is not finite, and says whether there was any. Earlier positions multiply this one
/// by zero, which must give zero.
#[inline(always)]
fn clear_non_finite(values: &mut [f32]) -> bool {
    let mut found = false;
    for value in values {
        let is_finite = value.abs() < 1e38;
        *value = if is_finite { *value } else { 0.0 };
        found |= !is_finite;
    }
    found
}
