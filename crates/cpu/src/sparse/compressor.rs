//! Pools runs of tokens into the entries of a cache.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use ops::{Batch, Compressor, Entries, Float, KeyPooling, MAX_HEAD_DIM, Slice};

use crate::Cpu;
use crate::activation::exp;
use crate::cache::CpuCache;
use crate::level::with_simd;
use crate::rowwise::{add, apply_rope, normalize};
use crate::simd::{LANES, Simd};
use crate::tensor::CpuTensor;
use crate::workers::Workers;

const MAX_F16: f32 = 65504.0;

pub fn compress(
    workers: &mut Workers,
    compressor: &Compressor<Cpu>,
    batch: &Batch,
    x: &CpuTensor,
    cache: &mut CpuCache,
) {
    let cache = &*cache;
    let level = workers.level;
    let rows: Vec<_> = batch.rows().collect();
    if let Some(pooling) = &compressor.pooling {
        let window = cache.spec.entries(pooling.window_layer);
        assert!(window.spec.float == Float::F32 && window.spec.width == x.columns);
        workers.for_each_row(rows.len(), 0, |row, _| {
            let (slice, position) = rows[row];
            // SAFETY: the entry is in bounds, aligned and this wide, and is this token's alone.
            let kept = unsafe {
                from_raw_parts_mut(cache.entry(&window, slice, position).cast(), x.columns)
            };
            kept.copy_from_slice(x.row(row));
        });
    }

    let entries = cache.spec.entries(compressor.cache_layer);
    let run_len = entries.spec.tokens_per_entry;
    workers.for_each_row(rows.len(), 0, |row, _| {
        let (slice, position) = rows[row];
        if !(position + 1).is_multiple_of(run_len) {
            return;
        }
        let positions = position + 1 - run_len..position + 1;
        let mut entry = [0.0; MAX_HEAD_DIM];
        let entry = &mut entry[..entries.spec.width];
        with_simd!(level, |s| {
            match &compressor.pooling {
                Some(pooling) => {
                    let window = cache.spec.entries(pooling.window_layer);
                    Run {
                        cache,
                        window,
                        slice,
                        positions: positions.clone(),
                    }
                    .pool(s, pooling, entry);
                }
                None => entry.copy_from_slice(x.row(row)),
            }
            if let Some(norm) = &compressor.norm {
                normalize(s, norm, entry);
            }
        });
        if let Some(rope) = &compressor.rope {
            let mut cos_sin = [0.0; MAX_HEAD_DIM];
            let cos_sin = &mut cos_sin[..2 * rope.inv_freq.len()];
            rope.cos_sin([positions.start as u32; 3], slice.rope_length, cos_sin);
            apply_rope(entry, cos_sin, compressor.rope_style, 1.0);
        }
        for value in entry.iter_mut() {
            *value = value.clamp(-MAX_F16, MAX_F16);
        }
        let start = cache.entry(&entries, slice, position / run_len);
        // SAFETY: the entry is in bounds, and only the last token of its run writes it.
        let stored = unsafe { from_raw_parts_mut(start, entries.spec.entry_bytes()) };
        stored.fill(0);
        Float::F16.encode_into(entry, stored);
    });
}

/// The tokens of one entry, whose rows are in the window.
struct Run<'a> {
    cache: &'a CpuCache,
    window: Entries,
    slice: &'a Slice,
    positions: Range<usize>,
}

impl Run<'_> {
    #[inline(always)]
    fn row(&self, position: usize) -> &[f32] {
        let start = self.cache.entry(&self.window, self.slice, position);
        // SAFETY: the entry is in bounds and aligned, and all of the step's have been written.
        unsafe { from_raw_parts(start.cast(), self.window.spec.width) }
    }

    /// `entry` begins as zeros.
    #[inline(always)]
    fn pool<S: Simd>(&self, s: S, pooling: &KeyPooling<Vec<f32>>, entry: &mut [f32]) {
        let run_len = self.positions.len();
        let Some(position_bias) = &pooling.position_bias else {
            for position in self.positions.clone() {
                add(entry, self.row(position), (run_len as f32).recip());
            }
            return;
        };
        let dim = entry.len();
        let half_row = self.window.spec.width / 2;
        let earlier = if pooling.overlaps { run_len } else { 0 };
        let positions = self.positions.start.saturating_sub(earlier)..self.positions.end;
        for (index, entry) in entry.chunks_mut(LANES).enumerate() {
            // An online softmax for each column.
            let mut maxima = s.splat(f32::MIN);
            let mut weight_sums = s.splat(0.0);
            let mut sums = s.splat(0.0);
            for position in positions.clone() {
                let is_own = position >= self.positions.start;
                let first = index * LANES + if is_own { half_row - dim } else { 0 };
                let columns = first..first + entry.len();
                let (values, logits) = self.row(position).split_at(half_row);
                let bias = &position_bias[position % run_len * half_row..][columns.clone()];
                let logits = s.add(s.load_padded(&logits[columns.clone()]), s.load_padded(bias));
                let new_maxima = s.max(maxima, logits);
                let rescale = exp(s, s.sub(maxima, new_maxima));
                let weights = exp(s, s.sub(logits, new_maxima));
                maxima = new_maxima;
                weight_sums = s.fma(weight_sums, rescale, weights);
                sums = s.fma(
                    sums,
                    rescale,
                    s.mul(weights, s.load_padded(&values[columns])),
                );
            }
            s.store_partial(s.div(sums, weight_sums), entry);
        }
    }
}
