//! Resolves `--device`, and measures the GPUs' free memory.

use std::ops::Range;

use config::{Device, Options, ParallelConfig};
use cuda::{Gpu, Library};
use ops::{Result, bail};

/// Returns the options with their device resolved, and a suffix for the device's description. GPUs
/// that `--device-memory` describes need to exist only if the model `will_run`.
pub fn choose(options: Options, will_run: bool) -> Result<(Options, String)> {
    let (device, description) = resolve(&options.device, &options.parallel_config(), will_run)?;
    Ok((Options { device, ..options }, description))
}

fn resolve(
    requested: &Device,
    parallel: &ParallelConfig,
    will_run: bool,
) -> Result<(Device, String)> {
    let (memory_limits, reason) = match requested {
        Device::Cpu => return Ok((Device::Cpu, String::new())),
        Device::Cuda { memory, .. } if !will_run && !memory.is_empty() => {
            return Ok((requested.clone(), ", as described".into()));
        }
        Device::Cuda { memory, .. } => (memory.as_slice(), ""),
        Device::Auto => match check_cuda(parallel) {
            Ok(()) => (&[][..], ", since there is a GPU"),
            Err(error) if error.code == "no-cuda" => {
                return Ok((Device::Cpu, ", since there is no GPU".into()));
            }
            Err(error) => {
                tracing::warn!("the CPU is used, and not a GPU: {error}");
                return Ok((Device::Cpu, ", since no GPU can be used".into()));
            }
        },
    };
    if let Err(mut error) = check_cuda(parallel) {
        if !will_run {
            error.message += ". --device-memory 24GiB plans for a GPU that is not here";
        }
        return Err(error);
    }
    let gpus = open_gpus(parallel)?;
    let mut memory = Vec::new();
    for gpu in &gpus {
        let [free, _total] = gpu.memory()?;
        let limit = memory_limits.get(gpu.ordinal).or(memory_limits.last());
        memory.push(limit.map_or(free, |&limit| free.min(limit)));
    }
    let count = Some(Gpu::count()?);
    Ok((
        Device::Cuda { memory, count },
        format!(" ({}){reason}", gpus[0]),
    ))
}

fn open_gpus(parallel: &ParallelConfig) -> Result<Vec<&'static Gpu>> {
    let ordinals = ordinals(parallel);
    let count = Gpu::count()?;
    if ordinals.end > count {
        bail!(
            "bad-flag",
            "{} ranks on this machine need as many GPUs, and there are {count}; lower -tp × -pp × \
             -dp, check CUDA_VISIBLE_DEVICES, or use --device cpu",
            ordinals.end
        );
    }
    if parallel.tensor_parallel_size > 1 {
        Library::Nccl.version()?;
    }
    if let Err(error) = Library::CublasLt.version() {
        tracing::warn!("prompts will be slower: {error}");
    }
    ordinals.map(Gpu::open).collect()
}

/// The ordinals of this process's GPUs. If a launcher shows each process one GPU, that is GPU 0.
pub fn ordinals(parallel: &ParallelConfig) -> Range<usize> {
    let first = match &parallel.cluster {
        Some(cluster) if Gpu::count() != Ok(1) => cluster.local_rank().index,
        _ => 0,
    };
    first..first + parallel.num_local_ranks().max(1)
}

/// Checks that a GPU can be opened, and kernels compiled.
fn check_cuda(parallel: &ParallelConfig) -> Result<()> {
    let count = Gpu::count()?;
    if count == 0 {
        bail!(
            "no-cuda",
            "NVIDIA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
    }
    Gpu::open(ordinals(parallel).start.min(count - 1))?;
    Library::Nvrtc.version()?;
    Ok(())
}
