//! One sequence in a paged cache, for kernels that take it a chunk at a time.

use std::ops::Range;
use std::sync::Arc;

use ops::{
    BLOCK_TOKENS, Batch, CacheSpec, Device, EntrySpec, Float, KvCacheDtype, LayerCacheSpec, Slice,
};
use tokenmill_cpu::Cpu;

pub struct Sequence {
    pub cache: <Cpu as Device>::Cache,
    len: usize,
    windows: Vec<Option<usize>>,
    block_tables: Vec<Vec<u32>>,
}

impl Sequence {
    pub fn new(cpu: &mut Cpu, layers: &[LayerCacheSpec], dtype: KvCacheDtype, len: usize) -> Self {
        let spec = CacheSpec::whole(layers, dtype);
        let blocks_per_group = len.div_ceil(BLOCK_TOKENS);
        let num_blocks = spec.groups.windows.len() * blocks_per_group;
        let mut blocks: Vec<u32> = (0..num_blocks as u32).collect();
        fastrand::Rng::with_seed(len as u64).shuffle(&mut blocks);
        Self {
            cache: cpu.alloc_cache(&spec, num_blocks).unwrap(),
            len,
            windows: spec.groups.windows,
            block_tables: blocks.chunks(blocks_per_group).map(Vec::from).collect(),
        }
    }

    /// Each chunk's positions, and its batch.
    pub fn chunks(&self, chunk_size: usize) -> Vec<(Range<usize>, Batch)> {
        let chunk = |start: usize| {
            let positions = start..self.len.min(start + chunk_size);
            let mut tables = self.block_tables.clone();
            for (table, window) in tables.iter_mut().zip(&self.windows) {
                // Blocks that have left the window must not be read.
                let first = window.map_or(0, |window| (start + 1).saturating_sub(window));
                table[..first / BLOCK_TOKENS].fill(u32::MAX);
            }
            let batch = Batch {
                slices: vec![Slice::causal(start, positions.len(), Arc::new(tables))],
                ..Batch::default()
            };
            (positions, batch)
        };
        (0..self.len).step_by(chunk_size).map(chunk).collect()
    }
}

/// A layer that keeps the rows of the last few tokens.
pub fn window_layer(width: usize, window: usize) -> LayerCacheSpec {
    LayerCacheSpec::Entries(EntrySpec {
        width,
        tokens_per_entry: 1,
        window: Some(window),
        float: Float::F32,
    })
}
