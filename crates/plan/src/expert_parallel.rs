//! `--enable-expert-parallel` with `--data-parallel-size`. vLLM then spreads one copy of the experts
//! over the GPUs of all replicas. Here those replicas merge into one, by tensor parallelism, which
//! also holds each weight once.

use config::{Device, Options};
use cuda::Library;
use models::Architecture;
use ops::error;

use crate::diagnostics::Diagnostics;

/// Moves a factor from the data-parallel size to the tensor-parallel size. Afterwards
/// `enable_expert_parallel` says whether it did.
pub fn merge_replicas(model: &Architecture, options: &mut Options, diagnostics: &mut Diagnostics) {
    if !options.enable_expert_parallel {
        return;
    }
    let tp_size = options.tensor_parallel_size;
    let dp_size = options.data_parallel_size;
    let message = match replicas_to_merge(model, options) {
        Ok(count) => {
            options.tensor_parallel_size *= count;
            options.data_parallel_size /= count;
            format!(
                "-tp {tp_size} -dp {dp_size} --enable-expert-parallel runs on GPUs as -tp {} -dp \
                 {}: {count} replicas share one copy of the weights, one scheduler and one \
                 --max-num-seqs",
                options.tensor_parallel_size, options.data_parallel_size
            )
        }
        Err(reason) => {
            options.enable_expert_parallel = false;
            format!("--enable-expert-parallel has no effect: {reason}")
        }
    };
    diagnostics.notice(error!("no-effect", "{message}"));
}

/// How many replicas become one, or why none do.
fn replicas_to_merge(model: &Architecture, options: &Options) -> Result<usize, &'static str> {
    let dp_size = options.data_parallel_size;
    if !model.has_experts() {
        return Err("the model has no experts");
    }
    if dp_size <= 1 {
        return Err("tensor parallelism always shards the experts");
    }
    if options.device == Device::Cpu {
        return Err("on a CPU, replicas share one copy of the weights");
    }
    let has_real_gpus = matches!(options.device, Device::Cuda { count: Some(_), .. });
    if has_real_gpus && Library::Nccl.version().is_err() {
        return Err("without NCCL, each replica holds all the experts");
    }
    let max_count = model.max_tensor_parallel_size() / options.tensor_parallel_size.max(1);
    (2..=max_count.min(dp_size))
        .rfind(|&count| dp_size.is_multiple_of(count))
        .ok_or("the model has too few attention heads to be sharded over several replicas' GPUs")
}
