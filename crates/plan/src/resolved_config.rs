//! The resolved config, as vLLM's `VllmConfig`: the options, with every default filled in from the
//! model and the host. The memory plan and the executor read it.

use checkpoint::{OnLoad, Quantization};
use config::{Device, Options, ParallelConfig};
use cpu::Level;
use ops::{Float, KvCacheDtype, Result, Source};
use weight_cache::WeightCache;

use crate::{Host, Model, validation};

#[derive(Clone)]
pub struct ResolvedConfig {
    /// Never [`Device::Auto`].
    pub device: Device,
    pub cpu_level: Level,
    pub threads_per_rank: usize,
    pub parallel: ParallelConfig,
    pub cache: CacheConfig,
    /// The quantization that is applied on load. `None` for a checkpoint that is already quantized.
    pub quantization: Option<Quantization>,
    /// What unquantized weights are converted to.
    pub dtype: Option<Float>,
    pub max_num_batched_tokens: usize,
    /// The tokens of the largest image. `None` if the vision encoder is not loaded.
    pub max_image_tokens: Option<usize>,
    pub memory_limit: Option<u64>,
    pub memory_utilization: Option<f64>,
    pub cpu_offload_bytes: u64,
    pub use_cuda_graphs: bool,
    pub weight_cache: Option<WeightCache>,
}

/// The settings that size the KV cache.
#[derive(Clone, Debug)]
pub struct CacheConfig {
    /// `None` for the model's context length, or the longest that fits.
    pub max_model_len: Option<usize>,
    pub max_num_seqs: usize,
    pub cache_dtype: KvCacheDtype,
    /// For each rank.
    pub kv_cache_memory_bytes: Option<u64>,
    /// Whether prefixes are also kept on disk.
    pub has_disk_cache: bool,
}

impl ResolvedConfig {
    /// `options` must come from [`crate::device::choose`].
    pub(crate) fn new(options: &Options, model: &Model, host: &Host) -> Result<Self> {
        let parallel = options.parallel_config();
        let max_image_tokens = match &model.architecture.vision {
            Some(vision) if options.images.per_prompt != Some(0) => {
                let max_model_len = options.max_model_len.unwrap_or(usize::MAX);
                Some(vision.max_image_tokens.min(max_model_len))
            }
            _ => None,
        };
        Ok(Self {
            device: options.device.clone(),
            cpu_level: host.level,
            threads_per_rank: host.threads_per_rank(&parallel),
            parallel,
            cache: CacheConfig {
                max_model_len: options.max_model_len,
                max_num_seqs: options.max_num_seqs,
                cache_dtype: options.kv_cache_dtype,
                kv_cache_memory_bytes: options.kv_cache_memory_bytes,
                has_disk_cache: options.kv_cache_dir.is_some(),
            },
            quantization: model.online_quantization(options.quantization.as_deref())?,
            dtype: options.dtype,
            max_num_batched_tokens: validation::max_num_batched_tokens(
                &model.architecture,
                options,
            ),
            max_image_tokens,
            memory_limit: options.memory_limit,
            memory_utilization: options.memory_utilization,
            cpu_offload_bytes: options.cpu_offload_bytes,
            use_cuda_graphs: options.use_cuda_graphs(),
            weight_cache: options.weight_cache.clone(),
        })
    }

    /// `source`, with the quantization and the dtype applied to each weight as it is read.
    pub fn convert<'a>(&self, source: &'a dyn Source) -> OnLoad<'a> {
        OnLoad {
            source,
            quantization: self.quantization,
            float: self.dtype,
        }
    }
}
