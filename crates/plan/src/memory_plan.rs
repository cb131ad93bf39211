//! The memory plan: divides each device's memory between weights, scratch and the KV cache.

use models::{Architecture, StepSize};
use ops::{BLOCK_TOKENS, CacheSpec, Footprint, Offload, Result, bail};

use crate::CacheConfig;
use crate::profile::{MemoryProfile, RankProfile};

/// An upper bound on the scheduler's bookkeeping for one block.
const BLOCK_RECORD_BYTES: u64 = 256;
/// In a dedicated budget, the KV cache by default leaves a quarter of the spare memory to requests,
/// up to this.
const MAX_REQUEST_RESERVE: u64 = 512 << 20;
/// The buffers for blocks on their way to disk and from it, each.
const DISK_BUFFER_BYTES: u64 = 32 << 20;

pub struct Hardware {
    pub footprint: Box<dyn Footprint>,
    pub memory: Memory,
}

#[derive(Clone, Debug)]
pub enum Memory {
    /// All ranks live in one process, which needs `allowance` for all that is not a tensor.
    Process {
        budget: u64,
        allowance: u64,
        /// If not, the cache leaves half of the spare memory to the machine's other work.
        dedicated: bool,
        /// Whether packed weights stay in a file, and take only memory that the system can reclaim.
        mapped: bool,
        /// Data-parallel replicas, which share their weights.
        replicas: usize,
        /// Whether each rank is instead a process of its own, with that budget.
        process_per_rank: bool,
    },
    /// Each rank has a GPU, which loses `reserve` to its driver and may keep `offload` bytes of
    /// weights on the host.
    Gpus {
        budgets: Vec<u64>,
        reserve: u64,
        offload: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub fits: bool,
    pub max_model_len: usize,
    /// The longest context that the memory and the cache's size allow. It may be 0.
    pub longest_that_fits: usize,
    pub step: StepSize,
    /// The cache's size on every rank. In a plan that does not fit, at least what one request
    /// needs.
    pub num_blocks: usize,
    pub blocks_per_request: usize,
    /// How many blocks the tightest rank has memory for.
    pub max_num_blocks: usize,
    pub ranks: Vec<RankPlan>,
    /// The host memory that each replica has for saving prefixes to disk, and as much again for
    /// restoring them.
    pub disk_buffer_bytes: u64,
    /// Of the process, or of the fullest GPU.
    pub peak_bytes: u64,
    pub memory: Memory,
}

#[derive(Clone, Debug)]
pub struct RankPlan {
    /// Without those that are offloaded.
    pub weights_bytes: u64,
    pub offloaded_bytes: u64,
    /// All packed weights, wherever they are.
    pub packed_bytes: u64,
    pub scratch_bytes: u64,
    /// The part of the scratch that is the kernels' workspace.
    pub workspace: u64,
    /// The size of each slot for an adapter. They are part of the scratch, since replicas do not
    /// share them.
    pub lora_slot_bytes: u64,
    /// Sizes the all-gather's buffers.
    pub largest_tensor: u64,
    /// Sizes the two buffers that offloaded weights are prefetched into.
    pub largest_offloaded: u64,
    pub cache: CacheSpec,
    pub block_bytes: u64,
}

impl RankPlan {
    fn new(
        model: &Architecture,
        profile: &RankProfile,
        cache: CacheSpec,
        hardware: &Hardware,
    ) -> Result<Self> {
        let footprint = &*hardware.footprint;
        let &RankProfile {
            packed: packed_bytes,
            vectors,
            tensors,
            largest_tensor,
            workspace,
            lora_slot: lora_slot_bytes,
            ..
        } = profile;
        let mut scratch_bytes =
            tensors + workspace + footprint.overhead(&cache, model.vocab_size, largest_tensor);
        if packed_bytes.max(scratch_bytes) > 1 << 50 {
            bail!(
                "bad-config",
                "config.json describes a model of more than 1,024 TiB; check its sizes"
            );
        }
        let mut offloaded_bytes = 0;
        let mut largest_offloaded = 0;
        match hardware.memory {
            Memory::Process { mapped: true, .. } => offloaded_bytes = packed_bytes,
            Memory::Process { .. } | Memory::Gpus { offload: 0, .. } => {}
            Memory::Gpus { offload, .. } => {
                let mut offload = Offload::new(offload);
                for bytes in profile.weights() {
                    if offload.should_offload(bytes) {
                        offloaded_bytes += bytes;
                        largest_offloaded = largest_offloaded.max(bytes);
                    }
                }
            }
        }
        // One offloaded weight is in use while the next is prefetched.
        scratch_bytes += 2 * largest_offloaded;
        scratch_bytes += model.lora_slots.count as u64 * lora_slot_bytes;
        let weights_bytes = packed_bytes + vectors - offloaded_bytes;
        let block_bytes = cache.block_bytes as u64;
        Ok(Self {
            weights_bytes,
            offloaded_bytes,
            packed_bytes,
            scratch_bytes,
            workspace,
            lora_slot_bytes,
            largest_tensor,
            largest_offloaded,
            cache,
            block_bytes,
        })
    }

