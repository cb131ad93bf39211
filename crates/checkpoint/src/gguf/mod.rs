//! Presents a GGUF model or adapter as the Hugging Face folder that it was converted from.

mod adapter;
mod choice;
mod config;
mod families;
mod header;
mod metadata;
mod names;
mod pooling;
mod rope;
mod scales;
mod tensors;
mod tokens;
mod types;
mod vocabulary;

use std::sync::{Arc, OnceLock};

pub use adapter::GgufAdapter;
pub use choice::choose;
use ops::Result;
use serde_json::Value;

use self::tokens::GgufVocab;
use crate::Config;
use crate::containers::Contents;
use crate::file::File;

pub struct Gguf {
    /// From the first shard.
    metadata: Arc<Config>,
    /// Three of the generated files need it.
    vocab: OnceLock<Result<GgufVocab>>,
    /// A file with only a vocabulary serves as a tokenizer, whatever its architecture.
    config: Result<Value>,
    pub contents: Contents,
    /// Present if the file is one. It then has no config and no contents.
    pub adapter: Option<GgufAdapter>,
}

impl Gguf {
    /// `shards` must not be empty.
    pub fn open(shards: Vec<Arc<File>>) -> Result<Self> {
        let mut headers = shards
            .iter()
            .map(|file| header::read(file))
            .collect::<Result<Vec<_>>>()?;
        let metadata = Config::new(
            &shards[0].name,
            std::mem::take(&mut headers[0].metadata).into(),
        )?;
        if metadata.or("split.count", 0u32)?.max(1) as usize != shards.len() {
            return Err(metadata.invalid(
                "split.count",
                "the number of its parts, which must keep their names",
            ));
        }
        let family = match families::GgufFamily::of(&metadata) {
            Err(error) if headers.iter().all(|header| header.tensors.is_empty()) => {
                return Ok(Self {
                    metadata: metadata.into(),
                    vocab: OnceLock::new(),
                    config: Err(error),
                    contents: Contents::default(),
                    adapter: None,
                });
            }
            family => family?,
        };
        let mut stored = Vec::new();
        for (file, header) in shards.iter().zip(headers) {
            for info in header.tensors {
                stored.push(types::locate(file, info)?);
            }
        }
        if metadata
            .raw("general.type")
            .is_some_and(|kind| kind == "adapter")
        {
            return Ok(Self {
                adapter: Some(GgufAdapter::new(metadata.clone(), &shards, stored)?),
                metadata: metadata.into(),
                vocab: OnceLock::new(),
                config: Ok(Value::Null),
                contents: Contents::default(),
            });
        }
        let mtp = family.take_mtp_tensors(&metadata, &mut stored)?;
        let config = family.config(&metadata, &stored)?;
        let hf_config = Config::new(&shards[0].name, config.clone())?;
        let mut tensors = tensors::rename(family, &hf_config, stored)?;
        // The model is sound without a head that is not understood.
        tensors.extend(tensors::rename(family, &hf_config, mtp).unwrap_or_default());
        Ok(Self {
            metadata: metadata.into(),
            vocab: OnceLock::new(),
            config: Ok(config),
            adapter: None,
            contents: Contents {
                tensors,
                files: shards,
                ..Contents::default()
            },
        })
    }

    pub fn has(&self, name: &str) -> bool {
        match name {
            "config.json" | "generation_config.json" => self.adapter.is_none(),
            "tokenizer.json" | "tokenizer_config.json" => self.metadata.mentions(tokens::TOKENS),
            _ => false,
        }
    }

    pub fn has_unigram_tokenizer(&self) -> bool {
        self.metadata
            .raw(tokens::MODEL)
            .is_some_and(|model| model == "t5")
    }

    fn vocab(&self) -> Result<&GgufVocab> {
        let vocab = self.vocab.get_or_init(|| GgufVocab::read(&self.metadata));
        vocab.as_ref().map_err(Clone::clone)
    }

    /// Generates one of the files that [`Self::has`] lists.
    pub fn text(&self, name: &str) -> Result<String> {
        let json = match name {
            "tokenizer.json" => return vocabulary::tokenizer(self.vocab()?),
            "tokenizer_config.json" => vocabulary::tokenizer_config(self.vocab()?),
            "generation_config.json" => vocabulary::generation_config(self.vocab()?)?,
            _ => self.config.clone()?,
        };
        Ok(json.to_string())
    }
}
