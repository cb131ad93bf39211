//! The memory that the CPU back end takes, for the plan.

use ops::{CacheSpec, Footprint, WeightSpec};

use crate::gemm::{self, input};
use crate::mapping::HUGE_PAGE;
use crate::simd::LINE;
use crate::tensor::CpuTensor;
use crate::weights::PackedLayout;
use crate::{Level, attention, recurrent, sampler};

/// Stack, allocator arena and the rows in flight while a thread packs weights.
const THREAD_BYTES: usize = 2 << 20;

pub struct CpuFootprint {
    pub level: Level,
    /// The threads of one rank.
    pub threads: usize,
    pub ranks: usize,
}

impl Footprint for CpuFootprint {
    fn weight(&self, spec: &WeightSpec) -> u64 {
        PackedLayout::new(spec, self.level).bytes() as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64 {
        CpuTensor::bytes_for(rows, columns) as u64
    }

    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64 {
        let layout = PackedLayout::new(spec, self.level);
        let prepared_input = rows * input::row_bytes(&layout);
        let scratch = self.threads * input::scratch_lines(&layout) * LINE;
        (prepared_input + scratch) as u64
    }

    fn overhead(&self, cache: &CacheSpec, vocab_size: usize, largest_tensor: u64) -> u64 {
        let mut scratch_lines = gemm::SCRATCH_LINES
            .max(recurrent::SCRATCH_LINES)
            .max(sampler::scratch_lines(vocab_size));
        for spec in cache.attention_specs() {
            scratch_lines = scratch_lines.max(attention::scratch_lines(spec, cache.has_entries()));
        }
        let threads = self.threads * (scratch_lines * LINE + THREAD_BYTES);
        let all_gather = if self.ranks > 1 {
            (2 * largest_tensor).div_ceil(self.ranks as u64)
        } else {
            0
        };
        (threads + attention::partial_bytes(self.threads) + HUGE_PAGE) as u64 + all_gather
    }
}
