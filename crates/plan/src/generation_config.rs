//! Default sampling parameters: from `generation_config.json`, or neutral ones.

use std::sync::Arc;

use checkpoint::{Config, Folder};
use config::{GenerationConfig, MAX_STOP_BYTES, MAX_STOPS, Options, Params};
use ops::{Error, Result, error};
use text::Tokenizer;

use crate::model::Model;
use crate::suppression::Suppression;

const FILE: &str = "generation_config.json";
const EOS: &str = "eos_token_id";
/// Without a generation config, transformers takes these from `config.json`, and the unsupported
/// ones too.
const MODEL_CONFIG_KEYS: [&str; 8] = [
    EOS,
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
];
/// Older configs state this default of transformers', which vLLM does not apply.
const DEFAULT_TOP_K: u64 = 50;

/// Decoding methods that the sampler lacks. The last two are llama.cpp's.
const UNSUPPORTED: [&str; 17] = [
    "constraints",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "token_healing",
    "top_h",
    "watermarking_config",
    "mirostat",
    "xtc_probability",
];
/// Likewise, where a value of 1 changes nothing.
const UNSUPPORTED_FACTORS: [&str; 5] = [
    "encoder_repetition_penalty",
    "guidance_scale",
    "num_beam_groups",
    "num_beams",
    "typical_p",
];

pub struct GenerationDefaults {
    pub params: Params,
    pub eos_token_ids: Vec<u32>,
    /// The operator's `max_new_tokens`, which no request can raise.
    pub max_tokens_ceiling: usize,
    pub suppression: Option<Arc<Suppression>>,
}

/// The keys of `config.json` that [`GenerationDefaults::read`] takes, if they are overridden.
pub fn keys_of_model_config(folder: &Folder) -> Vec<&'static str> {
    if folder.has(FILE) {
        vec![EOS]
    } else {
        model_config_keys().collect()
    }
}

fn model_config_keys() -> impl Iterator<Item = &'static str> {
    MODEL_CONFIG_KEYS
        .into_iter()
        .chain(UNSUPPORTED)
        .chain(UNSUPPORTED_FACTORS)
}

impl GenerationDefaults {
    pub fn read(model: &Model, tokenizer: Option<&Tokenizer>, options: &Options) -> Result<Self> {
        let model_config = from_model_config(&model.config)?;
        let model_defaults = model.folder.config(FILE)?.unwrap_or(model_config.clone());
        let config = effective_config(model, &model_defaults, options)?;
        refuse_unsupported(&config)?;

        let vocab_size = model.architecture.vocab_size;
        let mut end_of_sequence = Vec::from_iter(tokenizer.and_then(Tokenizer::eos_token_id));
        for config in [
            &model_defaults,
            &config,
            &from_model_config(&options.hf_overrides)?,
        ] {
            end_of_sequence.extend(token_ids(config, EOS, vocab_size)?);
        }
        end_of_sequence.retain(|&id| (id as usize) < vocab_size);
        // config.json's may be stale, but is better than a reply that cannot end.
        if end_of_sequence.is_empty() {
            end_of_sequence = token_ids(&model_config, EOS, vocab_size)?;
        }

        let params = params(&config)?;
        // The model's `max_new_tokens` is a default, and one that the operator gives is also a
        // ceiling.
        let is_ceiling = matches!(options.generation_config, GenerationConfig::Folder(_))
            || options
                .override_generation_config
                .mentions("max_new_tokens");
        let max_tokens_ceiling = params
            .default_max_tokens
            .filter(|_| is_ceiling)
            .unwrap_or(usize::MAX);
        let suppression = Suppression::read(&config, &end_of_sequence, vocab_size)?.map(Arc::new);

        log_unread_overrides(&config, &options.override_generation_config);
        Ok(Self {
            params,
            eos_token_ids: end_of_sequence,
            max_tokens_ceiling,
            suppression,
        })
    }

    /// The model's `stop_strings` count as end-of-sequence markers, so `ignore_eos` turns them off.
    pub fn stops(&self, params: &Params) -> Arc<[String]> {
        let is_default =
            params.stop.is_empty() && !params.ignore_eos && params.constraint.is_none();
        let stops = if is_default {
            &self.params.stop
        } else {
            &params.stop
        };
        stops.as_slice().into()
    }
}

