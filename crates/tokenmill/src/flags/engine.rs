use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use engine::{Config, Error, Float, GenerationConfig, Options, Quantization, Result};

use super::values::{count, length, object, size, template};
use crate::terminal;

/// The flags of every command that runs a model.
#[derive(Args)]
pub struct EngineFlags {
    /// A folder, or a name on the Hugging Face Hub
    #[arg(value_name = "MODEL")]
    pub model_tag: Option<String>,
    /// The model, as a flag
    #[arg(long, help_heading = "Model")]
    pub model: Option<String>,
    /// A branch, tag or commit on the Hub
    #[arg(long, default_value = "main", help_heading = "Model")]
    revision: String,
    /// The Hub cache, in place of the standard one
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    download_dir: Option<PathBuf>,
    /// A folder or Hub name to take the tokenizer from
    #[arg(long, value_name = "MODEL", help_heading = "Model")]
    tokenizer: Option<String>,
    /// A Jinja file, or its text, in place of the model's chat template
    #[arg(long, value_name = "FILE", value_parser = template, help_heading = "Model")]
    chat_template: Option<String>,
    /// Where sampling defaults come from: auto (the model), vllm (neutral) or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto", help_heading = "Model")]
    generation_config: String,
    /// Sampling defaults that replace those
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Model")]
    override_generation_config: Option<Config>,
    /// Keys that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Model")]
    hf_overrides: Option<Config>,
    /// The type of unquantized weights; auto keeps them as they are stored
    #[arg(long, default_value = "auto", value_parser = ["auto", "bfloat16", "float16", "half", "float32", "float"], help_heading = "Model")]
    dtype: String,
    /// Quantize while loading
    #[arg(long, short, value_name = "METHOD", value_parser = ["int8", "int4", "fp8", "bitsandbytes"], help_heading = "Model")]
    quantization: Option<String>,
    /// dummy uses random weights
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = ["auto", "dummy"], help_heading = "Model")]
    load_format: String,

    /// The most tokens in a request, prompt and output together; auto is the model's, or the most that fits
    #[arg(long, value_name = "N", default_value = "auto", value_parser = length, allow_negative_numbers = true, help_heading = "Memory")]
    max_model_len: usize,
    /// The size of each rank's KV cache, such as 4GiB
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Memory")]
    kv_cache_memory_bytes: Option<u64>,

    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value_t = Options::MAX_NUM_SEQS, value_parser = count::<65536>, help_heading = "Scheduling")]
    max_num_seqs: usize,
    /// The most tokens in one step
    #[arg(long, value_name = "N", default_value_t = Options::MAX_NUM_BATCHED_TOKENS, value_parser = count::<{ 1 << 20 }>, help_heading = "Scheduling")]
    max_num_batched_tokens: usize,
    /// Reuse the KV cache of prompts that begin alike (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching", help_heading = "Scheduling")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long, help_heading = "Scheduling")]
    no_enable_prefix_caching: bool,
    /// The most alternatives that a request may ask logprobs for
    #[arg(long, value_name = "N", default_value_t = Options::MAX_LOGPROBS as u32, help_heading = "Scheduling")]
    max_logprobs: u32,
    /// Seeds the requests that bring no seed
    #[arg(long, value_name = "N", help_heading = "Scheduling")]
    seed: Option<u64>,
}

impl EngineFlags {
    pub fn options(self) -> Result<Options> {
        let model = match (self.model_tag, self.model) {
            (Some(one), Some(other)) if one != other => {
                return Err(Error::new(
                    "bad-flag",
                    format!("the model is given twice, as {one:?} and as --model {other:?}; keep one"),
                ));
            }
            (one, other) => one.or(other).ok_or_else(|| {
                Error::new(
                    "bad-flag",
                    "no model is given; name a folder, or a Hub model such as HuggingFaceTB/SmolLM2-135M-Instruct",
                )
            })?,
        };
        let mut options = Options {
            tokenizer: self.tokenizer,
            chat_template: self.chat_template,
            generation_config: match self.generation_config.as_str() {
                "auto" => GenerationConfig::Model,
                "vllm" => GenerationConfig::Neutral,
                folder => GenerationConfig::Folder(folder.into()),
            },
            override_generation_config: self.override_generation_config.unwrap_or_default(),
            hf_overrides: self.hf_overrides.unwrap_or_default(),
            dummy_weights: self.load_format == "dummy",
            tokenizer_optional: self.load_format == "dummy",
            dtype: match self.dtype.as_str() {
                "bfloat16" => Some(Float::Bf16),
                "float16" | "half" => Some(Float::F16),
                "float32" | "float" => Some(Float::F32),
                _ => None,
            },
            quantization: self.quantization.as_deref().and_then(Quantization::named),
            max_model_len: Some(self.max_model_len).filter(|&length| length > 0),
            kv_cache_memory_bytes: self.kv_cache_memory_bytes,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            enable_prefix_caching: !self.no_enable_prefix_caching,
            max_logprobs: self.max_logprobs as usize,
            seed: self.seed,
            ..Options::new(model)
        };
        options.hub.revision = self.revision;
        options.hub.cache = self.download_dir.unwrap_or(options.hub.cache);
        options.hub.progress = Some(Arc::new(terminal::show_download));
        Ok(options)
    }
}
