use std::path::PathBuf;

use checkpoint::Config;
use clap::Args;
use clap::builder::PossibleValuesParser;
use config::{GenerationConfig, SpeculativeConfig};
use engine::{Error, Options, Result};
use ops::Float;
use serde_json::json;

use super::adapters::AdapterFlags;
use super::hub::HubFlags;
use super::images::ImageFlags;
use super::memory::MemoryFlags;
use super::pooling::PoolingFlags;
use super::values::{count, object, template};

/// The flags of every command that runs a model.
#[derive(Args)]
pub struct EngineFlags {
    /// A folder, or a name on the Hugging Face Hub
    #[arg(value_name = "MODEL")]
    pub model_tag: Option<String>,
    /// Read flags from a YAML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    memory: MemoryFlags,
    #[command(flatten)]
    scheduling: SchedulingFlags,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    adapters: AdapterFlags,
    #[command(flatten)]
    pooling: PoolingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
struct ModelFlags {
    /// The model, as a flag
    #[arg(long)]
    model: Option<String>,
    /// The model that `--config` names, which the command line may replace.
    #[arg(long, hide = true)]
    configured_model: Option<String>,
    #[command(flatten)]
    hub: HubFlags,
    /// A folder or Hub name to take the tokenizer from
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// The revision of the tokenizer
    #[arg(long, value_name = "REVISION")]
    tokenizer_revision: Option<String>,
    /// Load no tokenizer, so that prompts and replies are token ids
    #[arg(long)]
    skip_tokenizer_init: bool,
    /// A Jinja file, or its text, in place of the model's chat template
    #[arg(long, value_name = "FILE", value_parser = template)]
    chat_template: Option<String>,
    /// Where sampling defaults come from: auto (the model), vllm (neutral) or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Sampling defaults that replace those
    #[arg(long, value_name = "JSON", value_parser = object)]
    override_generation_config: Option<Config>,
    /// Keys that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Option<Config>,
    /// Replaces the config's rope scaling
    #[arg(long, value_name = "JSON", value_parser = object)]
    rope_scaling: Option<Config>,
    /// Replaces the config's rope base
    #[arg(long, value_name = "BASE")]
    rope_theta: Option<f64>,
    /// The type of unquantized weights, where auto keeps them as they are stored
    #[arg(long, default_value = "auto", value_parser = ["auto", "bfloat16", "float16", "half", "float32", "float"])]
    dtype: String,
    /// Quantize on load (the first four), or name the checkpoint's own method
    #[arg(long, short, value_name = "METHOD", value_parser = PossibleValuesParser::new(config::quantization_methods().chain(["none", "None"])))]
    quantization: Option<String>,
    /// dummy uses random weights; the others all mean the format that the files have
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = ["auto", "dummy", "hf", "safetensors", "pt", "bitsandbytes", "fastsafetensors", "gguf"])]
    load_format: String,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
struct SchedulingFlags {
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value_t = Options::MAX_NUM_SEQS, value_parser = count::<65536>)]
    max_num_seqs: usize,
    /// The most tokens in one step; by default 576 on a CPU, 2048 on a GPU, and 8192 on one with 70
    /// GiB
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 20 }>)]
    max_num_batched_tokens: Option<usize>,
    /// Reuse the KV cache of prompts that begin alike (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt from its start
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// The most alternatives that a request may ask logprobs for; -1 for any number
    #[arg(long, value_name = "N", default_value_t = Options::MAX_LOGPROBS as i32, value_parser = clap::value_parser!(i32).range(-1..), allow_negative_numbers = true)]
    max_logprobs: i32,
    /// Guess tokens from the request's own text, {"method": "ngram"}, or with a draft model,
    /// {"model": "NAME"}
    #[arg(long, value_name = "JSON", value_parser = object)]
    speculative_config: Option<Config>,
    /// Seeds the requests that bring no seed
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl EngineFlags {
    /// Whether a flag names the model, so that a positional word need not.
    pub fn has_model_flag(&self) -> bool {
        self.model.model.is_some() || self.model.configured_model.is_some()
    }

    pub fn options(self) -> Result<Options> {
        let SchedulingFlags {
            max_num_seqs,
            max_num_batched_tokens,
            no_enable_prefix_caching,
            max_logprobs,
            seed,
            ..
        } = self.scheduling;
        let enable_prefix_caching = !no_enable_prefix_caching;
        let max_logprobs = max_logprobs as u32 as usize;
        let speculation = self
            .scheduling
            .speculative_config
            .as_ref()
            .map(SpeculativeConfig::from_config)
            .transpose()?
            .flatten();
        let options = self
            .pooling
            .apply(self.memory.apply(self.model.options(self.model_tag)?)?)?;
        Ok(Options {
            max_num_seqs,
            max_num_batched_tokens,
            enable_prefix_caching,
            max_logprobs,
            seed,
            speculation,
            images: self.images.options()?,
            adapters: self.adapters.adapters()?,
            ..options
        })
    }
}

impl ModelFlags {
    fn options(self, positional: Option<String>) -> Result<Options> {
        let model = match (positional, self.model) {
            (Some(one), Some(other)) if one != other => {
                return Err(Error::new(
                    "bad-flag",
                    format!(
                        "the model is given twice, as {one:?} and as --model {other:?}; keep one"
                    ),
                ));
            }
            (one, other) => one.or(other).or(self.configured_model).ok_or_else(|| {
                Error::new(
                    "bad-flag",
                    "no model is given; name a folder, or a Hub model such as \
                     HuggingFaceTB/SmolLM2-135M-Instruct",
                )
            })?,
        };
        if !matches!(self.load_format.as_str(), "auto" | "dummy") {
            tracing::info!(
                "notice: --load-format {} has no effect: the format is read from the files",
                self.load_format
            );
        }
        let mut hf_overrides = self.hf_overrides.unwrap_or_default();
        self.rope_scaling
            .into_iter()
            .for_each(|scaling| hf_overrides.set("rope_scaling", json!(scaling.entries())));
        self.rope_theta
            .into_iter()
            .for_each(|theta| hf_overrides.set("rope_theta", json!(theta)));
        Ok(Options {
            tokenizer: self.tokenizer,
            tokenizer_revision: self.tokenizer_revision,
            skip_tokenizer_init: self.skip_tokenizer_init,
            chat_template: self.chat_template,
            generation_config: match self.generation_config.as_str() {
                "auto" => GenerationConfig::Model,
                "vllm" => GenerationConfig::Neutral,
                folder => GenerationConfig::Folder(folder.into()),
            },
            override_generation_config: self.override_generation_config.unwrap_or_default(),
            hf_overrides,
            dummy_weights: self.load_format == "dummy",
            tokenizer_optional: self.load_format == "dummy",
            dtype: match self.dtype.as_str() {
                "bfloat16" => Some(Float::Bf16),
                "float16" | "half" => Some(Float::F16),
                "float32" | "float" => Some(Float::F32),
                _ => None,
            },
            quantization: self
                .quantization
                .filter(|method| !method.eq_ignore_ascii_case("none")),
            ..self.hub.options(model)
        })
    }
}