/// The config that `--generation-config` selects, with `--override-generation-config` applied.
fn effective_config(model: &Model, model_defaults: &Config, options: &Options) -> Result<Config> {
    let mut config = match &options.generation_config {
        GenerationConfig::Model if model.pooler.is_none() => model_defaults.clone(),
        GenerationConfig::Model | GenerationConfig::Neutral => Config::default(),
        GenerationConfig::Folder(name) => {
            let config = Folder::open(name, &options.hub)?.config(FILE)?;
            config.ok_or_else(|| {
                error!(
                    "missing-file",
                    "--generation-config names {name}, which has no {FILE}"
                )
            })?
        }
    };
    let overrides = &options.override_generation_config;
    let do_sample = overrides.get("do_sample")?.or(config.get("do_sample")?);
    // transformers then decodes greedily, whatever temperature the file has.
    if do_sample == Some(false) {
        config.set("temperature", 0.into());
    }
    config.overlay(overrides);
    config.track_reads();
    Ok(config)
}

fn log_unread_overrides(config: &Config, overrides: &Config) {
    let reads = config.read_paths();
    for key in overrides.entries().keys() {
        if key != "do_sample" && !reads.contains(key) {
            tracing::info!("notice: {key:.80?} in --override-generation-config has no effect");
        }
    }
}

fn from_model_config(config: &Config) -> Result<Config> {
    let text = config.section("text_config")?.unwrap_or_default();
    let mut generation = Config::new("config.json", serde_json::json!({}))?;
    for key in model_config_keys() {
        if let Some(value) = config.raw(key).or(text.raw(key))
            && (key != "top_k" || value != DEFAULT_TOP_K)
        {
            generation.set(key, value.clone());
        }
    }
    Ok(generation)
}

/// The token ids under `key`, without those outside the vocabulary, such as -1.
pub fn token_ids(config: &Config, key: &str, vocab_size: usize) -> Result<Vec<u32>> {
    let ids = config.one_or_many::<i64>(key)?.into_iter();
    Ok(ids
        .filter(|id| (0..vocab_size as i64).contains(id))
        .map(|id| id as u32)
        .collect())
}

fn params(config: &Config) -> Result<Params> {
    let params = Params {
        temperature: config.get("temperature")?,
        top_p: config.get("top_p")?,
        top_k: config.get("top_k")?,
        min_p: config.get("min_p")?,
        repetition_penalty: config.get("repetition_penalty")?,
        frequency_penalty: config.get("frequency_penalty")?,
        presence_penalty: config.get("presence_penalty")?,
        default_max_tokens: config.get("max_new_tokens")?,
        keep_special_tokens: !config.or("skip_special_tokens", true)?,
        stop: config.one_or_many("stop_strings")?,
        ..Params::default()
    };
    params.distribution(&Params::default()).map_err(|invalid| {
        error!(
            "bad-config",
            "{FILE}: {invalid}; mend it, or pass --generation-config vllm to use neutral defaults"
        )
    })?;
    if params.stop.len() > MAX_STOPS
        || params
            .stop
            .iter()
            .any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
    {
        let expected = format!("at most {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
        return Err(config.invalid("stop_strings", &expected));
    }
    Ok(params)
}

fn refuse_unsupported(config: &Config) -> Result<()> {
    for key in UNSUPPORTED {
        // For these keys, 0 is a token id and does not mean "off".
        let is_forced = key.starts_with("forced_") && config.raw(key).is_some();
        if is_forced || config.is_on(key) {
            return Err(unsupported(key));
        }
    }
    for key in UNSUPPORTED_FACTORS {
        if config.or(key, 1.0)? != 1.0 {
            return Err(unsupported(key));
        }
    }
    Ok(())
}

fn unsupported(key: &str) -> Error {
    error!(
        "bad-config",
        "the generation config sets {key}, which is not supported. To generate without it, as \
         vLLM does, pass --override-generation-config '{{\"{key}\": null}}'"
    )
}
