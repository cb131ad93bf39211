//! One rank's GPU state, and the allocation and loading half of the back end.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::cast_slice;
use ops::{CacheSpec, Device, Offload, Projection, Rank, Result, Stored};

use crate::attention::{AttentionMetadata, BatchKey};
use crate::fast_path::FastPath;
use crate::ffi::blas::Blas;
use crate::format::Format;
use crate::graphs::GraphCache;
use crate::kernels::{CommonKernels, KernelCache, Program};
use crate::kv_cache::Cache;
use crate::linear::{GemmKernels, Linear};
use crate::memory::{Memory, Region, Scratch, Tensor};
use crate::offload::OffloadPrefetcher;
use crate::params::Address;
use crate::queue::Queue;
use crate::sample::LogprobCounts;
use crate::{Gpu, TensorParallelRank};

#[derive(Clone)]
pub struct Settings {
    /// The number of threads that pack weights.
    pub threads: usize,
    pub uses_graphs: bool,
    /// Whether 8-bit weights may use dynamic per-token activation quantization (W8A8).
    pub quantizes_activations: bool,
    pub kernel_cache: Option<Arc<dyn KernelCache>>,
}

/// Byte counts from the memory plan.
#[derive(Clone, Copy, Default)]
pub struct PlannedSizes {
    /// Of everything that will be loaded. With `None`, each buffer is allocated separately.
    pub total: Option<u64>,
    pub workspace: u64,
    pub largest_tensor: u64,
    /// The CPU offload budget.
    pub offload: u64,
    pub largest_offloaded: u64,
}

pub struct Cuda {
    /// Dropped first, so that the GPU has finished before its memory is freed.
    pub(crate) queue: Queue,
    pub(crate) gpu: &'static Gpu,
    pub(crate) settings: Settings,
    pub(crate) memory: Memory,
    pub(crate) scratch: Scratch,
    pub(crate) offload: Offload,
    pub(crate) kernels: CommonKernels,
    /// The loaded GEMM formats and mixer programs, which the self-test checks.
    pub(crate) formats: Vec<(Format, GemmKernels)>,
    pub(crate) mixer_programs: Vec<Program>,
    pub(crate) disabled: Vec<FastPath>,
    pub(crate) attention_metadata: Vec<AttentionMetadata>,
    /// The indexer's staged tables, which last until the next flush.
    pub(crate) token_contexts: Vec<(BatchKey, Address)>,
    /// Of the step that is being recorded.
    pub(crate) sampler_launches: Vec<LogprobCounts>,
    /// Submitted and not yet collected, oldest first.
    pub(crate) steps: VecDeque<InFlightStep>,
}

#[derive(Default)]
pub struct InFlightStep {
    /// The queue's submission count at the end of the step.
    pub submitted: u64,
    pub sampler_launches: Vec<LogprobCounts>,
}

impl Cuda {
    pub fn new(
        gpu: &'static Gpu,
        settings: Settings,
        sizes: PlannedSizes,
        member: Option<Arc<TensorParallelRank>>,
    ) -> Result<Self> {
        let kernels = CommonKernels::load(gpu, settings.kernel_cache.as_deref())?;
        let mut memory = Memory::new(gpu.context, sizes.total)?;
        let scratch = Scratch::new(&mut memory, sizes.workspace, sizes.largest_tensor)?;
        let mut queue = Queue::new(
            gpu,
            scratch.staging.address,
            OffloadPrefetcher::new(gpu.context, &mut memory, sizes.largest_offloaded)?,
        )?;
        queue.graphs = settings.uses_graphs.then(GraphCache::default);
        queue.member = member;
        queue.blas = Blas::new(gpu.context, scratch.blas.address).ok();
        Ok(Self {
            queue,
            gpu,
            settings,
            memory,
            scratch,
            offload: Offload::new(sizes.offload),
            kernels,
            formats: Vec::new(),
            mixer_programs: Vec::new(),
            disabled: Vec::new(),
            attention_metadata: Vec::new(),
            token_contexts: Vec::new(),
            sampler_launches: Vec::new(),
            steps: VecDeque::new(),
        })
    }

    /// Planned bytes that have not been allocated.
    pub fn unused_bytes(&self) -> usize {
        self.memory.unused
    }
}

impl Device for Cuda {
    type Tensor = Tensor;
    type Vector = Region;
    type Linear = Linear;
    type Cache = Cache;

    fn rank(&self) -> Rank {
        self.queue
            .member
            .as_ref()
            .map_or(Rank::ONLY, |member| member.group.rank())
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Tensor> {
        Tensor::new(&mut self.memory, max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        self.new_cache(spec, blocks)
    }

    fn load_vector(&mut self, values: &Stored) -> Result<Region> {
        let region = self.memory.allocate(4 * values.spec.outputs)?;
        if region.bytes > 0 {
            self.gpu
                .context
                .write(region.address, cast_slice(&values.values()?))?;
        }
        Ok(region)
    }

    fn load_linear(&mut self, projection: Projection) -> Result<Linear> {
        self.load_projection(projection, None)
    }
}
