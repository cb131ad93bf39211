//! Changes to the flags that would make a plan fit. None is offered until it has been planned.

use std::collections::HashSet;

use config::{Device, Options};
use ops::Float;

use super::Planner;
use crate::{Memory, Plan};

/// The context that remedies make room for when the user has asked for none.
pub const MODEST_LENGTH: usize = 4096;

#[derive(Clone, Copy)]
enum Change {
    Length(usize),
    Fp8Cache,
    Quantize(&'static str),
    OffloadGib(u64),
    DistributedExecutor(usize),
    AllMemory,
    LimitMib(u64),
    CacheKib(u64),
    StepTokens(usize),
    Eager,
    TextOnly,
}

impl Change {
    /// Changes the options, and returns the flag that does the same.
    fn apply(self, options: &mut Options) -> String {
        macro_rules! set {
            ($field:ident = $value:expr, $flag:expr) => {{
                options.$field = $value;
                $flag.into()
            }};
        }
        match self {
            Self::Length(length) => set!(
                max_model_len = Some(length),
                format!("--max-model-len {length}")
            ),
            Self::Fp8Cache => set!(kv_cache_dtype = Float::E4m3, "--kv-cache-dtype fp8"),
            Self::Quantize(method) => set!(
                quantization = Some(method.into()),
                format!("--quantization {method}")
            ),
            Self::OffloadGib(size) => set!(
                cpu_offload_bytes = size << 30,
                format!("--cpu-offload-gb {size}")
            ),
            Self::AllMemory => set!(
                memory_utilization = Some(1.0),
                "--gpu-memory-utilization 1.0"
            ),
            Self::LimitMib(size) => set!(
                memory_limit = Some(size << 20),
                format!("--memory-limit {size}MiB")
            ),
            Self::CacheKib(size) => {
                set!(
                    kv_cache_memory_bytes = Some(size << 10),
                    format!("--kv-cache-memory-bytes {size}KiB")
                )
            }
            Self::StepTokens(count) => {
                set!(
                    max_num_batched_tokens = Some(count),
                    format!("--max-num-batched-tokens {count}")
                )
            }
            Self::Eager => set!(enforce_eager = true, "--enforce-eager"),
            Self::TextOnly => {
                options.images.per_prompt = Some(0);
                "--language-model-only".into()
            }
            Self::DistributedExecutor(ranks) => {
                options.tensor_parallel_size = ranks;
                match &mut options.device {
                    Device::Cuda { memory, .. } if (2..ranks).contains(&memory.len()) => {
                        let mebibytes = memory.iter().min().map_or(0, |smallest| smallest >> 20);
                        *memory = vec![mebibytes << 20];
                        format!("--tensor-parallel-size {ranks} --device-memory {mebibytes}MiB")
                    }
                    _ => format!("--tensor-parallel-size {ranks}"),
                }
            }
        }
    }
}

struct Search<'a> {
    planner: &'a Planner,
    options: Options,
}

