//! Changes to the flags that would make a model fit. Each is planned before it is offered.

use std::collections::HashSet;

use config::{Device, Options};
use ops::KvCacheDtype;

use super::Planner;
use crate::{Memory, Plan};

/// The context length that remedies aim for, without `--max-model-len`.
pub const REMEDY_MAX_MODEL_LEN: usize = 4096;

/// Methods of quantizing on load, widest first.
const METHODS: [&str; 6] = ["int8", "int6", "int5", "int4", "int3", "int2"];
/// Those that cost much quality, and so are the last resort.
pub const LOSSY_METHODS: [&str; 2] = ["int3", "int2"];

#[derive(Clone, Copy)]
enum Change {
    MaxModelLen(usize),
    Fp8KvCache,
    Quantization(&'static str),
    CpuOffloadGib(u64),
    TensorParallelSize(usize),
    FullMemoryUtilization,
    MemoryLimitMib(u64),
    KvCacheKib(u64),
    MaxNumBatchedTokens(usize),
    EnforceEager,
    LanguageModelOnly,
}

impl Change {
    /// Changes the options, and returns the flag that does the same.
    fn apply(self, options: &mut Options) -> String {
        match self {
            Self::MaxModelLen(length) => {
                options.max_model_len = Some(length);
                format!("--max-model-len {length}")
            }
            Self::Fp8KvCache => {
                options.kv_cache_dtype = KvCacheDtype::Fp8;
                "--kv-cache-dtype fp8".into()
            }
            Self::Quantization(method) => {
                options.quantization = Some(method.into());
                format!("--quantization {method}")
            }
            Self::CpuOffloadGib(size) => {
                options.cpu_offload_bytes = size << 30;
                format!("--cpu-offload-gb {size}")
            }
            Self::FullMemoryUtilization => {
                options.memory_utilization = Some(1.0);
                "--gpu-memory-utilization 1.0".into()
            }
            Self::MemoryLimitMib(size) => {
                options.memory_limit = Some(size << 20);
                format!("--memory-limit {size}MiB")
            }
            Self::KvCacheKib(size) => {
                options.kv_cache_memory_bytes = Some(size << 10);
                format!("--kv-cache-memory-bytes {size}KiB")
            }
            Self::MaxNumBatchedTokens(count) => {
                options.max_num_batched_tokens = Some(count);
                format!("--max-num-batched-tokens {count}")
            }
            Self::EnforceEager => {
                options.enforce_eager = true;
                "--enforce-eager".into()
            }
            Self::LanguageModelOnly => {
                options.images.per_prompt = Some(0);
                "--language-model-only".into()
            }
            Self::TensorParallelSize(tp_size) => {
                options.tensor_parallel_size = tp_size;
                let mut flags = format!("--tensor-parallel-size {tp_size}");
                // The command line's replicas have been merged, and would multiply the size again.
                if options.enable_expert_parallel {
                    flags += &format!(" --data-parallel-size {}", options.data_parallel_size);
                }
                match &mut options.device {
                    Device::Cuda { memory, .. } if (2..tp_size).contains(&memory.len()) => {
                        let mebibytes = memory.iter().min().map_or(0, |smallest| smallest >> 20);
                        *memory = vec![mebibytes << 20];
                        format!("{flags} --device-memory {mebibytes}MiB")
                    }
                    _ => flags,
                }
            }
        }
    }
}

struct RemedySearch<'a> {
    planner: &'a Planner,
    options: Options,
}

