//! The inputs are multiples of 1/8, so scores are exact, and many tie.

use ops::{Backend, IndexScoring, Indexer, KvCacheDtype};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use super::{ENTRY_LAYER, KnownEntries, chunk_sizes, dims, rows};
use crate::sequence::Sequence;
use crate::{MAX_ROWS, cases, cpu, dot, download, exact_values, tensor, top_k, widen};

struct Case {
    indexer: Indexer,
    entries: KnownEntries,
    len: usize,
    queries: Vec<f32>,
    weights: Option<Vec<f32>>,
}

impl Case {
    fn new(indexer: Indexer, len: usize, dim: usize, run_len: usize, seed: u64) -> Self {
        let heads = len * indexer.num_heads;
        Self {
            indexer,
            entries: KnownEntries::new(len, dim, run_len, seed),
            len,
            queries: exact_values(heads * dim, seed ^ 1),
            weights: (!seed.is_multiple_of(3)).then(|| exact_values(heads, seed ^ 2)),
        }
    }

    fn run(&self, level: Level, threads: usize, chunk_size: usize) -> Vec<f32> {
        let Self {
            indexer, entries, ..
        } = self;
        let cpu = &mut cpu(level, threads);
        let mut sequence = Sequence::new(cpu, &entries.layers(), KvCacheDtype::Bf16, self.len);
        let mut out = tensor(cpu, indexer.selection(entries.run_len).width(), &[]);
        let mut selected = Vec::new();
        for (positions, batch) in sequence.chunks(chunk_size) {
            let x = entries.inputs(cpu, &positions);
            let queries = rows(
                cpu,
                &self.queries,
                indexer.num_heads * entries.dim,
                &positions,
            );
            let weights = self
                .weights
                .as_ref()
                .map(|weights| rows(cpu, weights, indexer.num_heads, &positions));
            cpu.compress(&entries.compressor(), &batch, &x, &mut sequence.cache);
            cpu.select_keys(
                indexer,
                &batch,
                &queries,
                weights.as_ref(),
                &sequence.cache,
                &mut out,
            );
            selected.extend(download(cpu, &out));
        }
        selected
    }

    /// Of one head's query with each entry that its token can see.
    fn products(&self, position: usize, head: usize) -> Vec<f64> {
        let KnownEntries { dim, run_len, .. } = self.entries;
        let query = widen(&self.queries[(position * self.indexer.num_heads + head) * dim..][..dim]);
        let visible = &self.entries.values[..(position + 1) / run_len * dim];
        widen(visible)
            .chunks(dim)
            .map(|entry| dot(&query, entry))
            .collect()
    }

    /// The blocks that a token selects for one group of heads.
    fn select(&self, position: usize, group: usize) -> Vec<usize> {
        let Indexer {
            num_heads,
            top_k: k,
            ..
        } = self.indexer;
        let run_len = self.entries.run_len;
        match self.indexer.scoring {
            IndexScoring::Lightning { selects_tail } => {
                let mut scores = vec![0.0; (position + 1) / run_len];
                for head in 0..num_heads {
                    let weight = self
                        .weights
                        .as_ref()
                        .map_or(1.0, |weights| weights[position * num_heads + head]);
                    for (score, product) in scores.iter_mut().zip(self.products(position, head)) {
                        *score += f64::from(weight) * product.max(0.0);
                    }
                }
                let mut blocks = top_k(&scores, k);
                if selects_tail && scores.len() * run_len <= position {
                    blocks.push(scores.len());
                }
                blocks
            }
            IndexScoring::BlockMax {
                block_size,
                local_blocks,
            } => {
                let largest = |block: &[f64]| block.iter().copied().fold(f64::MIN, f64::max);
                let mut scores: Vec<f64> = self
                    .products(position, group)
                    .chunks(block_size)
                    .map(largest)
                    .collect();
                let first_local = scores.len().saturating_sub(local_blocks);
                scores[first_local..].fill(f64::INFINITY);
                top_k(&scores, k)
            }
        }
    }

    fn check(&self, threads: usize, chunk_size: usize) {
        let selection = self.indexer.selection(self.entries.run_len);
        let mut expected = Vec::new();
        for position in 0..self.len {
            for group in 0..selection.groups {
                let mut blocks = self.select(position, group);
                blocks.sort_unstable();
                expected.extend(
                    (0..selection.len)
                        .map(|index| blocks.get(index).map_or(-1.0, |&block| block as f32)),
                );
            }
        }
        for level in Level::available() {
            assert!(self.run(level, 1, MAX_ROWS) == expected, "{level:?}");
            assert!(
                self.run(level, threads, chunk_size) == expected,
                "{level:?}"
            );
        }
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn the_lightning_indexer_selects_the_best_entries_in_any_chunks(
        num_heads in select(vec![1, 3, 16, 20, 50]),
        top_k in 1..12usize,
        selects_tail: bool,
        (len, dim, run_len) in (1..130usize, dims(), select(vec![1, 1, 3, 4])),
        (threads, chunk_size, seed) in (1..5usize, chunk_sizes(), any::<u64>()),
    ) {
        let scoring = IndexScoring::Lightning { selects_tail };
        let indexer = Indexer { cache_layer: ENTRY_LAYER, num_heads, top_k, scoring };
        Case::new(indexer, len, dim, run_len, seed).check(threads, chunk_size);
    }

    #[test]
    fn each_head_selects_the_blocks_with_its_best_entries_in_any_chunks(
        num_heads in select(vec![1, 3, 20]),
        top_k in 2..6usize,
        block_size in select(vec![1, 4, 7, 32]),
        local_blocks in 0..3usize,
        (len, dim) in (1..130usize, dims()),
        (threads, chunk_size, seed) in (1..5usize, chunk_sizes(), any::<u64>()),
    ) {
        let scoring = IndexScoring::BlockMax { block_size, local_blocks };
        let indexer = Indexer { cache_layer: ENTRY_LAYER, num_heads, top_k, scoring };
        Case::new(indexer, len, dim, 1, seed).check(threads, chunk_size);
    }
}
