//! The flags that configure the engine, as vLLM's `EngineArgs` do.

use std::path::PathBuf;

use checkpoint::{Config, Formats, Layout, TokenizerMode};
use clap::Args;
use clap::builder::PossibleValuesParser;
use config::{GenerationConfig, SpeculativeConfig};
use engine::{Error, Options, Result};
use ops::Float;
use serde_json::json;
use text::ContentFormat;

use super::hub::HubFlags;
use super::lora::LoraFlags;
use super::memory::MemoryFlags;
use super::multimodal::MultimodalFlags;
use super::pooling::PoolingFlags;
use super::values::{chat_template, count, json_object};
use super::vllm::substitutes::{LOAD_FORMAT, QUANTIZATION, TOKENIZER_MODE};

const DTYPES: [&str; 6] = ["auto", "bfloat16", "float16", "half", "float32", "float"];
const LOAD_FORMATS: [&str; 9] = [
    "auto",
    "dummy",
    "hf",
    "safetensors",
    "pt",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "mistral",
];
const CONTENT_FORMATS: [&str; 3] = ["auto", "string", "openai"];
const CONFIG_FORMATS: [&str; 3] = ["auto", "hf", "mistral"];
const TOKENIZER_MODES: [&str; 4] = ["auto", "hf", "slow", "mistral"];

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
    multimodal: MultimodalFlags,
    #[command(flatten)]
    pub lora: LoraFlags,
    #[command(flatten)]
    pooling: PoolingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
struct ModelFlags {
    /// The same as the positional MODEL
    #[arg(long)]
    model: Option<String>,
    /// The model that `--config` names, which the command line may replace.
    #[arg(long, hide = true)]
    configured_model: Option<String>,
    #[command(flatten)]
    hub: HubFlags,
    /// A folder or Hub name to load the tokenizer from
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// The tokenizer's branch, tag or commit on the Hub
    #[arg(long, value_name = "REVISION")]
    tokenizer_revision: Option<String>,
    /// mistral uses tekken.json or Mistral's tokenizer.model, with Mistral's chat format. hf and
    /// slow use transformers' files. auto prefers tokenizer.json
    #[arg(long, value_name = "MODE", default_value = "auto")]
    #[arg(value_parser = TOKENIZER_MODE.parser(TOKENIZER_MODES))]
    tokenizer_mode: String,
    /// Load no tokenizer, so that prompts and replies are token ids
    #[arg(long)]
    skip_tokenizer_init: bool,
    /// A Jinja template, as a file or as text, that overrides the model's chat template
    #[arg(long, value_name = "FILE", value_parser = chat_template)]
    chat_template: Option<String>,
    /// Whether the chat template gets each message's content as a string, or as a list of parts
    /// (openai). auto detects it from the template
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = CONTENT_FORMATS)]
    chat_template_content_format: String,
    /// Where sampling defaults come from: auto (the model's generation_config.json), vllm (vLLM's
    /// defaults) or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Sampling defaults that override those from --generation-config
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    override_generation_config: Option<Config>,
    /// hf reads config.json, and mistral reads params.json. auto reads the one that belongs to the
    /// weights
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = CONFIG_FORMATS)]
    config_format: String,
    /// Keys that override those in config.json
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    hf_overrides: Option<Config>,
    /// Overrides rope_scaling in config.json
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    rope_scaling: Option<Config>,
    /// Overrides rope_theta in config.json
    #[arg(long, value_name = "BASE")]
    rope_theta: Option<f64>,
    /// The data type of unquantized weights. auto keeps the checkpoint's type
    #[arg(long, default_value = "auto", value_parser = DTYPES)]
    dtype: String,
    /// The methods from int8 to bitsandbytes quantize on load. The others name the method of a
    /// checkpoint that is already quantized
    #[arg(long, short, value_name = "METHOD", value_parser = quantization_methods())]
    quantization: Option<String>,
    /// dummy uses random weights. mistral reads consolidated*.safetensors, and hf prefers
    /// transformers' files to those. With any other value, the format is detected from the files
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    #[arg(value_parser = LOAD_FORMAT.parser(LOAD_FORMATS))]
    load_format: String,
}

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
struct SchedulingFlags {
    /// The maximum number of sequences in a batch
    #[arg(long, value_name = "N", default_value_t = Options::MAX_NUM_SEQS)]
    #[arg(value_parser = count::<65536>)]
    max_num_seqs: usize,
    /// The maximum number of tokens in one step. The default is 576 on a CPU, 2048 on a GPU, and
    /// 8192 on a GPU with at least 70 GiB
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 20 }>)]
    max_num_batched_tokens: Option<usize>,
    /// Reuse the KV cache of shared prompt prefixes (the default)
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Disable prefix caching
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// The maximum number of top logprobs that a request may ask for, or -1 for no limit
    #[arg(long, value_name = "N", default_value_t = Options::MAX_LOGPROBS as i32)]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..), allow_negative_numbers = true)]
    max_logprobs: i32,
    /// Speculative decoding, by the model's own MTP head with {"method": "mtp"}, by an EAGLE-3 head
    /// or a draft model with {"model": "NAME"}, or by n-gram prompt lookup with {"method": "ngram"}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    speculative_config: Option<Config>,
    /// Sets "method" in --speculative-config
    #[arg(long, value_name = "METHOD")]
    spec_method: Option<String>,
    /// Sets "model" in --speculative-config
    #[arg(long, value_name = "MODEL")]
    spec_model: Option<String>,
    /// Sets "num_speculative_tokens" in --speculative-config
    #[arg(long, value_name = "N")]
    spec_tokens: Option<usize>,
    /// The random seed for requests that set none
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn quantization_methods() -> PossibleValuesParser {
    QUANTIZATION.parser(config::quantization_methods().chain(["none", "None"]))
}

