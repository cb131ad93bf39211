//! What processes under `mpirun` settle before they load: their shares of a machine, and that they
//! run the same thing.

use checkpoint::Checkpoint;
use cluster::Cluster;
use config::{Device, HostMemory, Options, machine};
use ops::{ProcessGroup, Result, bail};
use plan::{Model, Plan, device};

use crate::wire::{decode, encode};

fn gather<T: serde::Serialize + for<'a> serde::Deserialize<'a>>(
    cluster: &Cluster,
    own: T,
) -> Result<Vec<T>> {
    cluster
        .everyone()
        .all_gather(encode(&own))?
        .iter()
        .map(|bytes| decode(bytes))
        .collect()
}

/// Ranks on one host share its memory, and those that are bound to the same cores share those.
pub fn share_machine(mut options: Options, cluster: &Cluster) -> Result<Options> {
    let ranks = options.ranks();
    let processes = cluster.hosts.len();
    if options.data_parallel_size > 1 {
        bail!(
            "bad-flag",
            "mpirun runs one replica; leave out --data-parallel-size, and put several servers \
             behind a router"
        );
    }
    if ranks != processes {
        bail!(
            "bad-flag",
            "mpirun has started {processes} processes, and --tensor-parallel-size × \
             --pipeline-parallel-size is {ranks}; make them equal"
        );
    }
    let own = (
        cluster.hosts[cluster.transport.rank().index].clone(),
        cpu::numa_nodes(),
    );
    let sharing = gather(cluster, own.clone())?
        .iter()
        .filter(|&other| *other == own)
        .count();
    if std::env::var_os("TOKENMILL_THREADS").is_none() {
        options.threads = Some((machine::threads()? / sharing).max(1));
    }
    let HostMemory { total, available } = HostMemory::measure();
    let neighbours = cluster.local_rank().count as u64;
    Ok(Options {
        host_memory: Some(HostMemory {
            total: total / neighbours,
            available: available / neighbours,
        }),
        ..options
    })
}

fn expect_own_gpu(cluster: &Cluster, options: &Options) -> Result<()> {
    let index = cluster.transport.rank().index;
    let gpu = cuda::Gpu::open(device::ordinals(options).start)?;
    let own = (cluster.hosts[index].clone(), gpu.identity()?);
    match gather(cluster, own.clone())?[..index]
        .iter()
        .position(|other| *other == own)
    {
        Some(other) => bail!(
            "bad-flag",
            "it has the same GPU as rank {other}; start no more ranks on a host than it has GPUs, \
             or use --device cpu"
        ),
        None => Ok(()),
    }
}

/// Fails on a rank that differs from the first, or shares a GPU.
pub fn check_consistency(cluster: &Cluster, model: &Model, options: &Options) -> Result<()> {
    let mut weights = blake3::Hasher::new();
    let mut adapters = blake3::Hasher::new();
    for entry in &model.inventory.entries {
        weights.update(format!("{} {:?}", entry.name, entry.stored.spec).as_bytes());
    }
    for sample in model.checkpoint.iter().flat_map(Checkpoint::samples) {
        weights.update(&sample?);
    }
    for adapter in &model.architecture.adapters {
        adapters.update(&encode(&(&adapter.name, adapter.alpha()?)));
        for sample in adapter.samples() {
            adapters.update(&sample?);
        }
    }
    let hashed = |text: String| blake3::hash(text.as_bytes()).to_hex()[..12].to_owned();
    let facts = [
        ("version", env!("CARGO_PKG_VERSION").into()),
        (
            "device",
            if options.device == Device::Cpu {
                "cpu"
            } else {
                "cuda"
            }
            .into(),
        ),
        (
            "set of --lora-modules",
            adapters.finalize().to_hex()[..12].into(),
        ),
        (
            "config.json, with the flags that change it or concern images,",
            hashed(format!("{:?}", model.architecture)),
        ),
        ("checkpoint", weights.finalize().to_hex()[..12].into()),
        (
            "--tensor-parallel-size",
            options.tensor_parallel_size.to_string(),
        ),
        (
            "--max-num-batched-tokens",
            options.step_tokens().to_string(),
        ),
        (
            "--quantization and --dtype",
            format!("{:?} and {:?}", model.on_load, options.dtype),
        ),
        ("--kv-cache-dtype", options.kv_cache_dtype.name().into()),
        ("use of graphs", options.uses_graphs().to_string()),
    ];
    let first = gather(
        cluster,
        Vec::from_iter(facts.iter().map(|(_, fact): &(_, String)| fact.clone())),
    )?
    .swap_remove(0);
    match facts
        .iter()
        .zip(first)
        .find(|((_, own), first)| own != first)
    {
        Some(((name, own), first)) => bail!(
            "ranks-differ",
            "its {name} is {own}, and rank 0's is {first}; give all ranks the same files and flags"
        ),
        None if options.device != Device::Cpu => expect_own_gpu(cluster, options),
        None => Ok(()),
    }
}

/// The smallest memory decides.
pub fn agree_on_plan(cluster: &Cluster, options: &Options, plan: &mut Plan) -> Result<()> {
    for (rank, (length, blocks)) in gather(cluster, (plan.max_model_len, plan.num_blocks))?
        .into_iter()
        .enumerate()
    {
        if length < plan.max_model_len && options.max_model_len.is_some() {
            bail!(
                "ranks-differ",
                "its --max-model-len is {}, and rank {rank} has planned for {length}; give all \
                 ranks the same flags",
                plan.max_model_len
            );
        }
        if length < plan.max_model_len && cluster.transport.rank().index == 0 {
            tracing::info!(
                "the context is {length} tokens, as rank {rank} on {} has planned",
                cluster.hosts[rank]
            );
        }
        plan.shrink_to(length, blocks);
    }
    Ok(())
}

/// Waits until all have loaded.
pub fn barrier(cluster: &Cluster) -> Result<()> {
    gather(cluster, ()).map(drop)
}
