//! The case for the indexer of sparse attention. Its entries show only in what it selects, so the
//! inputs are such that rounding does not change that.

use std::sync::Arc;

use ops::{
    Backend, Batch, CacheSpec, Compressor, EntrySpec, Float, IndexScoring, Indexer, KeyPooling,
    KvCacheDtype, LayerCacheSpec, NormKind, Result, RopeStyle, Slice,
};

use super::harness::{Harness, random_values, rope};

/// More than the sixteen of a tile.
const HEADS: usize = 19;
/// More than the threads that select, so that they take several turns.
const CONTEXT: usize = 300;
const RUN: usize = 3;
/// The layers of the cache.
const EXACT: usize = 0;
const WINDOW: usize = 1;
const POOLED: usize = 2;

/// -1, 0 and 1, whose products are exact and often equal.
fn small_integers(count: usize, seed: u64) -> Vec<f32> {
    let values = random_values(count, seed).into_iter();
    values.map(f32::round).collect()
}

impl<B: Backend> Harness<'_, B> {
    pub fn indexer(&mut self, dim: usize) -> Result<()> {
        let entries = |width, tokens_per_entry, window, float| {
            LayerCacheSpec::Entries(EntrySpec {
                width,
                tokens_per_entry,
                window,
                float,
            })
        };
        let layers = [
            entries(dim, 1, None, Float::F16),
            entries(2 * dim, 1, Some(RUN), Float::F32),
            entries(dim, RUN, None, Float::F16),
        ];
        let spec = CacheSpec::whole(&layers, KvCacheDtype::Bf16);
        let pages = CONTEXT.div_ceil(ops::BLOCK_TOKENS) + 1;
        let groups = spec.groups.windows.len();
        let mut cache = self.backend.alloc_cache(&spec, groups * pages)?;
        let table = |group| {
            (group * pages..(group + 1) * pages)
                .rev()
                .map(|id| id as u32)
        };
        let tables = Arc::new(Vec::from_iter(
            (0..groups).map(|group| table(group).collect()),
        ));
        let batch = |slices: &[(usize, usize)]| Batch {
            slices: slices
                .iter()
                .map(|&(start, len)| Slice::causal(start, len, Arc::clone(&tables)))
                .collect(),
            ..Batch::default()
        };

        let exact = Compressor {
            cache_layer: EXACT,
            pooling: None,
            norm: None,
            rope: None,
            rope_style: RopeStyle::Neox,
        };
        let keys = self.tensor_from(dim, &small_integers(CONTEXT * dim, 1))?;
        self.backend
            .compress(&exact, &batch(&[(0, CONTEXT)]), &keys, &mut cache);
        // Tokens that keep all keys, that just drop one, and that drop most.
        let tokens = batch(&[(2, 1), (19, 2), (CONTEXT - 1, 1)]);
        let queries = self.tensor_from(HEADS * dim, &small_integers(4 * HEADS * dim, 2))?;
        let weights = self.tensor_from(HEADS, &small_integers(4 * HEADS, 3))?;
        let mut out = self.backend.alloc_tensor(16, 64)?;
        let lightning = Indexer {
            cache_layer: EXACT,
            num_heads: HEADS,
            top_k: 20,
            scoring: IndexScoring::Lightning {
                selects_tail: false,
            },
        };
        self.backend.select_keys(
            &lightning,
            &tokens,
            &queries,
            Some(&weights),
            &cache,
            &mut out,
        );
        self.record(&out);
        let block_max = Indexer {
            top_k: 3,
            scoring: IndexScoring::BlockMax {
                block_size: 44,
                local_blocks: 1,
            },
            ..lightning
        };
        let last = batch(&[(CONTEXT - 1, 1)]);
        let query = self.tensor_from(HEADS * dim, &small_integers(HEADS * dim, 4))?;
        self.backend
            .select_keys(&block_max, &last, &query, None, &cache, &mut out);
        self.record(&out);

        let pooled = Compressor {
            cache_layer: POOLED,
            pooling: Some(KeyPooling {
                window_layer: WINDOW,
                position_bias: Some(self.vector(RUN * dim, 0.0)?),
                overlaps: false,
            }),
            norm: Some(self.norm(NormKind::Layer, dim)?),
            rope: (dim >= 4).then(|| Arc::new(rope(dim / 4))),
            rope_style: RopeStyle::Neox,
        };
        // A run spans the two steps, and two blocks.
        for (start, len) in [(0, 32), (32, 16)] {
            let rows = self.random(len, 2 * dim)?;
            self.backend
                .compress(&pooled, &batch(&[(start, len)]), &rows, &mut cache);
            // This waits for the GPU, which still reads the rows.
            self.record(&rows);
        }
        // Each query reads one column.
        let rows = 12;
        let mut one_hot = vec![0.0; rows * dim];
        for row in 0..rows {
            one_hot[row * dim + row * dim / rows] = 1.0;
        }
        let queries = self.tensor_from(dim, &one_hot)?;
        let with_tail = Indexer {
            cache_layer: POOLED,
            num_heads: 1,
            top_k: 4,
            scoring: IndexScoring::Lightning { selects_tail: true },
        };
        let tokens = batch(&[(48 - rows, rows)]);
        self.backend
            .select_keys(&with_tail, &tokens, &queries, None, &cache, &mut out);
        self.record(&out);
        Ok(())
    }
}
