//! One partition of a context, as the products read it.

use std::ops::Range;
use std::ptr::null;
use std::slice::from_raw_parts;

use bytemuck::Zeroable;
use ops::BLOCK_TOKENS;

use super::quantize::Scales;
use super::softmax::SoftmaxState;
use super::{AttentionTask, PARTITION_BLOCKS, PARTITION_SIZE, PagedAttention};
use crate::simd::{CacheLevel, LANES, LINE, Simd, prefetch};
use crate::workers::Line;

const PARTITION_STRIPS: usize = PARTITION_SIZE / LANES;
/// An odd number, so that rows do not crowd into the same cache sets.
pub const SCORE_LINES: usize = PARTITION_STRIPS + 1;

/// One query's scores, and then its weights in their place.
pub type ScoreRow = [Line; SCORE_LINES];

pub struct Partition {
    pub start: usize,
    pub keys: [*const u8; PARTITION_BLOCKS],
    pub values: [*const u8; PARTITION_BLOCKS],
    /// The pages to prefetch for the partition after it.
    pub next: [*const u8; PARTITION_BLOCKS],
    /// For each strip, if the pages hold integers.
    pub scales: [Scales; PARTITION_STRIPS],
}

impl Partition {
    #[inline(always)]
    pub fn empty() -> Self {
        Self {
            start: 0,
            keys: [null(); _],
            values: [null(); _],
            next: [null(); _],
            scales: [Scales::zeroed(); _],
        }
    }

    /// The blocks from the first to the last that any of some consecutive rows sees.
    #[inline(always)]
    pub fn blocks_seen_by(&self, rows: &[SoftmaxState]) -> Range<usize> {
        let clamp = |position: usize| position.saturating_sub(self.start).min(PARTITION_SIZE);
        clamp(rows[0].start) / BLOCK_TOKENS..clamp(rows[rows.len() - 1].end).div_ceil(BLOCK_TOKENS)
    }
}

impl PagedAttention<'_> {
    /// Finds a partition's pages in the cache. An MLA cache has only keys, which are transposed
    /// into `staged` to serve as values.
    #[inline(always)]
    pub(super) fn find_pages(
        &self,
        task: &AttentionTask,
        partition: &mut Partition,
        staged: &mut [u8],
    ) {
        let keys = self.pages(task, partition.start / PARTITION_SIZE);
        let mut values = keys.map(|keys| keys.wrapping_add(self.layout.values_offset));
        if self.pages.spec.is_mla {
            let pages = staged.chunks_exact_mut(self.layout.key_bytes);
            for (block, value_page) in pages.enumerate().take(keys.len()) {
                if block > 0 && keys[block] == keys[block - 1] {
                    values[block] = values[block - 1];
                    continue;
                }
                // SAFETY: the page is in bounds, and nothing writes to the cache while rows attend.
                let key_page = unsafe { from_raw_parts(keys[block], self.layout.key_bytes) };
                self.layout.transpose_keys(key_page, value_page);
                values[block] = value_page.as_ptr();
            }
        }
        partition.keys = keys;
        partition.values = values;
    }

    /// Reads the scales of some of a partition's blocks, and prefetches those of the next.
    #[inline(always)]
    pub(super) fn read_scales<S: Simd>(
        &self,
        s: S,
        blocks: Range<usize>,
        partition: &mut Partition,
    ) {
        let layout = &self.layout;
        for block in blocks {
            // SAFETY: a row sees the block, so it has a page, which nothing writes while rows attend.
            let page = unsafe { from_raw_parts(partition.keys[block], layout.values_offset) };
            for strip in 0..2 {
                partition.scales[2 * block + strip] = layout.read_scales(s, page, strip);
            }
        }
        for page in partition.next {
            for offset in (layout.key_bytes..layout.values_offset).step_by(LINE) {
                prefetch(page.wrapping_add(offset), CacheLevel::L2);
            }
        }
    }
}
