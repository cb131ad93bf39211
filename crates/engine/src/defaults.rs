//! What a request gets when it does not say: from `generation_config.json`, or neutral.

use checkpoint::{Config, Folder};
use ops::{Result, error};
use text::Tokenizer;

use crate::model::Model;
use crate::{GenerationConfig, Options, Params};

const FILE: &str = "generation_config.json";

pub struct Defaults {
    pub params: Params,
    pub end_of_sequence: Vec<u32>,
}

impl Defaults {
    pub fn read(model: &Model, tokenizer: Option<&Tokenizer>, options: &Options) -> Result<Self> {
        let own = model.folder.config(FILE)?.unwrap_or_default();
        let mut config = match &options.generation_config {
            GenerationConfig::Model => own.clone(),
            GenerationConfig::Neutral => Config::default(),
            GenerationConfig::Folder(name) => Folder::open(name, &options.hub)?
                .config(FILE)?
                .ok_or_else(|| error!("missing-file", "--generation-config names {name}, which has no {FILE}"))?,
        };
        config.overlay(&options.override_generation_config);
        let mut end_of_sequence: Vec<u32> = tokenizer.and_then(Tokenizer::end_of_sequence).into_iter().collect();
        for config in [&model.config, &model.config.section("text_config")?.unwrap_or_default(), &own, &config] {
            end_of_sequence
                .extend(config.one_or_many::<i64>("eos_token_id")?.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        end_of_sequence.retain(|&id| (id as usize) < model.architecture.vocabulary);
        let params = Params {
            temperature: config.get("temperature")?,
            top_p: config.get("top_p")?,
            top_k: config.get("top_k")?,
            min_p: config.get("min_p")?,
            repetition_penalty: config.get("repetition_penalty")?,
            frequency_penalty: config.get("frequency_penalty")?,
            presence_penalty: config.get("presence_penalty")?,
            default_max_tokens: config.get("max_new_tokens")?,
            ..Params::default()
        };
        params.distribution(&Params::default()).map_err(|invalid| {
            error!("bad-config", "{FILE}: {invalid}; mend it, or pass --generation-config vllm to use neutral defaults")
        })?;
        Ok(Self { params, end_of_sequence })
    }
}
