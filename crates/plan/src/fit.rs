//! Divides memory between weights, scratch and the KV cache.

use std::rc::Rc;

use models::{Architecture, StepSize};
use ops::{BLOCK_TOKENS, CacheSpec, Float, Footprint, Offload, Rank, Result, bail};

use crate::profile::{MemoryProfile, RankProfile};

/// What the scheduler keeps about a block, at the most.
const BLOCK_RECORD_BYTES: u64 = 256;
/// In a dedicated budget, the cache by default leaves a quarter of its room to requests, up to
/// this.
const MAX_REQUEST_RESERVE: u64 = 512 << 20;

/// What the user asked for.
#[derive(Clone, Debug)]
pub struct CacheConfig {
    /// Absent for the model's own, or the most that fits.
    pub max_model_len: Option<usize>,
    pub max_num_seqs: usize,
    pub cache_dtype: Float,
    /// For each rank.
    pub kv_cache_memory_bytes: Option<u64>,
}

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
        /// Copies of the model, which share their weights.
        replicas: usize,
        /// Whether each rank is instead a process of its own, with that budget.
        apart: bool,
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
    pub longest: usize,
    pub step: StepSize,
    /// The cache's size on every rank. In a plan that does not fit, at least what one request
    /// needs.
    pub num_blocks: usize,
    pub blocks_per_request: usize,
    /// How many blocks the tightest rank has memory for.
    pub room: usize,
    pub ranks: Vec<RankPlan>,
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
    /// These three size parts of the scratch.
    pub workspace: u64,
    pub largest_tensor: u64,
    pub largest_offloaded: u64,
    pub cache: CacheSpec,
    pub block_bytes: u64,
}

impl RankPlan {
    fn new(
        model: &Architecture,
        count: &RankProfile,
        cache: CacheSpec,
        hardware: &Hardware,
    ) -> Result<Self> {
        let footprint = &*hardware.footprint;
        let &RankProfile {
            ref weights,
            vectors,
            tensors,
            largest_tensor,
            workspace,
            ..
        } = count;
        let packed_bytes = weights.iter().copied().fold(0, u64::saturating_add);
        let mut scratch_bytes =
            tensors + workspace + footprint.overhead(&cache, model.vocab_size, largest_tensor);
        if packed_bytes.max(scratch_bytes) > 1 << 50 {
            bail!(
                "bad-config",
                "config.json describes a model of more than 1,024 TiB; check its sizes"
            );
        }
        let (offloaded_bytes, largest_offloaded) = match hardware.memory {
            Memory::Process { mapped, .. } => (packed_bytes * u64::from(mapped), 0),
            Memory::Gpus { offload, .. } => {
                let mut offload = Offload::new(offload);
                let offloaded = weights.iter().filter(|&&bytes| offload.takes(bytes));
                offloaded.fold((0, 0), |(total, largest), &bytes| {
                    (total + bytes, bytes.max(largest))
                })
            }
        };
        // One is in use while the next arrives.
        scratch_bytes += 2 * largest_offloaded;
        let weights_bytes = packed_bytes + vectors - offloaded_bytes;
        let block_bytes = cache.block_bytes as u64;
        Ok(Self {
            weights_bytes,
            offloaded_bytes,
            packed_bytes,
            scratch_bytes,
            workspace,
            largest_tensor,
            largest_offloaded,
            cache,
            block_bytes,
        })
    }

    /// What a request's recurrent layers keep, however long it is.
    pub fn state_bytes(&self) -> u64 {
        self.block_bytes * self.cache.groups.state_blocks as u64
    }

    /// Over all layers, while the token is within every window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.block_bytes * self.cache.groups.windows.len() as u64 / BLOCK_TOKENS as u64
    }
}

/// One memory that must hold `fixed` bytes and the cache's blocks.
struct Space {
    budget: u64,
    fixed: u64,
    block_bytes: u64,
}