impl EngineFlags {
    /// Whether a flag names the model, so that no positional argument has to.
    pub fn has_model_flag(&self) -> bool {
        self.model.model.is_some() || self.model.configured_model.is_some()
    }

    pub fn options(self) -> Result<Options> {
        let scheduling = self.scheduling;
        let speculation = scheduling.speculation()?;
        let options = self.model.options(self.model_tag)?;
        let options = self.memory.apply(options)?;
        let options = self.pooling.apply(options)?;
        let options = self.lora.apply(options)?;
        Ok(Options {
            max_num_seqs: scheduling.max_num_seqs,
            max_num_batched_tokens: scheduling.max_num_batched_tokens,
            enable_prefix_caching: !scheduling.no_enable_prefix_caching,
            max_logprobs: u32::try_from(scheduling.max_logprobs).unwrap_or(u32::MAX) as usize,
            seed: scheduling.seed,
            speculation,
            images: self.multimodal.options()?,
            ..options
        })
    }
}

impl SchedulingFlags {
    fn speculation(&self) -> Result<Option<SpeculativeConfig>> {
        let mut config = match &self.speculative_config {
            Some(config) => config.clone(),
            None => Config::new("--speculative-config", json!({}))?,
        };
        let shorthands = [
            ("--spec-method", "method", json!(self.spec_method)),
            ("--spec-model", "model", json!(self.spec_model)),
            (
                "--spec-tokens",
                "num_speculative_tokens",
                json!(self.spec_tokens),
            ),
        ];
        for (flag, key, value) in shorthands {
            if value.is_null() {
                continue;
            }
            if config.mentions(key) {
                return Err(config.invalid(key, &format!("left out, since {flag} is given")));
            }
            config.set(key, value);
        }
        if self.speculative_config.is_none() && config.entries().is_empty() {
            return Ok(None);
        }
        SpeculativeConfig::from_config(&config)
    }
}

impl ModelFlags {
    fn model_name(&self, positional: Option<String>) -> Result<String> {
        if let Some(positional) = &positional
            && let Some(flag) = &self.model
            && positional != flag
        {
            let message = format!(
                "the model is given twice, as {positional:?} and as --model {flag:?}; keep one"
            );
            return Err(Error::new("bad-flag", message));
        }
        let model = positional
            .or(self.model.clone())
            .or(self.configured_model.clone());
        model.ok_or_else(|| {
            Error::new(
                "bad-flag",
                "no model is given; name a folder, or a Hub model such as \
                 HuggingFaceTB/SmolLM2-135M-Instruct",
            )
        })
    }

    fn formats(&self) -> Formats {
        let layout = |format: &str| match format {
            "mistral" => Layout::Mistral,
            "hf" => Layout::Hf,
            _ => Layout::Auto,
        };
        Formats {
            config: layout(&self.config_format),
            load: layout(&self.load_format),
            tokenizer: match TOKENIZER_MODE.resolve(&self.tokenizer_mode).as_str() {
                "mistral" => TokenizerMode::Mistral,
                "hf" | "slow" => TokenizerMode::Hf,
                _ => TokenizerMode::Auto,
            },
        }
    }

    fn options(self, positional: Option<String>) -> Result<Options> {
        let model = self.model_name(positional)?;
        if !matches!(
            LOAD_FORMAT.resolve(&self.load_format).as_str(),
            "auto" | "dummy" | "hf" | "mistral"
        ) {
            tracing::info!(
                "notice: --load-format {} has no effect: the format is read from the files",
                self.load_format
            );
        }
        let formats = self.formats();
        let mut hf_overrides = self.hf_overrides.unwrap_or_default();
        if let Some(scaling) = self.rope_scaling {
            hf_overrides.set("rope_scaling", json!(scaling.entries()));
        }
        if let Some(theta) = self.rope_theta {
            hf_overrides.set("rope_theta", json!(theta));
        }
        Ok(Options {
            formats,
            tokenizer: self.tokenizer,
            tokenizer_revision: self.tokenizer_revision,
            skip_tokenizer_init: self.skip_tokenizer_init,
            chat_template: self.chat_template,
            chat_template_content_format: match &*self.chat_template_content_format {
                "string" => Some(ContentFormat::String),
                "openai" => Some(ContentFormat::OpenAi),
                _ => None,
            },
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
                .map(|method| QUANTIZATION.resolve(&method))
                .filter(|method| !method.eq_ignore_ascii_case("none")),
            ..self.hub.options(model)
        })
    }
}
