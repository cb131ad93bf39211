use ops::{BLOCK_TOKENS, CacheSpec, Footprint, WeightSpec};

/// The sizes on a card, for planning it from afar: weights as they are stored, and 16-bit activations.
pub struct StoredWidth;

impl Footprint for StoredWidth {
    fn weight(&self, spec: &WeightSpec) -> u64 {
        spec.bytes().next_multiple_of(256)
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64 {
        2 * (rows * columns) as u64
    }

    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64 {
        self.tensor(rows, spec.inputs)
    }

    fn cache_block(&self, spec: &CacheSpec) -> u64 {
        (spec.groups.layers_per_group * spec.heads * spec.head_dim * 2 * BLOCK_TOKENS * spec.float.bytes()) as u64
    }

    fn overhead(&self, _cache: &CacheSpec, _vocabulary: usize, largest_tensor: u64) -> u64 {
        2 * largest_tensor
    }
}
