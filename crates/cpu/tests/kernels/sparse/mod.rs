//! Sparse attention: compressors, indexers, and attention to the keys that they give.

mod attention;
mod compressor;
mod indexer;

use std::ops::Range;

use ops::{Compressor, EntrySpec, Float, KeyPooling, LayerCacheSpec, RopeStyle};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Cpu;

use crate::sequence::window_layer;
use crate::{Tensor, exact_values, tensor};

/// The layers of the cache.
const WINDOW_LAYER: usize = 0;
const ENTRY_LAYER: usize = 1;
const ATTENTION_LAYER: usize = 2;

fn dims() -> impl Strategy<Value = usize> {
    select(vec![6, 16, 40])
}

fn chunk_sizes() -> impl Strategy<Value = usize> {
    select(vec![1, 2, 7, 33])
}

fn entry_layer(width: usize, tokens_per_entry: usize) -> LayerCacheSpec {
    LayerCacheSpec::Entries(EntrySpec {
        width,
        tokens_per_entry,
        window: None,
        float: Float::F16,
    })
}

/// Some rows of `values`.
fn rows(cpu: &mut Cpu, values: &[f32], width: usize, rows: &Range<usize>) -> Tensor {
    tensor(cpu, width, &values[rows.start * width..rows.end * width])
}

/// Entries that a test knows exactly, as all tokens of a run have the same row.
struct KnownEntries {
    values: Vec<f32>,
    dim: usize,
    run_len: usize,
}

impl KnownEntries {
    fn new(len: usize, dim: usize, run_len: usize, seed: u64) -> Self {
        Self {
            values: exact_values(len.div_ceil(run_len) * dim, seed),
            dim,
            run_len,
        }
    }

    fn entry(&self, index: usize) -> &[f32] {
        &self.values[index * self.dim..][..self.dim]
    }

    fn layers(&self) -> Vec<LayerCacheSpec> {
        vec![
            window_layer(self.dim, self.run_len),
            entry_layer(self.dim, self.run_len),
        ]
    }

    fn compressor(&self) -> Compressor<Cpu> {
        let mean = KeyPooling {
            window_layer: WINDOW_LAYER,
            position_bias: None,
            overlaps: false,
        };
        Compressor {
            cache_layer: ENTRY_LAYER,
            pooling: (self.run_len > 1).then_some(mean),
            norm: None,
            rope: None,
            rope_style: RopeStyle::Neox,
        }
    }

    fn inputs(&self, cpu: &mut Cpu, positions: &Range<usize>) -> Tensor {
        let rows = positions
            .clone()
            .map(|position| self.entry(position / self.run_len));
        tensor(cpu, self.dim, &Vec::from_iter(rows).concat())
    }
}
