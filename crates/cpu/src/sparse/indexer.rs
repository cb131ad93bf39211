//! Scores a sequence's entries with one token's queries, and keeps the best.
//!
//! Heads lie across the lanes, and a tile's entries are broadcast. Scores are never stored: each
//! task keeps only its best so far, so the memory does not grow with the context.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Zeroable, cast_slice_mut};
use ops::{Batch, Entries, IndexScoring, Indexer, MAX_INDEX_HEADS, Slice};

use super::read_entry;
use crate::cache::CpuCache;
use crate::level::with_simd;
use crate::simd::{LANES, Simd};
use crate::tensor::CpuTensor;
use crate::workers::{Line, Workers};

/// The entries in a tile.
const TILE: usize = 6;

pub fn select_keys(
    workers: &mut Workers,
    indexer: &Indexer,
    batch: &Batch,
    queries: &CpuTensor,
    weights: Option<&CpuTensor>,
    cache: &CpuCache,
    out: &mut CpuTensor,
) {
    let entries = cache.spec.entries(indexer.cache_layer);
    let selection = indexer.selection(entries.spec.tokens_per_entry);
    out.reshape(queries.rows, selection.width());
    let out = out.shared_rows();
    let level = workers.level;
    let rows: Vec<_> = batch.rows().collect();
    // With few rows, threads share each one's context.
    let num_splits = workers.threads().div_ceil(rows.len().max(1));
    let finished_splits: Vec<Mutex<Vec<Vec<TopK>>>> =
        rows.iter().map(|_| Mutex::default()).collect();
    let dim = entries.spec.width;
    let scratch_lines = (dim + 1) * indexer.num_heads.div_ceil(LANES) + TILE * dim.div_ceil(LANES);

    workers.for_each(rows.len() * num_splits, scratch_lines, |index, scratch| {
        let row = index / num_splits;
        let (slice, position) = rows[row];
        let token = Token {
            indexer,
            cache,
            entries,
            slice,
            num_entries: (position + 1) / entries.spec.tokens_per_entry,
            queries: queries.row(row),
            weights: weights.map(|weights| weights.row(row)),
        };
        let num_blocks = token.num_blocks();
        let split = index % num_splits;
        let blocks = num_blocks * split / num_splits..num_blocks * (split + 1) / num_splits;
        let mut best = vec![TopK::new(indexer.top_k); selection.groups];
        if num_blocks > indexer.top_k {
            with_simd!(level, |s| token.score(s, blocks, &mut best, scratch));
        } else {
            for group in &mut best {
                blocks.clone().for_each(|block| group.offer(block, 0.0));
            }
        }

        let mut finished = finished_splits[row]
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        finished.push(best);
        if finished.len() < num_splits {
            return;
        }
        let splits = std::mem::take(&mut *finished);
        let has_tail = indexer.scoring == IndexScoring::Lightning { selects_tail: true }
            && !(position + 1).is_multiple_of(selection.block_size);
        // SAFETY: only the task that finishes a row's last split writes it.
        let out = unsafe { out.slice(row, 0, selection.width()) };
        for (group, out) in out.chunks_exact_mut(selection.len).enumerate() {
            let mut blocks = TopK::merge(indexer.top_k, splits.iter().map(|split| &split[group]));
            blocks.extend(has_tail.then_some(num_blocks as u32));
            out.fill(-1.0);
            for (out, block) in out.iter_mut().zip(blocks) {
                *out = block as f32;
            }
        }
    });
}

struct Token<'a> {
    indexer: &'a Indexer,
    cache: &'a CpuCache,
    entries: Entries,
    slice: &'a Slice,
    /// Those that it can see.
    num_entries: usize,
    queries: &'a [f32],
    weights: Option<&'a [f32]>,
}