    /// The size of a request's recurrent state, which does not depend on its length.
    pub fn state_bytes(&self) -> u64 {
        self.block_bytes * self.cache.groups.state_blocks as u64
    }

    /// Its share of the largest file in `--kv-cache-dir`: a state, or else a block.
    fn largest_entry_bytes(&self) -> u64 {
        self.state_bytes().max(self.block_bytes)
    }

    /// Over all layers, while the token is within every sliding window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.block_bytes * self.cache.groups.windows.len() as u64 / BLOCK_TOKENS as u64
    }
}

/// The memory of a process or a GPU. It must hold `fixed` bytes and the KV cache's blocks.
struct MemoryPool {
    budget: u64,
    fixed: u64,
    block_bytes: u64,
}

impl MemoryPool {
    fn max_num_blocks(&self) -> usize {
        (self.budget.saturating_sub(self.fixed) / self.block_bytes) as usize
    }

    fn peak_bytes(&self, num_blocks: usize) -> u64 {
        let kv_cache_bytes = (num_blocks as u64).saturating_mul(self.block_bytes);
        self.fixed.saturating_add(kv_cache_bytes)
    }
}

impl Memory {
    fn pools(&self, ranks: &[RankPlan]) -> Vec<MemoryPool> {
        match self {
            &Self::Process {
                budget,
                allowance,
                replicas,
                process_per_rank,
                ..
            } => {
                let replicas = replicas as u64;
                let pool = |ranks: &[RankPlan]| {
                    let weights: u64 = ranks.iter().map(|rank| rank.weights_bytes).sum();
                    let scratch: u64 = ranks.iter().map(|rank| rank.scratch_bytes).sum();
                    let block: u64 = ranks.iter().map(|rank| rank.block_bytes).sum();
                    MemoryPool {
                        budget,
                        fixed: allowance + weights + replicas * scratch,
                        block_bytes: replicas * (BLOCK_RECORD_BYTES + block),
                    }
                };
                let ranks_per_process = if process_per_rank { 1 } else { ranks.len() };
                ranks.chunks(ranks_per_process).map(pool).collect()
            }
            Self::Gpus {
                budgets, reserve, ..
            } => {
                let pool = |(&budget, rank): (&u64, &RankPlan)| MemoryPool {
                    budget,
                    fixed: reserve + rank.weights_bytes + rank.scratch_bytes,
                    block_bytes: rank.block_bytes,
                };
                budgets.iter().zip(ranks).map(pool).collect()
            }
        }
    }

    /// The KV cache's size without `--kv-cache-memory-bytes`.
    fn default_num_blocks(
        &self,
        max_num_blocks: usize,
        useful_blocks: usize,
        block_bytes: u64,
    ) -> usize {
        match self {
            Self::Process {
                dedicated: true, ..
            } => {
                let for_requests =
                    (max_num_blocks / 4).min((MAX_REQUEST_RESERVE / block_bytes) as usize);
                (max_num_blocks - for_requests).min(useful_blocks)
            }
            Self::Process { .. } => (max_num_blocks / 2).min(useful_blocks),
            Self::Gpus { .. } => max_num_blocks,
        }
    }
}

