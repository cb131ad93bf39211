//! The memory budget of the host or of each GPU.

use checkpoint::Folder;
use config::{Device, HostMemory, Options, ParallelConfig, machine};
use cpu::{CpuFootprint, Level};
use cuda::{GRAPH_BYTES, GpuFootprint};
use ops::{Result, bail};

use crate::model::Model;
use crate::text_processor::TextProcessor;
use crate::{Hardware, Memory, Plan, ResolvedConfig};

const DEFAULT_UTILIZATION: f64 = 0.9;
/// The program itself, and the part of that which is for requests.
const PROCESS_BYTES: u64 = 28 << 20;
const PROCESS_REQUEST_BYTES: u64 = 12 << 20;
/// A tokenizer while it loads, for each token of its vocabulary.
const TOKEN_BYTES: u64 = 400;
/// A Unigram tokenizer also keeps a trie, with a hash map in every node.
const UNIGRAM_TOKEN_BYTES: u64 = 1800;
/// The part of either that is free again once it has loaded.
const TOKEN_REQUEST_BYTES: u64 = 150;
/// What all grammars share, for each token. Without a hard limit, the margin has room for it.
const GRAMMAR_TOKEN_BYTES: u64 = 450;
const MAX_REQUEST_BYTES: u64 = 2 << 30;
/// Estimates of what a GPU loses to the driver, the libraries and the checks at the start, and to
/// collectives.
const DRIVER_BYTES: u64 = 500 << 20;
const COLLECTIVE_BYTES: u64 = 150 << 20;

pub struct Host {
    pub level: Level,
    threads: usize,
    pub memory: HostMemory,
    /// What the process needs beside tensors: the program, the tokenizer and requests.
    allowance: u64,
    /// The part of the allowance that is for requests.
    request_allowance: u64,
}

impl Host {
    pub fn measure(options: &Options, tokenizer: &Folder, model: &Model) -> Result<Self> {
        let tokens = if TextProcessor::is_skipped(tokenizer, options) {
            0
        } else {
            model.architecture.vocab_size as u64
        };
        let token_bytes = if tokens > 0 && tokenizer.has_unigram_tokenizer() {
            UNIGRAM_TOKEN_BYTES
        } else {
            TOKEN_BYTES
        };
        let plans_grammars = options.memory_limit.is_some() && model.pooler.is_none();
        let grammar_bytes = if plans_grammars {
            tokens * GRAMMAR_TOKEN_BYTES
        } else {
            0
        };
        Ok(Self {
            level: options.level.map_or_else(Level::chosen, Ok)?,
            threads: options.threads.map_or_else(machine::threads, Ok)?,
            memory: options.host_memory.unwrap_or_else(HostMemory::measure),
            allowance: PROCESS_BYTES + tokens * token_bytes + grammar_bytes,
            request_allowance: PROCESS_REQUEST_BYTES + tokens * TOKEN_REQUEST_BYTES + grammar_bytes,
        })
    }

    pub fn threads_per_rank(&self, parallel: &ParallelConfig) -> usize {
        (self.threads / parallel.num_local_ranks()).max(1)
    }

    /// The memory that all requests in flight share: their part of the allowance, and what the plan
    /// leaves unused.
    pub fn request_bytes(&self, config: &ResolvedConfig, plan: &Plan) -> u64 {
        let bytes = match plan.memory {
            Memory::Process { budget, .. } => {
                // Only --memory-limit is a hard limit. Other budgets leave a margin, some of which
                // requests may have.
                let margin = if config.memory_limit.is_some() {
                    0
                } else {
                    self.memory.total / 32
                };
                budget.saturating_sub(plan.peak_bytes) + margin
            }
            Memory::Gpus { .. } => self.memory.available / 4,
        };
        (self.request_allowance + bytes).min(MAX_REQUEST_BYTES)
    }

    /// `extra_bytes`, for a draft model or a pooler, count as part of the reserve.
    pub fn hardware(
        &self,
        config: &ResolvedConfig,
        mapped: bool,
        extra_bytes: u64,
    ) -> Result<Hardware> {
        match &config.device {
            Device::Cuda { memory, .. } => gpu_hardware(config, memory, extra_bytes),
            _ => Ok(self.cpu_hardware(config, mapped, extra_bytes)),
        }
    }

    fn cpu_hardware(&self, config: &ResolvedConfig, mapped: bool, extra_bytes: u64) -> Hardware {
        let HostMemory { total, available } = self.memory;
        let allowance = self.allowance + extra_bytes;
        let allowed = match (config.memory_limit, config.memory_utilization) {
            (Some(limit), None) => limit,
            (limit, utilization) => fraction_of(
                total.min(limit.unwrap_or(total)),
                utilization.unwrap_or(DEFAULT_UTILIZATION),
            ),
        };
        // Even a utilization of 1 leaves the system some memory.
        let mut budget = allowed.min(fraction_of(available, 0.97));
        // Mapped weights need most of the memory as page cache.
        if mapped {
            budget = budget.min((budget / 4).max(allowance + (256 << 20)));
        }
        Hardware {
            footprint: Box::new(CpuFootprint {
                level: config.cpu_level,
                threads: config.threads_per_rank,
                ranks: config.parallel.tensor_parallel_size,
            }),
            memory: Memory::Process {
                budget,
                allowance,
                dedicated: config.memory_limit.is_some() || config.memory_utilization.is_some(),
                mapped,
                replicas: config.parallel.data_parallel_size,
                process_per_rank: config.parallel.cluster.is_some(),
            },
        }
    }
}

fn gpu_hardware(
    config: &ResolvedConfig,
    free_memory: &[u64],
    extra_bytes: u64,
) -> Result<Hardware> {
    let utilization = config.memory_utilization.unwrap_or(DEFAULT_UTILIZATION);
    let limit = config.memory_limit.unwrap_or(u64::MAX);
    let budgets = free_memory_by_rank(&config.parallel, free_memory)?
        .into_iter()
        .map(|bytes| fraction_of(bytes, utilization).min(limit))
        .collect();
    let mut reserve = DRIVER_BYTES + extra_bytes;
    if config.use_cuda_graphs {
        reserve += GRAPH_BYTES;
    }
    if config.parallel.tensor_parallel_size > 1 {
        reserve += COLLECTIVE_BYTES;
    }
    Ok(Hardware {
        footprint: Box::new(GpuFootprint),
        memory: Memory::Gpus {
            budgets,
            reserve,
            offload: config.cpu_offload_bytes,
        },
    })
}

/// Replicas share one plan, so each rank gets the minimum of its GPUs in all replicas.
fn free_memory_by_rank(parallel: &ParallelConfig, free_memory: &[u64]) -> Result<Vec<u64>> {
    let world_size = parallel.world_size();
    let num_gpus = world_size * parallel.data_parallel_size;
    if let [bytes] = *free_memory {
        return Ok(vec![bytes; world_size]);
    }
    if free_memory.len() < num_gpus {
        bail!(
            "bad-flag",
            "--device-memory lists {} GPUs for {num_gpus} ranks; give one size, or one for each",
            free_memory.len()
        );
    }
    let min_over_replicas = |rank: usize| {
        let gpus = free_memory[rank..num_gpus].iter().step_by(world_size);
        gpus.copied().min()
    };
    Ok((0..world_size).filter_map(min_over_replicas).collect())
}

fn fraction_of(bytes: u64, fraction: f64) -> u64 {
    (bytes as f64 * fraction) as u64
}
