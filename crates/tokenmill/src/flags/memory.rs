//! Flags for memory, devices and parallelism.

use std::path::PathBuf;

use clap::Args;
use config::Device;
use engine::{Error, Options};
use ops::KvCacheDtype;
use weight_cache::WeightCache;

use super::values::{count, fraction, gibibytes, max_model_len, size};
use super::vllm::substitutes::KV_CACHE_DTYPE;

const KV_CACHE_DTYPES: [&str; 6] = [
    "auto",
    "bfloat16",
    "float16",
    "fp8",
    "fp8_e4m3",
    "int8_per_token_head",
];

/// For one of [`KV_CACHE_DTYPES`].
pub fn kv_cache_dtype(name: &str) -> KvCacheDtype {
    match name {
        "bfloat16" => KvCacheDtype::Bf16,
        "fp8" | "fp8_e4m3" => KvCacheDtype::Fp8,
        "int8_per_token_head" => KvCacheDtype::Int8,
        _ => KvCacheDtype::Auto,
    }
}

#[derive(Args)]
#[command(next_help_heading = "Memory and devices")]
pub struct MemoryFlags {
    /// The context length: the maximum of prompt plus output tokens. auto is the model's context
    /// length, or the longest that fits in memory
    #[arg(long, value_name = "N", default_value = "auto")]
    #[arg(value_parser = max_model_len, allow_negative_numbers = true)]
    max_model_len: usize,
    /// The memory limit of the process, or of each GPU, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// The fraction of the machine's memory, or of each GPU's, that may be used. The default is 0.9
    #[arg(long, alias = "device-memory-utilization", value_name = "FRACTION")]
    #[arg(value_parser = fraction)]
    gpu_memory_utilization: Option<f64>,
    /// The size of each rank's KV cache, such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_cache_memory_bytes: Option<u64>,
    /// Also keep cached prefixes in this folder, so that they outlast evictions and restarts
    #[arg(long, value_name = "DIR")]
    kv_cache_dir: Option<PathBuf>,
    /// The most that prefixes may take in --kv-cache-dir. The default is 16GiB
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "kv_cache_dir")]
    kv_cache_dir_size: Option<u64>,
    /// The data type of the KV cache. auto is 16 bits: bfloat16, or scaled integers on a CPU that
    /// multiplies those faster
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    #[arg(value_parser = KV_CACHE_DTYPE.parser(KV_CACHE_DTYPES))]
    kv_cache_dtype: String,
    /// The number of tensor-parallel ranks, at most the number of attention heads (also -tp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    tensor_parallel_size: usize,
    /// The number of pipeline stages. Each has --tensor-parallel-size ranks (also -pp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    pipeline_parallel_size: usize,
    /// The number of data-parallel replicas behind one port. On a CPU they share their weights
    /// (also -dp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    data_parallel_size: usize,
    /// On GPUs, hold one copy of a MoE model over all replicas, which then run as tensor-parallel
    /// ranks (also -ep)
    #[arg(long)]
    enable_expert_parallel: bool,
    /// Where the model runs. auto is cuda if a working GPU is found, and otherwise cpu
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// The free memory of each GPU, such as 12GiB,11.3GiB. plan assumes these sizes, and a running
    /// engine treats them as upper limits
    #[arg(long, value_name = "SIZE,…", value_delimiter = ',', action = clap::ArgAction::Set)]
    #[arg(value_parser = size)]
    device_memory: Vec<u64>,
    /// GiB of weights to offload from each GPU to CPU memory
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    cpu_offload_gb: Option<u64>,
    /// Do not use CUDA graphs
    #[arg(long, overrides_with = "no_enforce_eager")]
    enforce_eager: bool,
    #[arg(long, hide = true)]
    no_enforce_eager: bool,
    /// Neither read nor write the cache of packed weights and compiled kernels
    #[arg(long)]
    no_cache: bool,
}

/// Whether a boolean environment variable is on.
pub fn env_flag(name: &str) -> bool {
    let value = std::env::var(name).unwrap_or_default();
    matches!(value.trim().to_lowercase().as_str(), "1" | "true")
}

/// Parses an environment variable that holds a size. An empty one counts as unset.
fn env_bytes(name: &str, parse: fn(&str) -> Result<u64, String>) -> Result<Option<u64>, Error> {
    let text = std::env::var(name).unwrap_or_default();
    if text.is_empty() {
        return Ok(None);
    }
    let bytes = parse(&text)
        .map_err(|expected| Error::new("bad-flag", format!("{name} is {text:?}: {expected}")))?;
    Ok(Some(bytes))
}

pub fn weight_cache() -> Result<Option<WeightCache>, Error> {
    let size_or_zero = |text: &str| if text == "0" { Ok(0) } else { size(text) };
    let limit = env_bytes("TOKENMILL_CACHE_SIZE", size_or_zero)?;
    Ok(WeightCache::from_env().map(|cache| WeightCache {
        limit: limit.unwrap_or(cache.limit),
        ..cache
    }))
}

impl MemoryFlags {
    fn device(&self) -> Result<Device, Error> {
        let describes_gpus = !self.device_memory.is_empty();
        match self.device.as_str() {
            "cpu" if describes_gpus => Err(Error::new(
                "bad-flag",
                "--device-memory describes GPUs; with --device cpu, use --memory-limit",
            )),
            "cpu" => Ok(Device::Cpu),
            "auto" if !describes_gpus => Ok(Device::Auto),
            _ => Ok(Device::Cuda {
                memory: self.device_memory.clone(),
                count: None,
            }),
        }
    }

    pub fn apply(self, options: Options) -> Result<Options, Error> {
        let device = self.device()?;
        if self.kv_cache_dtype == "float16" {
            tracing::info!(
                "notice: --kv-cache-dtype float16 has no effect: the default cache has 16 bits"
            );
        }
        let cache_space = env_bytes("VLLM_CPU_KVCACHE_SPACE", gibibytes)?
            .filter(|&bytes| bytes > 0 && !matches!(device, Device::Cuda { .. }));
        Ok(Options {
            max_model_len: Some(self.max_model_len).filter(|&length| length > 0),
            allow_long_max_model_len: env_flag("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            memory_limit: self.memory_limit,
            memory_utilization: self.gpu_memory_utilization,
            kv_cache_memory_bytes: self.kv_cache_memory_bytes.or(cache_space),
            kv_cache_dir: self.kv_cache_dir.map(checkpoint::expand_home),
            kv_cache_dir_size: self.kv_cache_dir_size.unwrap_or(Options::KV_CACHE_DIR_SIZE),
            kv_cache_dtype: kv_cache_dtype(&KV_CACHE_DTYPE.resolve(&self.kv_cache_dtype)),
            tensor_parallel_size: self.tensor_parallel_size,
            pipeline_parallel_size: self.pipeline_parallel_size,
            data_parallel_size: self.data_parallel_size,
            enable_expert_parallel: self.enable_expert_parallel,
            device,
            cpu_offload_bytes: self.cpu_offload_gb.unwrap_or(0),
            enforce_eager: self.enforce_eager,
            weight_cache: if self.no_cache || env_flag("VLLM_DISABLE_COMPILE_CACHE") {
                None
            } else {
                weight_cache()?
            },
            ..options
        })
    }
}
