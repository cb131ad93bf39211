//! The engine's arguments, as vLLM's `EngineArgs`.

use std::path::PathBuf;

use checkpoint::{Config, Declared, Folder, Formats, HubSettings, Quantization};
use cpu::Level;
use images::MediaAccess;
use ops::{Float, KvCacheDtype, Result};
use weight_cache::WeightCache;

use crate::{HostMemory, ParallelConfig, SpeculativeConfig};

/// What the user asked for. `plan::ResolvedConfig` has the values that are used.
///
/// Fields are named after the flags that set them.
#[derive(Clone)]
pub struct Options {
    /// A folder or a Hub name.
    pub model: String,
    pub tokenizer: Option<String>,
    pub tokenizer_revision: Option<String>,
    pub hub: HubSettings,
    /// `--config-format`, `--load-format` and `--tokenizer-mode`.
    pub formats: Formats,
    /// The source of a Jinja template.
    pub chat_template: Option<String>,
    /// `None` detects it.
    pub chat_template_content_format: Option<text::ContentFormat>,
    pub generation_config: GenerationConfig,
    pub override_generation_config: Config,
    pub hf_overrides: Config,
    pub runner: Runner,
    pub pooler_config: Config,
    pub images: ImageOptions,
    /// Each LoRA adapter's name, and its folder or Hub name.
    pub adapters: Vec<(String, String)>,
    /// The number of slots for adapters that are loaded at run time. The default is none.
    pub max_loras: usize,
    pub max_lora_rank: usize,
    pub dummy_weights: bool,
    /// Whether a folder with no tokenizer is accepted. Prompts must then be token ids.
    pub tokenizer_optional: bool,
    pub skip_tokenizer_init: bool,
    /// What unquantized weights are converted to.
    pub dtype: Option<Float>,
    /// One of [`quantization_methods`].
    pub quantization: Option<String>,
    pub kv_cache_dtype: KvCacheDtype,
    pub max_model_len: Option<usize>,
    pub allow_long_max_model_len: bool,
    pub max_num_seqs: usize,
    /// The default depends on the device.
    pub max_num_batched_tokens: Option<usize>,
    pub enable_prefix_caching: bool,
    pub speculation: Option<SpeculativeConfig>,
    pub max_logprobs: usize,
    /// The seed for requests that have none.
    pub seed: Option<u64>,
    pub tensor_parallel_size: usize,
    pub pipeline_parallel_size: usize,
    pub data_parallel_size: usize,
    pub enable_expert_parallel: bool,
    /// Present under `mpirun`. Every rank but rank 0 must call
    /// `engine::follow`.
    pub cluster: Option<cluster::Cluster>,
    pub kv_cache_memory_bytes: Option<u64>,
    /// Where cached prefixes are also kept on disk.
    pub kv_cache_dir: Option<PathBuf>,
    pub kv_cache_dir_size: u64,
    pub device: Device,
    pub memory_limit: Option<u64>,
    pub memory_utilization: Option<f64>,
    pub cpu_offload_bytes: u64,
    pub enforce_eager: bool,
    pub weight_cache: Option<WeightCache>,
    /// The default is measured.
    pub host_memory: Option<HostMemory>,
    /// Over all ranks. The default is `TOKENMILL_THREADS`, or one for each core that the process
    /// may use.
    pub threads: Option<usize>,
    /// The default is `TOKENMILL_CPU_LEVEL`, or the best that the CPU has.
    pub level: Option<Level>,
}

/// What a model is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    /// Inferred from the model's class and files.
    Auto,
    Generate,
    /// Scores if it is a classifier, and otherwise embeddings.
    Pooling,
    Embed,
    Classify,
}

