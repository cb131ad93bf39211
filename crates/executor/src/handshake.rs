//! The handshake between processes under `mpirun`. Before they load, they divide each host's cores
//! and memory, check that they run the same model, and agree on one plan.

use checkpoint::Checkpoint;
use cluster::Cluster;
use config::{Device, HostMemory, Options, machine};
use ops::{ProcessGroup, Result, bail};
use plan::{Model, Plan, device};

use crate::messages::{decode, encode};

pub(crate) fn all_gather<T: serde::Serialize + for<'a> serde::Deserialize<'a>>(
    cluster: &Cluster,
    value: T,
) -> Result<Vec<T>> {
    cluster
        .world_group()
        .all_gather(encode(&value))?
        .iter()
        .map(|bytes| decode(bytes))
        .collect()
}

/// Ranks on one host share its memory, and those that are bound to the same cores share those.
pub fn share_machine(mut options: Options, cluster: &Cluster) -> Result<Options> {
    let ranks = options.parallel_config().world_size();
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
    let host = &cluster.hosts[cluster.transport.rank().index];
    let nodes = cpu::Topology::of_this_thread().numa_nodes();
    let cpus: Vec<_> = nodes.into_iter().flat_map(|node| node.cpus).collect();
    let placement = (host.clone(), cpus);
    let placements = all_gather(cluster, placement.clone())?;
    let ranks_on_cores = placements
        .iter()
        .filter(|&other| *other == placement)
        .count();
    if std::env::var_os("TOKENMILL_THREADS").is_none() {
        options.threads = Some((machine::threads()? / ranks_on_cores).max(1));
    }
    let memory = HostMemory::measure();
    let ranks_on_host = cluster.local_rank().count as u64;
    options.host_memory = Some(HostMemory {
        total: memory.total / ranks_on_host,
        available: memory.available / ranks_on_host,
    });
    Ok(options)
}

fn check_gpu_is_unshared(cluster: &Cluster, options: &Options) -> Result<()> {
    let rank = cluster.transport.rank().index;
    let gpu = cuda::Gpu::open(device::ordinals(&options.parallel_config()).start)?;
    let placement = (cluster.hosts[rank].clone(), gpu.identity()?);
    let placements = all_gather(cluster, placement.clone())?;
    if let Some(other) = placements[..rank]
        .iter()
        .position(|other| *other == placement)
    {
        bail!(
            "bad-flag",
            "it has the same GPU as rank {other}; start no more ranks on a host than it has GPUs, \
             or use --device cpu"
        );
    }
    Ok(())
}

fn short_hex(hash: blake3::Hash) -> String {
    hash.to_hex()[..12].into()
}

fn checkpoint_hash(model: &Model) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for entry in &model.inventory.entries {
        hasher.update(format!("{} {:?}", entry.name, entry.stored.spec).as_bytes());
    }
    for sample in model.checkpoint.iter().flat_map(Checkpoint::samples) {
        hasher.update(&sample?);
    }
    Ok(short_hex(hasher.finalize()))
}

fn adapters_hash(model: &Model) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for adapter in &model.architecture.adapters {
        hasher.update(&encode(&(&adapter.name, adapter.alpha()?)));
        for sample in adapter.samples() {
            hasher.update(&sample?);
        }
    }
    Ok(short_hex(hasher.finalize()))
}

/// The name and value of each setting that must be equal on all ranks.
fn shared_settings(model: &Model, options: &Options) -> Result<Vec<(&'static str, String)>> {
    let checkpoint = checkpoint_hash(model)?;
    let adapters = adapters_hash(model)?;
    let slots = model.architecture.lora_slots;
    let architecture = blake3::hash(format!("{:?}", model.architecture).as_bytes());
    let device = if options.device == Device::Cpu {
        "cpu"
    } else {
        "cuda"
    };
    Ok(vec![
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("device", device.into()),
        ("set of --lora-modules", adapters),
        (
            "plan for VLLM_ALLOW_RUNTIME_LORA_UPDATING",
            format!("{} slots of rank {}", slots.count, slots.max_rank),
        ),
        (
            "config.json, with the flags that change it or concern images,",
            short_hex(architecture),
        ),
        ("checkpoint", checkpoint),
        (
            "--tensor-parallel-size",
            options.tensor_parallel_size.to_string(),
        ),
        (
            "--max-num-batched-tokens",
            options.token_budget().to_string(),
        ),
        (
            "--quantization and --dtype",
            format!("{:?} and {:?}", model.on_load, options.dtype),
        ),
        ("--kv-cache-dtype", options.kv_cache_dtype.name().into()),
        ("use of graphs", options.use_cuda_graphs().to_string()),
    ])
}

/// Fails on a rank that differs from rank 0, or shares a GPU.
pub fn check_consistency(cluster: &Cluster, model: &Model, options: &Options) -> Result<()> {
    let settings = shared_settings(model, options)?;
    let values: Vec<_> = settings.iter().map(|(_, value)| value.clone()).collect();
    let driver_values = all_gather(cluster, values)?.swap_remove(0);
    for ((name, value), expected) in settings.into_iter().zip(driver_values) {
        if value != expected {
            bail!(
                "ranks-differ",
                "its {name} is {value}, and rank 0's is {expected}; give all ranks the same files \
                 and flags"
            );
        }
    }
    if options.device != Device::Cpu {
        check_gpu_is_unshared(cluster, options)?;
    }
    Ok(())
}

/// All ranks take the shortest context and the smallest KV cache that any has planned.
pub fn agree_on_plan(cluster: &Cluster, options: &Options, plan: &mut Plan) -> Result<()> {
    let plans = all_gather(cluster, (plan.max_model_len, plan.num_blocks))?;
    for (rank, (length, blocks)) in plans.into_iter().enumerate() {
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
    all_gather(cluster, ()).map(drop)
}