impl Search<'_> {
    fn attempt(&self, changes: &[Change]) -> Option<(Plan, String)> {
        let mut changed = self.options.clone();
        let flags: Vec<_> = changes
            .iter()
            .map(|change| change.apply(&mut changed))
            .collect();
        Some((self.planner.attempt(&changed).ok()?, flags.join(" ")))
    }

    fn verified(&self, changes: &[Change]) -> Option<String> {
        self.attempt(changes)
            .filter(|(plan, _)| plan.fits)
            .map(|(_, flags)| flags)
    }

    /// How many GPUs the user has listed, if that is more than the ranks and the model can use them
    /// all.
    fn listed_gpus(&self) -> Option<usize> {
        let usable = self.options.tensor_parallel_size + 1
            ..=self.planner.model.architecture.max_tensor_parallel_size();
        match &self.options.device {
            Device::Cuda { memory, .. } => {
                Some(memory.len()).filter(|count| usable.contains(count))
            }
            _ => None,
        }
    }

    /// Ways to give a plan the memory that it lacks. Of each list, the first that fits is offered.
    fn more_memory(&self, plan: &Plan) -> Vec<Vec<Change>> {
        let Options {
            tensor_parallel_size: ranks,
            cpu_offload_bytes,
            memory_limit,
            ..
        } = self.options;
        let mut ways = vec![
            vec![Change::AllMemory],
            Vec::from_iter(
                memory_limit.map(|_| Change::LimitMib(plan.peak_bytes.div_ceil(1 << 20))),
            ),
        ];
        if self.options.kv_cache_memory_bytes.is_some() {
            let blocks = plan
                .num_blocks
                .min(plan.room / 10 * 9)
                .max(plan.blocks_per_request) as u64;
            ways.push(Vec::from_iter(
                plan.ranks
                    .iter()
                    .map(|rank| (blocks * rank.block_bytes).div_ceil(1 << 10))
                    .max()
                    .map(Change::CacheKib),
            ));
        }
        if let Memory::Gpus {
            budgets, reserve, ..
        } = &plan.memory
        {
            let lack = plan
                .spare_bytes()
                .iter()
                .zip(&plan.ranks)
                .map(|(spare, rank)| plan.kv_cache_bytes(rank) as i64 - spare)
                .max();
            let least = (cpu_offload_bytes + lack.unwrap_or(0).max(1) as u64).div_ceil(1 << 30);
            let shared: u64 = plan
                .ranks
                .iter()
                .map(|rank| rank.weights_bytes + plan.kv_cache_bytes(rank))
                .sum();
            let fewest = (shared.div_ceil(
                budgets
                    .iter()
                    .min()
                    .map_or(1, |budget| budget.saturating_sub(*reserve).max(1)),
            ) as usize)
                .max(ranks + 1);
            let counts = [fewest, fewest + 1, (fewest + 2).next_power_of_two()].into_iter();
            let present = if let Device::Cuda {
                count: Some(count), ..
            } = self.options.device
            {
                count
            } else {
                usize::MAX
            };
            let present =
                present / (self.options.pipeline_parallel_size * self.options.data_parallel_size);
            let counts = counts.filter(|&count| {
                count
                    <= self
                        .planner
                        .model
                        .architecture
                        .max_tensor_parallel_size()
                        .min(present)
            });
            ways.push(
                [2048, 512]
                    .into_iter()
                    .filter(|&count| count < plan.step.rows)
                    .map(Change::StepTokens)
                    .collect(),
            );
            ways.push(vec![Change::Eager]);
            ways.push((least..least + 3).map(Change::OffloadGib).collect());
            ways.push(
                self.listed_gpus()
                    .into_iter()
                    .chain(counts)
                    .map(Change::DistributedExecutor)
                    .collect(),
            );
        }
        ways.extend(
            self.planner
                .model
                .mm_processor
                .as_ref()
                .map(|_| vec![Change::TextOnly]),
        );
        ways
    }

    /// Piles `changes` up until they fit, and then leaves out those that are not needed. If all are
    /// not enough, tries them with more memory, and with a shorter context.
    fn combined(&self, changes: &[Change]) -> Vec<String> {
        let Some(count) =
            (1..=changes.len()).find(|&count| self.verified(&changes[..count]).is_some())
        else {
            let Some((plan, _)) = self.attempt(changes) else {
                return Vec::new();
            };
            let last = self
                .more_memory(&plan)
                .concat()
                .into_iter()
                .find(|&last| self.verified(&[changes, &[last]].concat()).is_some());
            let lasts = last
                .into_iter()
                .chain((plan.longest > 0).then_some(Change::Length(plan.longest)));
            return lasts
                .filter_map(|last| self.pruned([changes, &[last]].concat()))
                .collect();
        };
        Vec::from_iter(self.pruned(changes[..count].to_vec()))
    }

    /// Leaves out the changes that the others make needless.
    fn pruned(&self, mut changes: Vec<Change>) -> Option<String> {
        for at in (0..changes.len()).rev() {
            let without = [&changes[..at], &changes[at + 1..]].concat();
            if self.verified(&without).is_some() {
                changes = without;
            }
        }
        self.verified(&changes)
    }
}

impl Planner {
    pub(super) fn remedies(&self, options: &Options) -> Vec<String> {
        let length = options
            .max_model_len
            .unwrap_or(self.model.architecture.context.length.min(MODEST_LENGTH));
        let search = Search {
            planner: self,
            options: Options {
                max_model_len: Some(length),
                ..options.clone()
            },
        };
        let Some((plan, _)) = search.attempt(&[]) else {
            return Vec::new();
        };
        let methods = if self.model.stored_quantization().is_none() {
            &["int8", "int4"][..]
        } else {
            &[]
        };
        let smaller: Vec<_> = [Change::Fp8Cache]
            .into_iter()
            .chain(methods.iter().map(|method| Change::Quantize(method)))
            .collect();
        let first_that_fits =
            |ways: &Vec<Change>| ways.iter().find_map(|&change| search.verified(&[change]));
        let mut remedies: Vec<_> = smaller
            .iter()
            .filter_map(|&change| search.verified(&[change]))
            .collect();
        if remedies.is_empty() {
            // The GPUs that are listed cost nothing, and int4 stands for both methods.
            let listed = search.listed_gpus();
            let is_new = |change: &&Change| match change {
                Change::Quantize(method) => {
                    *method == "int4" && options.quantization.as_deref() != Some(method)
                }
                _ => options.kv_cache_dtype != Float::E4m3,
            };
            remedies = search.combined(
                &listed
                    .map(Change::DistributedExecutor)
                    .iter()
                    .chain(smaller.iter().filter(is_new))
                    .copied()
                    .collect::<Vec<_>>(),
            );
        }
        let shorter = (plan.longest > 0)
            .then(|| search.verified(&[Change::Length(plan.longest)]))
            .flatten();
        let more_memory = search.more_memory(&plan);
        let mut seen = HashSet::new();
        let all = shorter
            .into_iter()
            .chain(remedies)
            .chain(more_memory.iter().filter_map(first_that_fits));
        all.filter(|remedy| seen.insert(remedy.clone())).collect()
    }
}
