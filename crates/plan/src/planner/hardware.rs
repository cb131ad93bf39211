//! The memory that a plan may use.

use checkpoint::Folder;
use config::{Device, HostMemory, Options, machine};
use cpu::{CpuFootprint, Level};
use cuda::{GRAPH_BYTES, GpuFootprint};
use ops::{Result, bail};
use text::Tokenizer;

use crate::model::Model;
use crate::text_processor::TextProcessor;
use crate::{Hardware, Memory, Plan};

const UTILIZATION: f64 = 0.9;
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
        let token_bytes = if tokens > 0 && Tokenizer::is_unigram_in(tokenizer) {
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

    pub fn threads_per_rank(&self, options: &Options) -> usize {
        (self.threads / options.ranks_here()).max(1)
    }

    /// The memory that all requests in flight share: their part of the allowance, and what the plan
    /// leaves unused.
    pub fn request_bytes(&self, options: &Options, plan: &Plan) -> u64 {
        let bytes = match plan.memory {
            Memory::Process { budget, .. } => {
                // Only --memory-limit is a hard limit. Other budgets leave a margin, some of which
                // requests may have.
                let margin = if options.memory_limit.is_some() {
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

    /// What a draft model takes counts as part of the reserve.
    pub fn hardware(&self, options: &Options, mapped: bool, draft_bytes: u64) -> Result<Hardware> {
        let ranks = options.tensor_parallel_size;
        let share = |bytes: u64, share: f64| (bytes as f64 * share) as u64;
        let Device::Cuda { memory, .. } = &options.device else {
            let HostMemory { total, available } = self.memory;
            let allowance = self.allowance + draft_bytes;
            let allowed = match (options.memory_limit, options.memory_utilization) {
                (Some(limit), None) => limit,
                (limit, utilization) => share(
                    total.min(limit.unwrap_or(total)),
                    utilization.unwrap_or(UTILIZATION),
                ),
            };
            // Even a utilization of 1 leaves the system something to breathe with.
            let budget = allowed.min(share(available, 0.97));
            // Mapped weights need most of the memory as page cache.
            let budget = if mapped {
                budget.min((budget / 4).max(allowance + (256 << 20)))
            } else {
                budget
            };
            let dedicated = options.memory_limit.is_some() || options.memory_utilization.is_some();
            let footprint = Box::new(CpuFootprint {
                level: self.level,
                threads: self.threads_per_rank(options),
                ranks,
            });
            return Ok(Hardware {
                footprint,
                memory: Memory::Process {
                    budget,
                    allowance,
                    dedicated,
                    mapped,
                    replicas: options.data_parallel_size,
                    apart: options.cluster.is_some(),
                },
            });
        };
        let needed = options.ranks() * options.data_parallel_size;
        let gpus = match memory.len() {
            1 => vec![memory[0]; options.ranks()],
            // Replicas have one plan, so each rank counts on the least that it has in any of them.
            count if count >= needed => (0..options.ranks())
                .filter_map(|rank| {
                    memory[rank..needed]
                        .iter()
                        .step_by(options.ranks())
                        .copied()
                        .min()
                })
                .collect(),
            count => bail!(
                "bad-flag",
                "--device-memory lists {count} GPUs for {needed} ranks; give one size, or one for \
                 each"
            ),
        };
        let budget = |bytes| {
            share(bytes, options.memory_utilization.unwrap_or(UTILIZATION))
                .min(options.memory_limit.unwrap_or(u64::MAX))
        };
        let reserve = DRIVER_BYTES
            + GRAPH_BYTES * u64::from(options.uses_graphs())
            + COLLECTIVE_BYTES * u64::from(ranks > 1);
        let memory = Memory::Gpus {
            budgets: gpus.into_iter().map(budget).collect(),
            reserve: reserve + draft_bytes,
            offload: options.cpu_offload_bytes,
        };
        Ok(Hardware {
            footprint: Box::new(GpuFootprint),
            memory,
        })
    }
}