/// Multimodal options. `None` takes the default.
#[derive(Clone, Debug, Default)]
pub struct ImageOptions {
    /// With 0, the vision tower is not loaded.
    pub per_prompt: Option<usize>,
    pub access: Option<MediaAccess>,
    /// Replaces keys of the model's image processor.
    pub processor: Option<Config>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    /// GPUs, if there is one that works.
    Auto,
    Cpu,
    Cuda {
        /// Each GPU's free memory, or one size for all. `plan` uses it as given; start-up caps it
        /// at the measured free memory.
        memory: Vec<u64>,
        /// The number of visible GPUs, once they have been counted.
        count: Option<usize>,
    },
}

/// The values of `--quantization`: first the methods that quantize on load, then those that only
/// name a checkpoint's format.
pub fn quantization_methods() -> impl Iterator<Item = &'static str> {
    Quantization::names()
        .chain(Declared::methods().filter(|method| Quantization::named(method).is_none()))
}

/// Where sampling defaults come from. End-of-sequence ids always come from the model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GenerationConfig {
    Model,
    Neutral,
    Folder(String),
}

impl Options {
    pub const MAX_NUM_SEQS: usize = 256;
    pub const CPU_STEP_TOKENS: usize = 576;
    pub const KV_CACHE_DIR_SIZE: u64 = 16 << 30;
    pub const MAX_LOGPROBS: usize = 20;
    pub const MAX_LORA_RANK: usize = 16;

    pub fn model_folder(&self) -> Result<Folder> {
        Ok(Folder::open(&self.model, &self.hub)?.with_formats(self.formats))
    }

    pub fn parallel_config(&self) -> ParallelConfig {
        ParallelConfig {
            tensor_parallel_size: self.tensor_parallel_size,
            pipeline_parallel_size: self.pipeline_parallel_size,
            data_parallel_size: self.data_parallel_size,
            cluster: self.cluster.clone(),
        }
    }

    /// `--max-num-batched-tokens`, or the device's default.
    pub fn token_budget(&self) -> usize {
        self.max_num_batched_tokens.unwrap_or(match &self.device {
            Device::Cuda { memory, .. } if memory.iter().all(|&bytes| bytes >= 70 << 30) => 8192,
            Device::Cuda { .. } => 2048,
            _ => Self::CPU_STEP_TOKENS,
        })
    }

    /// A step that waits for offloaded weights gains nothing from a CUDA graph.
    pub fn use_cuda_graphs(&self) -> bool {
        !self.enforce_eager && self.cpu_offload_bytes == 0
    }

    pub fn new(model: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            tokenizer: None,
            hub: HubSettings::from_env(),
            formats: Formats::default(),
            chat_template: None,
            chat_template_content_format: None,
            generation_config: GenerationConfig::Model,
            override_generation_config: Config::default(),
            hf_overrides: Config::default(),
            runner: Runner::Auto,
            pooler_config: Config::default(),
            images: ImageOptions::default(),
            adapters: Vec::new(),
            max_loras: 0,
            max_lora_rank: Self::MAX_LORA_RANK,
            dummy_weights: false,
            tokenizer_optional: false,
            skip_tokenizer_init: false,
            dtype: None,
            quantization: None,
            kv_cache_dtype: KvCacheDtype::Auto,
            max_model_len: None,
            max_num_seqs: Self::MAX_NUM_SEQS,
            max_num_batched_tokens: None,
            enable_prefix_caching: true,
            max_logprobs: Self::MAX_LOGPROBS,
            speculation: None,
            seed: None,
            tensor_parallel_size: 1,
            pipeline_parallel_size: 1,
            data_parallel_size: 1,
            enable_expert_parallel: false,
            cluster: None,
            kv_cache_memory_bytes: None,
            kv_cache_dir: None,
            kv_cache_dir_size: Self::KV_CACHE_DIR_SIZE,
            tokenizer_revision: None,
            allow_long_max_model_len: false,
            device: Device::Auto,
            memory_limit: None,
            memory_utilization: None,
            cpu_offload_bytes: 0,
            enforce_eager: false,
            weight_cache: WeightCache::from_env(),
            host_memory: None,
            threads: None,
            level: None,
        }
    }
}