impl Plan {
    pub fn new(
        model: &Architecture,
        profile: &MemoryProfile,
        cache_config: &CacheConfig,
        hardware: &Hardware,
    ) -> Result<Self> {
        let step = profile.step;
        let mut ranks = Vec::new();
        for rank in &profile.ranks {
            let cache = model.stage_cache(rank.pp_rank, rank.tp_rank, cache_config.cache_dtype);
            ranks.push(RankPlan::new(model, &rank.profile, cache, hardware)?);
        }
        let disk_buffer_bytes = if cache_config.has_disk_cache {
            // A recurrent state is saved whole.
            DISK_BUFFER_BYTES.max(ranks.iter().map(RankPlan::largest_entry_bytes).sum())
        } else {
            0
        };
        let mut memory = hardware.memory.clone();
        if let Memory::Process {
            allowance,
            replicas,
            ..
        } = &mut memory
        {
            *allowance += *replicas as u64 * 2 * disk_buffer_bytes;
        }
        let pools = memory.pools(&ranks);
        let max_num_blocks = pools
            .iter()
            .map(MemoryPool::max_num_blocks)
            .min()
            .unwrap_or(0);
        let requested_blocks = cache_config.kv_cache_memory_bytes.and_then(|bytes| {
            let blocks = ranks.iter().map(|rank| (bytes / rank.block_bytes) as usize);
            blocks.min()
        });
        let usable_blocks = max_num_blocks.min(requested_blocks.unwrap_or(usize::MAX));

        let blocks_for = |length: usize| ranks[0].cache.groups.blocks_for(length, step.rows);
        let context_length = model.context.length;
        let requested_len = cache_config.max_model_len.unwrap_or(context_length);
        let longest_that_fits = largest_where(requested_len.max(context_length), |length| {
            blocks_for(length) <= usable_blocks
        });
        let max_model_len = if cache_config.max_model_len.is_none() && longest_that_fits > 0 {
            longest_that_fits
        } else {
            requested_len
        };

        let blocks_per_request = blocks_for(max_model_len);
        let useful_blocks = blocks_per_request * cache_config.max_num_seqs.max(64);
        let num_blocks = requested_blocks
            .unwrap_or_else(|| {
                memory.default_num_blocks(max_num_blocks, useful_blocks, pools[0].block_bytes)
            })
            .min(u32::MAX as usize)
            .max(blocks_per_request);
        let peak_bytes = pools.iter().map(|pool| pool.peak_bytes(num_blocks)).max();
        Ok(Self {
            fits: max_model_len <= longest_that_fits && num_blocks <= max_num_blocks,
            max_model_len,
            longest_that_fits,
            step,
            num_blocks,
            blocks_per_request,
            max_num_blocks,
            ranks,
            disk_buffer_bytes,
            peak_bytes: peak_bytes.unwrap_or(0),
            memory,
        })
    }

    /// Lowers the context and the KV cache to those of another process's plan.
    pub fn shrink_to(&mut self, length: usize, blocks: usize) {
        self.max_model_len = self.max_model_len.min(length);
        self.num_blocks = self.num_blocks.min(blocks);
        self.blocks_per_request = self.ranks[0]
            .cache
            .groups
            .blocks_for(self.max_model_len, self.step.rows);
    }

    pub fn kv_cache_bytes(&self, rank: &RankPlan) -> u64 {
        (self.num_blocks as u64).saturating_mul(rank.block_bytes)
    }

    /// How many requests of the full length the cache holds at once.
    pub fn full_length_requests(&self) -> f64 {
        let num_blocks = if self.max_model_len <= self.longest_that_fits {
            self.num_blocks.min(self.max_num_blocks)
        } else {
            0
        };
        num_blocks as f64 / self.blocks_per_request as f64
    }

    /// What is left for the cache in the process, or on each GPU. It is negative where the rest
    /// does not fit.
    pub fn spare_bytes(&self) -> Vec<i64> {
        self.memory
            .pools(&self.ranks)
            .iter()
            .map(|pool| pool.budget as i64 - pool.fixed as i64)
            .collect()
    }
}

/// Binary search for the largest number up to `max` that satisfies a monotonic predicate.
fn largest_where(max: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = max;
    while low < high {
        let middle = (low + high).div_ceil(2);
        if holds(middle) {
            low = middle
        } else {
            high = middle - 1
        }
    }
    low
}
