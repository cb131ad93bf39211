use ops::{CacheSpec, Footprint, WeightSpec};

use crate::layout::Layout;
use crate::memory::{HUGE_PAGE, Tensor};
use crate::simd::LINE;
use crate::{Level, attention, input, project, sample};

/// Stack, allocator arena and the rows in flight while a thread packs weights.
const THREAD_BYTES: usize = 2 << 20;

pub struct CpuFootprint {
    pub level: Level,
    /// Of one rank.
    pub threads: usize,
    pub ranks: usize,
}

impl Footprint for CpuFootprint {
    fn weight(&self, spec: &WeightSpec) -> u64 {
        Layout::new(spec, self.level).bytes() as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64 {
        Tensor::bytes_for(rows, columns) as u64
    }

    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64 {
        let layout = Layout::new(spec, self.level);
        (rows * input::row_bytes(&layout) + self.threads * input::space_lines(&layout) * LINE)
            as u64
    }

    fn overhead(&self, cache: &CacheSpec, vocabulary: usize, largest_tensor: u64) -> u64 {
        let lines = cache.attention_specs().map(attention::space_lines).fold(
            project::SPACE_LINES.max(sample::space_lines(vocabulary)),
            usize::max,
        );
        let exchange = if self.ranks > 1 {
            (2 * largest_tensor).div_ceil(self.ranks as u64)
        } else {
            0
        };
        (self.threads * (lines * LINE + THREAD_BYTES)
            + attention::partial_bytes(self.threads)
            + HUGE_PAGE) as u64
            + exchange
    }
}
