//! Changes to the flags that would make a plan fit. None is offered until it has been planned.

use ops::Float;
use plan::Plan;

use super::Planner;
use crate::{Device, Options};

#[derive(Clone, Copy)]
enum Change {
    Length(usize),
    Fp8Cache,
    Quantize(&'static str),
    OffloadGib(u64),
    Ranks(usize),
    AllMemory,
    LimitMib(u64),
    CacheBytes(u64),
    Eager,
    StepTokens(usize),
}

impl Change {
    /// Changes the options, and returns the flag that does the same.
    fn apply(self, options: &mut Options) -> String {
        macro_rules! set {
            ($field:ident = $value:expr, $($flag:tt)+) => {{
                options.$field = $value;
                format!($($flag)+)
            }};
        }
        match self {
            Self::Length(length) => set!(max_model_len = Some(length), "--max-model-len {length}"),
            Self::Fp8Cache => set!(kv_cache_dtype = Float::E4m3, "--kv-cache-dtype {}", "fp8"),
            Self::Quantize(method) => set!(quantization = Some(method.into()), "--quantization {method}"),
            Self::OffloadGib(size) => set!(cpu_offload_bytes = size << 30, "--cpu-offload-gb {size}"),
            Self::AllMemory => set!(memory_utilization = Some(1.0), "--gpu-memory-utilization {:.1}", 1.0),
            Self::LimitMib(size) => set!(memory_limit = Some(size << 20), "--memory-limit {size}MiB"),
            Self::CacheBytes(size) => set!(kv_cache_memory_bytes = Some(size), "--kv-cache-memory-bytes {size}"),
            Self::Eager => set!(enforce_eager = true, "--{}", "enforce-eager"),
            Self::StepTokens(count) => set!(max_num_batched_tokens = count, "--max-num-batched-tokens {count}"),
            Self::Ranks(ranks) => {
                options.tensor_parallel_size = ranks;
                match &mut options.device {
                    Device::Cuda { memory } if (2..ranks).contains(&memory.len()) => {
                        *memory = memory.iter().copied().min().into_iter().collect();
                        format!("--tensor-parallel-size {ranks} --device-memory {}MiB", memory[0] >> 20)
                    }
                    _ => format!("--tensor-parallel-size {ranks}"),
                }
            }
        }
    }
}

impl Planner {
    pub(super) fn remedies(&self, options: &Options, plan: &Plan) -> Vec<String> {
        let attempt = |changes: &[Change]| {
            let mut changed = options.clone();
            let flags: Vec<_> = changes.iter().map(|change| change.apply(&mut changed)).collect();
            Some((self.attempt(&changed, false).ok()?, flags.join(" ")))
        };
        // Where the length was left to the plan, say so if it shrinks.
        let verified = |changes: &[Change]| {
            attempt(changes).filter(|(changed, _)| changed.fits).map(|(changed, flags)| match options.max_model_len {
                None if changed.length < plan.length => format!("{flags} --max-model-len {}", changed.length),
                _ => flags,
            })
        };
        let can_quantize = self.model.stored_quantization().is_none();
        let block_bytes = plan.ranks.iter().map(|rank| rank.block_bytes).max().unwrap_or(0);
        let shrinks: Vec<_> = [Change::Fp8Cache, Change::Quantize("int8"), Change::Quantize("int4")]
            .into_iter()
            .take(if can_quantize { 3 } else { 1 })
            .collect();

        // Of each list, the first that fits is offered.
        let mut choices = vec![Vec::from_iter((plan.longest > 0).then_some(Change::Length(plan.longest)))];
        choices.extend(shrinks.iter().map(|&change| vec![change]));
        if options.kv_cache_memory_bytes.is_some() {
            choices.push(vec![Change::CacheBytes(
                plan.blocks.min(plan.room).max(plan.blocks_per_request) as u64 * block_bytes,
            )]);
        }
        choices.push(vec![Change::AllMemory]);
        choices.push(Vec::from_iter(options.memory_limit.map(|_| Change::LimitMib(plan.peak_bytes.div_ceil(1 << 20)))));
        choices.push(vec![Change::StepTokens(128)]);
        if options.device != Device::Cpu {
            let lack = plan
                .spare_bytes()
                .iter()
                .zip(&plan.ranks)
                .map(|(spare, rank)| plan.kv_cache_bytes(rank) as i64 - spare)
                .max();
            let least = (options.cpu_offload_bytes + lack.unwrap_or(0).max(1) as u64).div_ceil(1 << 30);
            let more_ranks = (1..=3).map(|doublings| options.tensor_parallel_size << doublings);
            choices.push(vec![Change::Eager]);
            choices.push((least..least + 3).map(Change::OffloadGib).collect());
            choices.push(
                more_ranks.filter(|&ranks| ranks <= self.model.architecture.heads.query).map(Change::Ranks).collect(),
            );
        }
        let mut remedies: Vec<_> =
            choices.iter().filter_map(|choices| choices.iter().find_map(|&change| verified(&[change]))).collect();
        // Where nothing smaller fits by itself, try everything smaller together.
        if plan.longest == 0 && shrinks.iter().all(|&change| verified(&[change]).is_none()) {
            let mut all = vec![Change::Fp8Cache];
            all.extend(can_quantize.then_some(Change::Quantize("int4")));
            let shorter = attempt(&all).filter(|(changed, _)| !changed.fits && changed.longest > 0);
            all.extend(shorter.map(|(changed, _)| Change::Length(changed.longest)));
            remedies.splice(0..0, verified(&all));
        }
        remedies
    }
}
