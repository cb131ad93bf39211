//! A GGUF model, shown as the Hugging Face folder that it was converted from.

mod choice;
mod config;
mod header;
mod pooling;
mod rope;
mod tensors;
mod tokens;
mod vocabulary;

use std::sync::Arc;

pub use choice::choose;
use ops::Result;
use serde_json::Value;

use crate::Config;
use crate::containers::Contents;
use crate::file::File;

pub struct Gguf {
    /// The first part's.
    metadata: Config,
    config: Value,
    pub contents: Contents,
}

impl Gguf {
    /// There is at least one part.
    pub fn open(parts: Vec<Arc<File>>) -> Result<Self> {
        let mut headers = parts
            .iter()
            .map(|file| header::read(file))
            .collect::<Result<Vec<_>>>()?;
        let metadata = Config::new(
            &parts[0].name,
            std::mem::take(&mut headers[0].metadata).into(),
        )?;
        if metadata.or("split.count", 0u32)?.max(1) as usize != parts.len() {
            return Err(metadata.invalid(
                "split.count",
                "the number of its parts, which must keep their names",
            ));
        }
        let family = config::Family::of(&metadata)?;
        let mut stored = Vec::new();
        for (file, header) in parts.iter().zip(headers) {
            for info in header.tensors {
                stored.push(tensors::locate(file, info)?);
            }
        }
        let config = family.config(&metadata, &stored)?;
        let tensors = tensors::rename(
            &family,
            &Config::new(&parts[0].name, config.clone())?,
            stored,
        )?;
        Ok(Self {
            metadata,
            config,
            contents: Contents {
                tensors,
                files: parts,
                ..Contents::default()
            },
        })
    }

    pub fn has(&self, name: &str) -> bool {
        match name {
            "config.json" | "generation_config.json" => true,
            "tokenizer.json" | "tokenizer_config.json" => self.metadata.mentions(tokens::TOKENS),
            _ => false,
        }
    }

    /// One of the files that it `has`.
    pub fn text(&self, name: &str) -> Result<String> {
        Ok(match name {
            "tokenizer.json" => vocabulary::tokenizer(&self.metadata)?,
            "tokenizer_config.json" => vocabulary::settings(&self.metadata)?,
            "generation_config.json" => vocabulary::generation(&self.metadata)?,
            _ => self.config.clone(),
        }
        .to_string())
    }
}