impl Token<'_> {
    #[inline(always)]
    fn entries_per_block(&self) -> usize {
        match self.indexer.scoring {
            IndexScoring::Lightning { .. } => 1,
            IndexScoring::BlockMax { block_size, .. } => block_size,
        }
    }

    #[inline(always)]
    fn num_blocks(&self) -> usize {
        self.num_entries.div_ceil(self.entries_per_block())
    }

    /// Offers each of `blocks` to each group's `best`.
    #[inline(always)]
    fn score<S: Simd>(&self, s: S, blocks: Range<usize>, best: &mut [TopK], scratch: &mut [Line]) {
        let dim = self.entries.spec.width;
        let head_lines = self.indexer.num_heads.div_ceil(LANES);
        let (queries, scratch) = scratch.split_at_mut(head_lines * dim);
        let (weights, keys) = scratch.split_at_mut(head_lines);
        let keys: &mut [f32] = cast_slice_mut(keys);
        self.transpose_queries(queries, weights);

        let block_size = self.entries_per_block();
        let end = self.num_entries.min(blocks.end * block_size);
        let mut products = [[s.splat(0.0); MAX_INDEX_HEADS / LANES]; TILE];
        let mut maxima = [s.splat(f32::NEG_INFINITY); MAX_INDEX_HEADS / LANES];
        for first in (blocks.start * block_size..end).step_by(TILE) {
            for (offset, key) in keys
                .chunks_exact_mut(dim.next_multiple_of(LANES))
                .enumerate()
            {
                let entry = (first + offset).min(end - 1);
                read_entry(s, self.cache, &self.entries, self.slice, entry, key);
            }
            let mut line = 0;
            while line < head_lines {
                // Two vectors of heads keep both FMA units busy, where there are the registers.
                if S::WIDE_ROWS >= TILE && line + 2 <= head_lines {
                    multiply::<S, 2>(s, queries, dim, keys, line, &mut products);
                    line += 2;
                } else {
                    multiply::<S, 1>(s, queries, dim, keys, line, &mut products);
                    line += 1;
                }
            }
            for (entry, products) in (first..end).zip(&products) {
                let products = &products[..head_lines];
                let IndexScoring::BlockMax { local_blocks, .. } = self.indexer.scoring else {
                    best[0].offer(entry, weighted_relu_sum(s, products, weights));
                    continue;
                };
                for (maximum, &product) in maxima.iter_mut().zip(products) {
                    *maximum = s.max(product, *maximum);
                }
                if (entry + 1).is_multiple_of(block_size) || entry + 1 == end {
                    let block = entry / block_size;
                    let is_local = block + local_blocks >= self.num_blocks();
                    for (head, best) in best.iter_mut().enumerate() {
                        let score = s.lanes(maxima[head / LANES])[head % LANES];
                        best.offer(block, if is_local { f32::INFINITY } else { score });
                    }
                    maxima.fill(s.splat(f32::NEG_INFINITY));
                }
            }
        }
    }

    /// Gives each sixteen heads a vector for each dimension, and one of weights.
    #[inline(always)]
    fn transpose_queries(&self, queries: &mut [Line], weights: &mut [Line]) {
        let dim = self.entries.spec.width;
        queries.fill(Line::zeroed());
        weights.fill(Line::zeroed());
        for (head, query) in self.queries.chunks_exact(dim).enumerate() {
            weights[head / LANES].0[head % LANES] = self.weights.map_or(1.0, |all| all[head]);
            for (line, &value) in queries[head / LANES * dim..].iter_mut().zip(query) {
                line.0[head % LANES] = value;
            }
        }
    }
}

/// The products of a tile's keys with `C` vectors of heads, from `line` on.
#[inline(always)]
fn multiply<S: Simd, const C: usize>(
    s: S,
    queries: &[Line],
    dim: usize,
    keys: &[f32],
    line: usize,
    products: &mut [[S::V; MAX_INDEX_HEADS / LANES]; TILE],
) {
    let queries: [_; C] = std::array::from_fn(|c| &queries[(line + c) * dim..][..dim]);
    let keys: [_; TILE] = std::array::from_fn(|r| &keys[r * dim.next_multiple_of(LANES)..][..dim]);
    let mut sums = [[s.splat(0.0); C]; TILE];
    for index in 0..dim {
        for r in 0..TILE {
            for c in 0..C {
                sums[r][c] = s.fma(
                    s.load(&queries[c][index].0),
                    s.splat(keys[r][index]),
                    sums[r][c],
                );
            }
        }
    }
    for r in 0..TILE {
        products[r][line..line + C].copy_from_slice(&sums[r]);
    }
}

#[inline(always)]
fn weighted_relu_sum<S: Simd>(s: S, products: &[S::V], weights: &[Line]) -> f32 {
    let mut sums = s.splat(0.0);
    for (&product, weights) in products.iter().zip(weights) {
        sums = s.fma(s.max(s.splat(0.0), product), s.load(&weights.0), sums);
    }
    s.reduce_sum(sums)
}

#[derive(Clone, Copy)]
struct Candidate {
    score: f32,
    block: u32,
}

impl Candidate {
    /// A total order, so that the choice does not depend on how a context was split.
    fn best_first(&self, other: &Self) -> Ordering {
        other
            .score
            .total_cmp(&self.score)
            .then(self.block.cmp(&other.block))
    }
}

/// The best `k` of the blocks offered so far, among up to as many others.
#[derive(Clone)]
struct TopK {
    k: usize,
    candidates: Vec<Candidate>,
    /// One that `k` others are known to beat.
    beaten: Option<Candidate>,
}

impl TopK {
    fn new(k: usize) -> Self {
        Self {
            k,
            candidates: Vec::new(),
            beaten: None,
        }
    }

    #[inline]
    fn offer(&mut self, block: usize, score: f32) {
        let candidate = Candidate {
            score,
            block: block as u32,
        };
        if self
            .beaten
            .is_none_or(|beaten| candidate.best_first(&beaten).is_lt())
        {
            self.candidates.push(candidate);
            if self.candidates.len() == 2 * self.k {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        if self.candidates.len() > self.k {
            let (_, beaten, _) = self
                .candidates
                .select_nth_unstable_by(self.k, Candidate::best_first);
            self.beaten = Some(*beaten);
            self.candidates.truncate(self.k);
        }
    }

    /// The best blocks of all parts, in rising order.
    fn merge<'a>(k: usize, parts: impl Iterator<Item = &'a Self>) -> Vec<u32> {
        let mut all = Self::new(k);
        all.candidates
            .extend(parts.flat_map(|part| &part.candidates));
        all.prune();
        let mut blocks: Vec<u32> = all.candidates.iter().map(|best| best.block).collect();
        blocks.sort_unstable();
        blocks
    }
}
