//! The sizes of tensor, pipeline and data parallelism, as vLLM's `ParallelConfig`.

use cluster::Cluster;

#[derive(Clone)]
pub struct ParallelConfig {
    pub tensor_parallel_size: usize,
    pub pipeline_parallel_size: usize,
    pub data_parallel_size: usize,
    /// Present under `mpirun`, where each rank is a process.
    pub cluster: Option<Cluster>,
}

impl ParallelConfig {
    /// The ranks of one data-parallel replica.
    pub fn world_size(&self) -> usize {
        self.tensor_parallel_size * self.pipeline_parallel_size
    }

    /// The ranks in this process, over all replicas.
    pub fn num_local_ranks(&self) -> usize {
        if self.cluster.is_some() {
            1
        } else {
            self.world_size() * self.data_parallel_size
        }
    }
}
