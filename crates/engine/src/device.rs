//! Chooses the device, and measures its cards.

use cuda::{Card, Library};
use ops::{Result, bail};

use crate::{Device, Options};

/// Returns options whose device is settled, and what to add to its description. Only what `will_run` needs real cards.
pub fn choose(mut options: Options, will_run: bool) -> Result<(Options, String)> {
    let (limits, why) = match &options.device {
        Device::Cpu => return Ok((options, String::new())),
        Device::Cuda { memory, .. } if !will_run && !memory.is_empty() => {
            return Ok((options, ", as described".into()));
        }
        Device::Cuda { memory, .. } => (memory.clone(), ""),
        Device::Auto => match usable() {
            Ok(()) => (Vec::new(), ", since there is a card"),
            Err(error) => {
                options.device = Device::Cpu;
                if error.code == "no-cuda" {
                    return Ok((options, ", since there is no card".into()));
                }
                tracing::warn!("the CPU is used, and not a card: {error}");
                return Ok((options, ", since no card can be used".into()));
            }
        },
    };
    usable().map_err(|mut error| {
        error.message += if will_run { "" } else { ". --device-memory 24GiB plans for a card that is not here" };
        error
    })?;
    let (ranks, count) = (options.tensor_parallel_size, Card::count()?);
    if ranks > count {
        bail!(
            "bad-flag",
            "--tensor-parallel-size {ranks} needs as many cards, and there are {count}; lower it, check CUDA_VISIBLE_DEVICES, or use --device cpu"
        );
    }
    if ranks > 1 {
        Library::Nccl.version()?;
    }
    if let Err(error) = Library::CublasLt.version() {
        tracing::warn!("prompts will be slower: {error}");
    }
    let cards = (0..ranks.max(1)).map(Card::open).collect::<Result<Vec<_>>>()?;
    let free = |card: &&Card| {
        Ok(card.memory()?[0].min(limits.get(card.ordinal).or(limits.last()).copied().unwrap_or(u64::MAX)))
    };
    options.device = Device::Cuda { memory: cards.iter().map(free).collect::<Result<_>>()?, count: Some(count) };
    Ok((options, format!(" ({}){why}", cards[0])))
}

fn usable() -> Result<()> {
    if Card::count()? == 0 {
        bail!("no-cuda", "NVIDIA's driver sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    }
    Card::open(0).and_then(|_| Library::Nvrtc.version()).map(drop)
}
