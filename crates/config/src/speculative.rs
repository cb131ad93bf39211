//! Speculative decoding's settings, from vLLM's `--speculative-config`.

use checkpoint::{Config, HubSettings};
use ops::Result;

use crate::{ImageOptions, Options, quantization_methods};

/// Up to about this many rows, a step costs little more than reading the weights, so draft tokens
/// are nearly free.
pub const CHEAP_ROWS: usize = 8;

/// How draft tokens are proposed, and how many in a step.
#[derive(Clone, Debug)]
pub struct SpeculativeConfig {
    pub num_speculative_tokens: usize,
    pub method: SpeculativeMethod,
    /// Whether drafts get shorter, or pause, while they do not pay.
    pub back_off: bool,
}

#[derive(Clone, Debug)]
pub enum SpeculativeMethod {
    Ngram(NgramConfig),
    Draft {
        model: String,
        revision: Option<String>,
        quantization: Option<String>,
        max_model_len: Option<usize>,
    },
    /// The model's own head for multi-token prediction.
    Mtp {
        /// vLLM takes the model's own name here.
        model: Option<String>,
    },
    Eagle3 {
        model: String,
        revision: Option<String>,
        quantization: Option<String>,
    },
}

impl SpeculativeConfig {
    /// Logs the keys that have no effect. Returns `None` for an unsupported method.
    pub fn from_config(config: &Config) -> Result<Option<Self>> {
        let method = config.get::<String>("method")?;
        let model = config.get::<String>("model")?;
        let (method, keys) = match (method.as_deref(), model.as_deref()) {
            (Some("ngram" | "ngram_gpu"), _) | (None, Some("ngram" | "[ngram]")) => (
                SpeculativeMethod::Ngram(NgramConfig::from_config(config)?),
                &NgramConfig::KEYS[..],
            ),
            (Some("draft_model") | None, _) => (
                SpeculativeMethod::draft(config)?,
                &["revision", "quantization", "max_model_len"][..],
            ),
            // vLLM also has a name for each family's.
            (Some(method), _) if method == "mtp" || method.ends_with("_mtp") => (
                SpeculativeMethod::Mtp {
                    model: model.clone(),
                },
                &[][..],
            ),
            (Some("eagle3"), Some(_)) => (
                SpeculativeMethod::draft(config)?.into_eagle3(),
                &["revision", "quantization"][..],
            ),
            (Some("eagle3"), None) => {
                tracing::info!(
                    "notice: --speculative-config has no effect: the method \"eagle3\" needs a \
                     head as its \"model\""
                );
                return Ok(None);
            }
            (Some(_), _) => {
                tracing::info!(
                    "notice: --speculative-config has no effect: only the methods \"mtp\", \
                     \"eagle3\", \"ngram\" and \"draft_model\" are supported"
                );
                return Ok(None);
            }
        };
        let known = [
            keys,
            &["method", "model", "num_speculative_tokens", "back_off"],
        ]
        .concat();
        for key in config.entries().keys() {
            if !known.contains(&key.as_str()) {
                tracing::info!("notice: {key:?} in --speculative-config has no effect");
            }
        }
        let max_tokens = CHEAP_ROWS - 1;
        let num_speculative_tokens = count(config, "num_speculative_tokens")?.unwrap_or(max_tokens);
        if num_speculative_tokens > max_tokens {
            tracing::info!("notice: num_speculative_tokens has no effect above {max_tokens}");
        }
        Ok(Some(Self {
            num_speculative_tokens,
            method,
            back_off: config.or("back_off", true)?,
        }))
    }

    pub fn uses_draft_model(&self) -> bool {
        matches!(self.method, SpeculativeMethod::Draft { .. })
    }

    /// The draft model's options, if there is a draft model. `threads` is the thread count of one
    /// of the target model's ranks.
    pub fn draft_options(&self, target: &Options, threads: usize) -> Option<Options> {
        let SpeculativeMethod::Draft {
            model,
            revision,
            quantization,
            max_model_len,
        } = self.method.clone()
        else {
            return None;
        };
        Some(Options {
            hub: HubSettings {
                revision: revision.unwrap_or("main".into()),
                ..target.hub.clone()
            },
            quantization,
            max_model_len,
            dummy_weights: target.dummy_weights,
            skip_tokenizer_init: true,
            runner: crate::Runner::Generate,
            images: ImageOptions {
                per_prompt: Some(0),
                ..ImageOptions::default()
            },
            max_num_batched_tokens: Some(128),
            enforce_eager: target.enforce_eager,
            device: target.device.clone(),
            weight_cache: target.weight_cache.clone(),
            host_memory: target.host_memory,
            threads: Some(threads),
            level: target.level,
            ..Options::new(model)
        })
    }
}

impl SpeculativeMethod {
    /// For a draft model that turns out to be an EAGLE-3 head.
    pub fn into_eagle3(self) -> Self {
        match self {
            Self::Draft {
                model,
                revision,
                quantization,
                ..
            } => Self::Eagle3 {
                model,
                revision,
                quantization,
            },
            other => other,
        }
    }

    fn draft(config: &Config) -> Result<Self> {
        let model = config.get("model")?.ok_or_else(|| {
            config.invalid(
                "model",
                "a draft model, unless method is \"ngram\" or \"mtp\"",
            )
        })?;
        let quantization = config.get::<String>("quantization")?;
        if quantization
            .as_ref()
            .is_some_and(|method| quantization_methods().all(|known| known != method))
        {
            return Err(config.invalid("quantization", "a method that --quantization takes"));
        }
        Ok(Self::Draft {
            model,
            quantization,
            revision: config.get("revision")?,
            max_model_len: count(config, "max_model_len")?,
        })
    }
}

/// vLLM also takes a number in quotes, and published command lines have some.
fn count(config: &Config, key: &str) -> Result<Option<usize>> {
    let quoted = config.get::<String>(key).ok().flatten();
    let Some(number) = quoted.and_then(|text| text.parse::<u64>().ok()) else {
        return config.get(key);
    };
    let mut unquoted = config.clone();
    unquoted.set(key, number.into());
    unquoted.get(key)
}

/// The lengths of the n-grams that prompt lookup matches.
#[derive(Clone, Copy, Debug)]
pub struct NgramConfig {
    pub prompt_lookup_min: usize,
    pub prompt_lookup_max: usize,
}

impl NgramConfig {
    const KEYS: [&str; 2] = ["prompt_lookup_min", "prompt_lookup_max"];

    fn from_config(config: &Config) -> Result<Self> {
        let default_max = config.or("prompt_lookup_min", 1)?.max(4);
        let prompt_lookup_max = config.or("prompt_lookup_max", default_max)?;
        let prompt_lookup_min = config.or("prompt_lookup_min", prompt_lookup_max.min(2))?;
        if !(prompt_lookup_min..=64).contains(&prompt_lookup_max) {
            return Err(config.invalid("prompt_lookup_max", "from prompt_lookup_min to 64"));
        }
        Ok(Self {
            prompt_lookup_min,
            prompt_lookup_max,
        })
    }
}
