//! Chooses the device, and measures its GPUs.

use config::{Device, Options};
use cuda::{Gpu, Library};
use ops::{Result, bail};

/// Returns options whose device is settled, and what to add to its description. Only what
/// `will_run` needs real GPUs.
pub fn choose(mut options: Options, will_run: bool) -> Result<(Options, String)> {
    let (limits, why) = match &options.device {
        Device::Cpu => return Ok((options, String::new())),
        Device::Cuda { memory, .. } if !will_run && !memory.is_empty() => {
            return Ok((options, ", as described".into()));
        }
        Device::Cuda { memory, .. } => (memory.clone(), ""),
        Device::Auto => match usable(&options) {
            Ok(()) => (Vec::new(), ", since there is a GPU"),
            Err(error) => {
                options.device = Device::Cpu;
                if error.code == "no-cuda" {
                    return Ok((options, ", since there is no GPU".into()));
                }
                tracing::warn!("the CPU is used, and not a GPU: {error}");
                return Ok((options, ", since no GPU can be used".into()));
            }
        },
    };
    usable(&options).map_err(|mut error| {
        error.message += if will_run {
            ""
        } else {
            ". --device-memory 24GiB plans for a GPU that is not here"
        };
        error
    })?;
    let ordinals = ordinals(&options);
    let count = Gpu::count()?;
    if ordinals.end > count {
        bail!(
            "bad-flag",
            "{} ranks on this machine need as many GPUs, and there are {count}; lower -tp × -pp × \
             -dp, check CUDA_VISIBLE_DEVICES, or use --device cpu",
            ordinals.end
        );
    }
    if options.tensor_parallel_size > 1 {
        Library::Nccl.version()?;
    }
    if let Err(error) = Library::CublasLt.version() {
        tracing::warn!("prompts will be slower: {error}");
    }
    let gpus = ordinals.map(Gpu::open).collect::<Result<Vec<_>>>()?;
    let free = |gpu: &&Gpu| {
        Ok(gpu.memory()?[0].min(
            limits
                .get(gpu.ordinal)
                .or(limits.last())
                .copied()
                .unwrap_or(u64::MAX),
        ))
    };
    options.device = Device::Cuda {
        memory: gpus.iter().map(free).collect::<Result<_>>()?,
        count: Some(count),
    };
    Ok((options, format!(" ({}){why}", gpus[0])))
}

/// Of this process's GPUs. Under a launcher that shows each process only its own, that is the
/// first.
pub fn ordinals(options: &Options) -> std::ops::Range<usize> {
    let first = options
        .cluster
        .as_ref()
        .filter(|_| Gpu::count() != Ok(1))
        .map_or(0, |cluster| cluster.local_rank().index);
    first..first + options.ranks_here().max(1)
}

fn usable(options: &Options) -> Result<()> {
    if Gpu::count()? == 0 {
        bail!(
            "no-cuda",
            "NVIDIA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
    }
    Gpu::open(ordinals(options).start.min(Gpu::count()? - 1))
        .and_then(|_| Library::Nvrtc.version())
        .map(drop)
}
