//! What comes before attention: queries and keys are normed and rotated, and keys and values
//! cached.

use ops::{BLOCK_TOKENS, Batch, KvSource};

use super::{Layer, Task};
use crate::level::with_simd;
use crate::memory::{SharedRows, Tensor};
use crate::rowwise::{normalize, rotate};
use crate::simd::{LANES, Simd, prefetch};
use crate::workers::Workers;

/// Tokens times KV heads that are not worth waking another core for.
const FEW_HEADS: usize = 8;

impl Layer<'_> {
    pub fn store(
        &self,
        workers: &mut Workers,
        batch: &Batch,
        angles: Option<&Tensor>,
        qkv: &mut Tensor,
    ) {
        let tasks = self.tasks(batch, |slice, _| {
            let end = slice.start + slice.len;
            let blocks = slice.start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS);
            blocks.map(move |block| {
                slice.start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS)
            })
        });
        let together = if qkv.rows * self.kv_heads.len() <= FEW_HEADS {
            FEW_HEADS
        } else {
            1
        };
        let level = workers.level;
        let qkv = qkv.shared_rows();
        workers.for_each(tasks.len().div_ceil(together), 0, |index, _| {
            for task in tasks[index * together..].iter().take(together) {
                with_simd!(level, s => s.enter(#[inline(always)] || self.store_block(s, task, angles, &qkv)));
            }
        });
    }

    #[inline(always)]
    fn store_block<S: Simd>(&self, s: S, task: &Task, angles: Option<&Tensor>, qkv: &SharedRows) {
        let heads = self.attention.heads;
        let norms = [
            &self.attention.q_norm,
            &self.attention.k_norm,
            &self.attention.v_norm,
        ];
        let page = self.page(task, task.range.start / BLOCK_TOKENS);
        let queries = self.queries_of(task.kv_head);
        let [key_len, value_len] = match self.attention.kv_source {
            KvSource::Own => [heads.dim; 2],
            KvSource::Mla => [heads.dim, 0],
            KvSource::Shared => [0; 2],
        };
        let is_begun =
            task.range.start.is_multiple_of(BLOCK_TOKENS) && task.range.len() < BLOCK_TOKENS;
        if is_begun && key_len > 0 && self.cache.spec.groups.state_blocks > 0 {
            // Unwritten values are multiplied by zero, and the block may have held a state, whose
            // bits can read as NaN.
            // SAFETY: the page is in bounds, belongs to this task, and holds no position yet.
            unsafe { page.write_bytes(0, self.half_page * (1 + usize::from(value_len > 0))) };
        }
        for position in task.range.clone() {
            let row = task.first_row + position - task.slice.start;
            let angles = angles.map(|angles| angles.row(row));
            let parts = [
                (queries.start * heads.dim, queries.len() * heads.dim),
                (heads.key_column(task.kv_head), key_len),
                (heads.value_column(task.kv_head), value_len),
            ];
            let mut is_damaged = false;
            for (kind, (column, len)) in parts
                .into_iter()
                .enumerate()
                .filter(|(_, (_, len))| *len > 0)
            {
                // SAFETY: in these rows, the columns of this KV head and of its queries belong to
                // this task.
                let part = unsafe { qkv.slice(row, column, len) };
                // The rows lie too far apart for the processor to see that the next ones are
                // coming.
                part.chunks(LANES).for_each(|line| {
                    prefetch(line.as_ptr().wrapping_add(2 * qkv.stride).cast(), true)
                });
                for head in part.chunks_exact_mut(heads.dim) {
                    if let Some(norm) = norms[kind] {
                        normalize(s, norm, &mut head[heads.dim - norm.weight.len()..]);
                    }
                    if let Some(angles) = angles.filter(|_| kind < 2) {
                        rotate(head, angles);
                    }
                }
                if let Some(half) = kind.checked_sub(1) {
                    is_damaged |= clear_non_finite(part);
                    // SAFETY: the page is in bounds. One sequence writes to a block, and one task
                    // to each head's page in it.
                    let room = unsafe {
                        std::slice::from_raw_parts_mut(
                            page.add(half * self.half_page),
                            self.half_page,
                        )
                    };
                    match half {
                        0 => self
                            .cache
                            .write_key(room, position, part, self.kv_scales[0]),
                        _ => self
                            .cache
                            .write_value(room, position, part, self.kv_scales[1]),
                    }
                }
            }
            if is_damaged {
                // SAFETY: as above.
                unsafe { qkv.slice(row, parts[0].0, parts[0].1) }.fill(f32::NAN);
            }
        }
    }
}

/// Earlier positions multiply this one by zero, which must give zero. So only the token's own query
/// shows the damage.
#[inline(always)]
fn clear_non_finite(values: &mut [f32]) -> bool {
    let mut was_damaged = false;
    for value in values {
        let is_finite = value.abs() < 1e38;
        *value = if is_finite { *value } else { 0.0 };
        was_damaged = was_damaged | !is_finite;
    }
    was_damaged
}
