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
        Device::Auto => match usable(&options) {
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
    usable(&options).map_err(|mut error| {
        error.message += if will_run { "" } else { ". --device-memory 24GiB plans for a card that is not here" };
        error
    })?;
    let ordinals = ordinals(&options);
    let count = Card::count()?;
    if ordinals.end > count {
        bail!(
            "bad-flag",
            "{} ranks on this machine need as many cards, and there are {count}; lower -tp × -pp × -dp, check CUDA_VISIBLE_DEVICES, or use --device cpu",
            ordinals.end
        );
    }
    if options.tensor_parallel_size > 1 {
        Library::Nccl.version()?;
    }
    if let Err(error) = Library::CublasLt.version() {
        tracing::warn!("prompts will be slower: {error}");
    }
    let cards = ordinals.map(Card::open).collect::<Result<Vec<_>>>()?;
    let free = |card: &&Card| {
        Ok(card.memory()?[0].min(limits.get(card.ordinal).or(limits.last()).copied().unwrap_or(u64::MAX)))
    };
    options.device = Device::Cuda { memory: cards.iter().map(free).collect::<Result<_>>()?, count: Some(count) };
    Ok((options, format!(" ({}){why}", cards[0])))
}

/// Of this process's cards. Under a launcher that shows each process only its own, that is the first.
pub fn ordinals(options: &Options) -> std::ops::Range<usize> {
    let first =
        options.cluster.as_ref().filter(|_| Card::count() != Ok(1)).map_or(0, |cluster| cluster.local_rank().index);
    first..first + options.ranks_here().max(1)
}

fn usable(options: &Options) -> Result<()> {
    if Card::count()? == 0 {
        bail!("no-cuda", "NVIDIA's driver sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    }
    Card::open(ordinals(options).start.min(Card::count()? - 1)).and_then(|_| Library::Nvrtc.version()).map(drop)
}
