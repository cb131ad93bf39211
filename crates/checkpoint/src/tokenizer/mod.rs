//! Presents a folder's tokenizer, in whichever files it comes, as a `tokenizer.json`.

pub(crate) mod charsmap;
mod class;
mod files;
pub(crate) mod merges;
pub(crate) mod pipeline;
mod sentencepiece;
mod sentencepiece_model;
mod settings;
mod tekken;
mod tiktoken;
mod vocab;
mod vocab_merges;
mod wordpiece;

use std::fmt::Display;

use ops::{Error, Result, error};
use serde::Deserialize;
use serde_json::value::RawValue;

use self::files::TokenizerFile;
pub(crate) use self::files::default_tokenizer_files;
pub use self::files::{TokenizerMode, is_vocabulary_file};
use self::sentencepiece_model::SentencePieceModel;
use self::settings::Settings;
pub use self::settings::{EXTRA_TOKEN_KEYS, SPECIAL_TOKEN_KEYS};
use crate::{Config, Folder};

const FIX: &str = "name a folder that has tokenizer.json with --tokenizer";

pub struct TokenizerSource {
    /// The file that holds the vocabulary.
    pub name: String,
    /// As `tokenizer.json` has it.
    pub json: String,
    /// `tokenizer_config.json` and `special_tokens_map.json` together.
    pub config: Config,
    /// Whether `json` was built here, and so already has what `config` says.
    pub is_converted: bool,
    /// Present for Mistral's own files, which imply a chat format.
    pub mistral: Option<MistralChat>,
}

/// A version of mistral-common's chat format.
#[derive(Clone, Default)]
pub struct MistralChat {
    pub version: u32,
    /// The values that a request may give, from version 15 on.
    pub reasoning_efforts: Vec<String>,
    pub default_reasoning_effort: Option<String>,
    /// Whether it is used even if the folder has a chat template.
    pub overrides_template: bool,
}

impl Folder {
    /// Fails if the folder has no tokenizer's files. Reads nothing.
    pub fn expect_tokenizer(&self) -> Result<()> {
        TokenizerFile::find(self).map(drop)
    }

    /// Does not build the tokenizer, so a plan can ask. An unreadable file is left for
    /// [`Self::tokenizer`] to report.
    pub fn has_unigram_tokenizer(&self) -> bool {
        if let Some(gguf) = &self.gguf {
            return gguf.has_unigram_tokenizer();
        }
        match TokenizerFile::find(self) {
            Ok(TokenizerFile::Json) => self
                .text(files::JSON)
                .is_ok_and(|text| is_unigram(&text.unwrap_or_default())),
            Ok(TokenizerFile::Model(name)) => self
                .bytes(&name)
                .and_then(|bytes| SentencePieceModel::parse(&name, &bytes))
                .is_ok_and(|model| model.is_unigram()),
            _ => false,
        }
    }

    pub fn tokenizer(&self) -> Result<TokenizerSource> {
        let file = TokenizerFile::find(self)?;
        let name = file.name();
        let text = |name: &str| self.text(name).map(Option::unwrap_or_default);
        if file == TokenizerFile::Json {
            let json = text(name)?;
            let mut config = self.config("special_tokens_map.json")?.unwrap_or_default();
            config.overlay(&self.config("tokenizer_config.json")?.unwrap_or_default());
            return Ok(TokenizerSource {
                name: name.into(),
                json,
                config,
                is_converted: self.is_gguf(),
                mistral: None,
            });
        }
        // mistral-common reads no other file. Those for transformers put other spaces around
        // SentencePiece's control tokens.
        let stands_alone = self.formats.tokenizer == TokenizerMode::Mistral
            || matches!(file, TokenizerFile::MistralModel(_));
        let mut settings = if stands_alone {
            Settings::default()
        } else {
            Settings::read(self)?
        };
        let (json, mistral) = match &file {
            TokenizerFile::Tekken => {
                let (json, chat) = tekken::convert(&text(name)?, &mut settings)?;
                (json, Some(chat))
            }
            TokenizerFile::VocabMerges => {
                let merges = text(files::MERGES)?;
                let json = vocab_merges::convert(&text(name)?, &merges, &mut settings)?;
                (json, None)
            }
            TokenizerFile::WordPiece => (wordpiece::convert(&text(name)?, &mut settings)?, None),
            _ => {
                let bytes = self.bytes(name)?;
                if !stands_alone && tiktoken::is_tiktoken(name, &bytes) {
                    (tiktoken::convert(name, &bytes, &mut settings)?, None)
                } else if stands_alone || self.implies_mistral_tokenizer(&settings) {
                    let (json, chat) = sentencepiece::convert_mistral(name, &bytes, &mut settings)?;
                    (json, Some(chat))
                } else {
                    (sentencepiece::convert(name, &bytes, &mut settings)?, None)
                }
            }
        };
        Ok(TokenizerSource {
            name: name.into(),
            json: json.to_string(),
            config: settings.config,
            is_converted: true,
            mistral: mistral.map(|chat| MistralChat {
                overrides_template: stands_alone,
                ..chat
            }),
        })
    }

    /// Mistral's first models have a plain `tokenizer.model`, with no config beside it.
    fn implies_mistral_tokenizer(&self, settings: &Settings) -> bool {
        self.formats.tokenizer == TokenizerMode::Auto
            && !self.has("tokenizer_config.json")
            && class::MISTRAL_MODEL_TYPES.contains(&settings.model_type.as_str())
    }
}

fn is_unigram(tokenizer_json: &str) -> bool {
    #[derive(Deserialize)]
    struct File<'a> {
        #[serde(borrow)]
        model: Model<'a>,
    }
    #[derive(Deserialize)]
    struct Model<'a> {
        #[serde(borrow)]
        vocab: &'a RawValue,
    }
    // Older files name no model type, but only Unigram's vocabulary is a list.
    serde_json::from_str::<File>(tokenizer_json)
        .is_ok_and(|file| file.model.vocab.get().starts_with('['))
}

fn damaged(name: &str, cause: impl Display) -> Error {
    error!(
        "bad-tokenizer",
        "{name} cannot be read ({:.200}); download it again",
        cause.to_string()
    )
}