impl RemedySearch<'_> {
    /// The plan with these changes, and their flags.
    fn plan_with(&self, changes: &[Change]) -> Option<(Plan, String)> {
        let mut options = self.options.clone();
        let flags: Vec<_> = changes
            .iter()
            .map(|change| change.apply(&mut options))
            .collect();
        let config = self.planner.resolve(&options).ok()?;
        Some((self.planner.plan(&config).ok()?, flags.join(" ")))
    }

    /// The changes' flags, if the model fits with them.
    fn verify(&self, changes: &[Change]) -> Option<String> {
        let (plan, flags) = self.plan_with(changes)?;
        plan.fits.then_some(flags)
    }

    fn max_tp_size(&self) -> usize {
        self.planner.model.architecture.max_tensor_parallel_size()
    }

    /// Uses all GPUs that the user has listed, if some are idle and the model can use them all.
    fn use_listed_gpus(&self) -> Option<Change> {
        let Device::Cuda { memory, .. } = &self.options.device else {
            return None;
        };
        let count = memory.len();
        let is_usable = count > self.options.tensor_parallel_size && count <= self.max_tp_size();
        is_usable.then_some(Change::TensorParallelSize(count))
    }

    /// Quantizing on load with `method`, if that could make the weights smaller.
    fn narrow_to(&self, method: &'static str) -> Option<Change> {
        let position = |method: &str| METHODS.iter().position(|known| *known == method);
        let is_narrower =
            position(method) > self.options.quantization.as_deref().and_then(position);
        let is_unquantized = self.planner.model.stored_quantization().is_none();
        (is_unquantized && is_narrower).then_some(Change::Quantization(method))
    }

    /// Remedies that quantize the KV cache or the weights: one at a time, or else combined.
    fn quantization_remedies(&self) -> Vec<String> {
        // int4 stands for all wider methods, since `prune` widens it.
        let int4 = self.narrow_to("int4");
        let singles = [Change::Fp8KvCache].into_iter().chain(int4);
        let remedies: Vec<_> = singles.filter_map(|one| self.prune(vec![one])).collect();
        if !remedies.is_empty() {
            return remedies;
        }
        // Listed GPUs cost nothing, so they come first.
        let mut changes = Vec::from_iter(self.use_listed_gpus());
        if self.options.kv_cache_dtype.bytes() > 1 {
            changes.push(Change::Fp8KvCache);
        }
        let with = |method: Option<Change>| [&changes, method.as_slice()].concat();
        let mut remedies = self.combine(&with(int4));
        if self.verify(&with(int4)).is_none() {
            let mut lossy = LOSSY_METHODS
                .iter()
                .filter_map(|method| self.narrow_to(method));
            remedies.extend(lossy.find_map(|method| self.prune(with(Some(method)))));
        }
        remedies
    }

    /// Ways to give a plan the memory that it lacks. Of each list, the first that fits is offered.
    fn memory_changes(&self, plan: &Plan) -> Vec<Vec<Change>> {
        let mut lists = vec![vec![Change::FullMemoryUtilization]];
        if self.options.memory_limit.is_some() {
            lists.push(vec![Change::MemoryLimitMib(
                plan.peak_bytes.div_ceil(1 << 20),
            )]);
        }
        if self.options.kv_cache_memory_bytes.is_some() {
            let num_blocks = plan
                .num_blocks
                .min(plan.max_num_blocks / 10 * 9)
                .max(plan.blocks_per_request);
            if let Some(block_bytes) = plan.ranks.iter().map(|rank| rank.block_bytes).max() {
                let size = (num_blocks as u64 * block_bytes).div_ceil(1 << 10);
                lists.push(vec![Change::KvCacheKib(size)]);
            }
        }
        if let Memory::Gpus {
            budgets, reserve, ..
        } = &plan.memory
        {
            let smaller_steps = [2048, 512]
                .into_iter()
                .filter(|&tokens| tokens < plan.step.rows);
            let min_budget = budgets.iter().min().copied().unwrap_or(0);
            let bytes_per_gpu = min_budget.saturating_sub(*reserve).max(1);
            lists.push(smaller_steps.map(Change::MaxNumBatchedTokens).collect());
            lists.push(vec![Change::EnforceEager]);
            lists.push(self.offload_changes(plan));
            lists.push(self.tensor_parallel_changes(plan, bytes_per_gpu));
        }
        if self.planner.model.mm_processor.is_some() {
            lists.push(vec![Change::LanguageModelOnly]);
        }
        lists
    }

    fn offload_changes(&self, plan: &Plan) -> Vec<Change> {
        let mut shortfall = 1;
        for (spare, rank) in plan.spare_bytes().into_iter().zip(&plan.ranks) {
            shortfall = i64::max(shortfall, plan.kv_cache_bytes(rank) as i64 - spare);
        }
        let min_gib = (self.options.cpu_offload_bytes + shortfall as u64).div_ceil(1 << 30);
        (min_gib..min_gib + 3).map(Change::CpuOffloadGib).collect()
    }

    fn tensor_parallel_changes(&self, plan: &Plan, bytes_per_gpu: u64) -> Vec<Change> {
        let options = &self.options;
        let sharded_bytes: u64 = plan
            .ranks
            .iter()
            .map(|rank| rank.weights_bytes + plan.kv_cache_bytes(rank))
            .sum();
        let min_gpus = sharded_bytes.div_ceil(bytes_per_gpu) as usize;
        let min_size = min_gpus.max(options.tensor_parallel_size + 1);
        let num_gpus = match options.device {
            Device::Cuda {
                count: Some(count), ..
            } => count,
            _ => usize::MAX,
        };
        let num_tp_groups = options.pipeline_parallel_size * options.data_parallel_size;
        let max_size = self.max_tp_size().min(num_gpus / num_tp_groups);
        let mut changes = Vec::from_iter(self.use_listed_gpus());
        for size in [min_size, min_size + 1, (min_size + 2).next_power_of_two()] {
            if size <= max_size {
                changes.push(Change::TensorParallelSize(size));
            }
        }
        changes
    }

    /// Adds `changes` one by one until the model fits. If all are not enough, tries them with more
    /// memory, and with a shorter context.
    fn combine(&self, changes: &[Change]) -> Vec<String> {
        for count in 1..=changes.len() {
            if self.verify(&changes[..count]).is_some() {
                return Vec::from_iter(self.prune(changes[..count].to_vec()));
            }
        }
        let Some((plan, _)) = self.plan_with(changes) else {
            return Vec::new();
        };
        let with = |extra: Change| [changes, &[extra]].concat();
        let mut memory_changes = self.memory_changes(&plan).into_iter().flatten();
        let more_memory = memory_changes.find(|&extra| self.verify(&with(extra)).is_some());
        [more_memory, shorter_context(&plan)]
            .into_iter()
            .flatten()
            .filter_map(|extra| self.prune(with(extra)))
            .collect()
    }

    /// Widens the weights as far as they fit.
    fn widen(&self, changes: &mut [Change]) {
        for index in 0..changes.len() {
            let Change::Quantization(method) = changes[index] else {
                continue;
            };
            let wider = METHODS.into_iter().take_while(|wider| *wider != method);
            let widest = wider.map(Change::Quantization).find(|&change| {
                let mut widened = changes.to_vec();
                widened[index] = change;
                self.verify(&widened).is_some()
            });
            changes[index] = widest.unwrap_or(changes[index]);
        }
    }

    /// If the changes are enough: their flags, with the widest weights that fit, and without the
    /// changes that the others make unnecessary.
    fn prune(&self, mut changes: Vec<Change>) -> Option<String> {
        self.verify(&changes)?;
        self.widen(&mut changes);
        for index in (0..changes.len()).rev() {
            let mut without = changes.clone();
            without.remove(index);
            if !without.is_empty() && self.verify(&without).is_some() {
                changes = without;
            }
        }
        self.verify(&changes)
    }
}

fn shorter_context(plan: &Plan) -> Option<Change> {
    let length = plan.longest_that_fits;
    (length > 0).then_some(Change::MaxModelLen(length))
}

impl Planner {
    /// Each remedy is a string of flags that is enough by itself.
    pub(super) fn remedies(&self, options: &Options) -> Vec<String> {
        let default_len = self
            .model
            .architecture
            .context
            .length
            .min(REMEDY_MAX_MODEL_LEN);
        let search = RemedySearch {
            planner: self,
            options: Options {
                max_model_len: Some(options.max_model_len.unwrap_or(default_len)),
                ..options.clone()
            },
        };
        let Some((plan, _)) = search.plan_with(&[]) else {
            return Vec::new();
        };
        let mut remedies = Vec::new();
        if let Some(change) = shorter_context(&plan)
            && let Some(flags) = search.verify(&[change])
        {
            remedies.push(flags);
        }
        remedies.extend(search.quantization_remedies());
        for changes in search.memory_changes(&plan) {
            if let Some(flags) = changes.iter().find_map(|&change| search.verify(&[change])) {
                remedies.push(flags);
            }
        }
        let mut seen = HashSet::new();
        remedies.retain(|remedy| seen.insert(remedy.clone()));
        remedies
    }
}