impl Memory {
    fn spaces(&self, ranks: &[RankPlan]) -> Vec<Space> {
        let space = |budget, extra: u64, per_block: u64, copies: u64, ranks: &[RankPlan]| Space {
            budget,
            fixed: extra
                + ranks
                    .iter()
                    .map(|rank| rank.weights_bytes + copies * rank.scratch_bytes)
                    .sum::<u64>(),
            block_bytes: copies
                * (per_block + ranks.iter().map(|rank| rank.block_bytes).sum::<u64>()),
        };
        match self {
            &Self::Process {
                budget,
                allowance,
                replicas,
                apart,
                ..
            } => {
                let processes = ranks.chunks(if apart { 1 } else { ranks.len() });
                processes
                    .map(|ranks| {
                        space(
                            budget,
                            allowance,
                            BLOCK_RECORD_BYTES,
                            replicas as u64,
                            ranks,
                        )
                    })
                    .collect()
            }
            Self::Gpus {
                budgets, reserve, ..
            } => budgets
                .iter()
                .zip(ranks.chunks(1))
                .map(|(&budget, rank)| space(budget, *reserve, 0, 1, rank))
                .collect(),
        }
    }
}

impl Plan {
    pub fn new(
        model: &Architecture,
        counts: &MemoryProfile,
        cache_config: &CacheConfig,
        hardware: &Hardware,
    ) -> Result<Self> {
        let plan = |(stage, rank, count): &(Rank, Rank, Rc<RankProfile>)| {
            RankPlan::new(
                model,
                count,
                model.stage_cache(*stage, *rank, cache_config.cache_dtype),
                hardware,
            )
        };
        let step = counts.step;
        let ranks = counts.ranks.iter().map(plan);
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        let memory = hardware.memory.clone();
        let spaces = memory.spaces(&ranks);
        let room = spaces
            .iter()
            .map(|space| (space.budget.saturating_sub(space.fixed) / space.block_bytes) as usize)
            .min()
            .unwrap_or(0);
        let asked = cache_config.kv_cache_memory_bytes.and_then(|bytes| {
            ranks
                .iter()
                .map(|rank| (bytes / rank.block_bytes) as usize)
                .min()
        });
        let most = asked.map_or(room, |asked| asked.min(room));

        let blocks_for = |length: usize| ranks[0].cache.groups.blocks_for(length, step.rows);
        let wanted = cache_config.max_model_len.unwrap_or(model.context.length);
        let longest = largest_where(wanted.max(model.context.length), |length| {
            blocks_for(length) <= most
        });
        let length = if cache_config.max_model_len.is_none() && longest > 0 {
            longest
        } else {
            wanted
        };
        let blocks_per_request = blocks_for(length);
        let useful = blocks_per_request * cache_config.max_num_seqs.max(64);
        let by_default = match memory {
            Memory::Process {
                dedicated: true, ..
            } => {
                let for_requests =
                    (room / 4).min((MAX_REQUEST_RESERVE / spaces[0].block_bytes) as usize);
                (room - for_requests).min(useful)
            }
            Memory::Process { .. } => (room / 2).min(useful),
            Memory::Gpus { .. } => room,
        };
        let blocks = asked
            .unwrap_or(by_default)
            .min(u32::MAX as usize)
            .max(blocks_per_request);
        let fits = length <= longest && blocks <= room;
        let peak = |space: &Space| {
            space
                .fixed
                .saturating_add((blocks as u64).saturating_mul(space.block_bytes))
        };
        let peak_bytes = spaces.iter().map(peak).max().unwrap_or(0);
        Ok(Self {
            fits,
            max_model_len: length,
            longest,
            step,
            num_blocks: blocks,
            blocks_per_request,
            room,
            ranks,
            peak_bytes,
            memory,
        })
    }

    /// Gives way to another machine's plan, where that is smaller.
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
        self.num_blocks
            .min(self.room)
            .min(if self.max_model_len <= self.longest {
                usize::MAX
            } else {
                0
            }) as f64
            / self.blocks_per_request as f64
    }

    /// What is left for the cache in the process, or on each GPU. It is negative where the rest
    /// does not fit.
    pub fn spare_bytes(&self) -> Vec<i64> {
        self.memory
            .spaces(&self.ranks)
            .iter()
            .map(|space| space.budget as i64 - space.fixed as i64)
            .collect()
    }
}

/// The largest number up to `most` for which `holds` does, given that it then holds for all below.
fn largest_where(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = most;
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
