//! Allocating and loading.

use ops::{CacheSpec, Device, Projection, Rank, Result, Stored};

use super::Cpu;
use crate::cache::CpuCache;
use crate::gemm::CpuLinear;
use crate::mapping::Mapping;
use crate::tensor::CpuTensor;

impl Device for Cpu {
    type Tensor = CpuTensor;
    type Vector = Vec<f32>;
    type Linear = CpuLinear;
    type Cache = CpuCache;

    fn rank(&self) -> Rank {
        match &self.settings.peers {
            Some(peers) => peers.group.rank(),
            None => Rank::ONLY,
        }
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<CpuTensor> {
        CpuTensor::new(max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<CpuCache> {
        CpuCache::new(spec, blocks, self.settings.level)
    }

    fn load_vector(&mut self, values: &Stored) -> Result<Vec<f32>> {
        values.values()
    }

    fn load_linear(&mut self, projection: Projection) -> Result<CpuLinear> {
        let linear = CpuLinear::load(&mut self.workers, &mut self.weights, projection)?;
        let input_bytes = linear.prepared_input_bytes();
        if input_bytes > self.prepared_input.len() {
            self.prepared_input = Mapping::new(input_bytes)?;
        }
        Ok(linear)
    }
}
