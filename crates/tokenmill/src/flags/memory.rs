use clap::Args;
use config::Device;
use engine::{Error, Options, Result};
use ops::Float;
use weight_cache::WeightCache;

use super::is_set;
use super::values::{count, gibibytes, length, share, size};

#[derive(Args)]
#[command(next_help_heading = "Memory and devices")]
pub struct MemoryFlags {
    /// The most tokens in a request, prompt and output together; auto is the model's, or the most
    /// that fits
    #[arg(long, value_name = "N", default_value = "auto", value_parser = length, allow_negative_numbers = true)]
    max_model_len: usize,
    /// The most memory that the process, or each GPU, may take, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// The share of the machine's memory, or each GPU's, that may be taken; by default 0.9
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", value_parser = share)]
    gpu_memory_utilization: Option<f64>,
    /// The size of each rank's KV cache, such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_cache_memory_bytes: Option<u64>,
    /// The type of the KV cache, where auto is bfloat16
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"])]
    kv_cache_dtype: String,
    /// Ranks that share the model, up to its number of attention heads (also -tp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    tensor_parallel_size: usize,
    /// Stages that each hold some of the layers, with that many ranks (also -pp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    pipeline_parallel_size: usize,
    /// Replicas behind one port, which on a CPU share their weights (also -dp)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    data_parallel_size: usize,
    /// Where the model runs; auto takes GPUs, if there is one that works
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// The free memory of each GPU to plan for, or the most to count on, such as 12GiB,11.3GiB
    #[arg(long, value_name = "SIZE,…", value_delimiter = ',', action = clap::ArgAction::Set, value_parser = size)]
    device_memory: Vec<u64>,
    /// GiB of weights that each GPU keeps on the host
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    cpu_offload_gb: Option<u64>,
    /// Use no CUDA graphs
    #[arg(long, overrides_with = "no_enforce_eager")]
    enforce_eager: bool,
    #[arg(long, hide = true)]
    no_enforce_eager: bool,
    /// Neither read nor write the cache of packed weights and compiled kernels
    #[arg(long)]
    no_cache: bool,
}

fn variable(
    name: &str,
    parse: fn(&str) -> std::result::Result<u64, String>,
) -> Result<Option<u64>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| {
        parse(&text)
            .map_err(|expected| Error::new("bad-flag", format!("{name} is {text:?}: {expected}")))
    })
    .transpose()
}

pub fn weight_cache() -> Result<Option<WeightCache>> {
    let limit = variable("TOKENMILL_CACHE_SIZE", |text| {
        if text == "0" { Ok(0) } else { size(text) }
    })?;
    Ok(WeightCache::from_env().map(|cache| WeightCache {
        limit: limit.unwrap_or(cache.limit),
        ..cache
    }))
}

impl MemoryFlags {
    pub fn apply(self, options: Options) -> Result<Options> {
        let device = match (self.device.as_str(), self.device_memory.is_empty()) {
            ("cpu", false) => {
                return Err(Error::new(
                    "bad-flag",
                    "--device-memory describes GPUs; with --device cpu, use --memory-limit",
                ));
            }
            ("cuda", _) | (_, false) => Device::Cuda {
                memory: self.device_memory,
                count: None,
            },
            ("cpu", _) => Device::Cpu,
            _ => Device::Auto,
        };
        if self.kv_cache_dtype == "float16" {
            tracing::info!(
                "notice: --kv-cache-dtype float16 has no effect: the 16-bit cache is bfloat16"
            );
        }
        let cache_space = variable("VLLM_CPU_KVCACHE_SPACE", gibibytes)?
            .filter(|&bytes| bytes > 0 && !matches!(device, Device::Cuda { .. }));
        Ok(Options {
            max_model_len: Some(self.max_model_len).filter(|&length| length > 0),
            allow_long_max_model_len: is_set("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            memory_limit: self.memory_limit,
            memory_utilization: self.gpu_memory_utilization,
            kv_cache_memory_bytes: self.kv_cache_memory_bytes.or(cache_space),
            kv_cache_dtype: if self.kv_cache_dtype.starts_with("fp8") {
                Float::E4m3
            } else {
                Float::Bf16
            },
            tensor_parallel_size: self.tensor_parallel_size,
            pipeline_parallel_size: self.pipeline_parallel_size,
            data_parallel_size: self.data_parallel_size,
            device,
            cpu_offload_bytes: self.cpu_offload_gb.unwrap_or(0),
            enforce_eager: self.enforce_eager,
            weight_cache: if self.no_cache || is_set("VLLM_DISABLE_COMPILE_CACHE") {
                None
            } else {
                weight_cache()?
            },
            ..options
        })
    }
}
