//! Presents Mistral's own layout, `params.json` and `consolidated*.safetensors`, as transformers'.
//! Many repositories have both, and only one is read.

mod params;
mod tensors;

use std::collections::BTreeSet;

use ops::{Result, bail};
pub(crate) use tensors::rename;

use crate::hub::has_all_shards;
use crate::{Config, Folder, containers};

pub const PARAMS: &str = "params.json";

/// vLLM's `--config-format`, or the part of `--load-format` that chooses between files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    #[default]
    Auto,
    Hf,
    Mistral,
}

pub fn is_consolidated(name: &str) -> bool {
    name.starts_with("consolidated") && name.ends_with(".safetensors") && !name.contains('/')
}

fn is_hf_weights(name: &str) -> bool {
    containers::is_weights(name) && !name.starts_with("consolidated")
}

/// Whether a repository with these files cannot do without `params.json`.
pub fn needs_params(names: &BTreeSet<String>) -> bool {
    !names.contains("config.json")
        || names.iter().any(|name| is_consolidated(name))
            && !names.iter().any(|name| is_hf_weights(name))
}

impl Folder {
    pub(crate) fn uses_consolidated(&self) -> bool {
        if self.formats.load == Layout::Mistral {
            return true;
        }
        if !self.names().any(is_consolidated) {
            return false;
        }
        if !self.names().any(is_hf_weights) {
            return true;
        }
        match (self.formats.load, self.formats.config) {
            (Layout::Auto, Layout::Mistral) => true,
            // vLLM prefers these, and shares the cache.
            (Layout::Auto, Layout::Auto) => self.prefers_consolidated,
            _ => false,
        }
    }

    /// Whether transformers' weights would have to be downloaded, and Mistral's would not.
    pub(crate) fn has_only_consolidated_at_hand(&self) -> bool {
        if !self.has(PARAMS) {
            return false;
        }
        let names = self.names().filter(|name| self.is_at_hand(name));
        let at_hand: BTreeSet<String> = names.map(String::from).collect();
        let is_whole = |is_weights: fn(&str) -> bool| {
            let mut weights = at_hand.iter().filter(|name| is_weights(name));
            weights.any(|name| has_all_shards(&at_hand, name))
        };
        is_whole(is_consolidated) && !is_whole(is_hf_weights)
    }

    pub(crate) fn uses_params(&self) -> bool {
        match self.formats.config {
            Layout::Auto => {
                self.has(PARAMS) && (!self.has("config.json") || self.uses_consolidated())
            }
            Layout::Hf => false,
            Layout::Mistral => true,
        }
    }

    /// `params.json`, with the keys of `config.json`.
    pub(crate) fn mistral_config(&self) -> Result<Config> {
        let Some(params) = self.config(PARAMS)? else {
            bail!(
                "missing-file",
                "--config-format mistral needs {PARAMS}, which {} lacks; leave the flag out",
                self.name
            );
        };
        let hf_config = self.config("config.json")?.unwrap_or_default();
        params::translate(&params, &hf_config)
    }

    /// Whether `params.json` is read, and describes an encoder that is left out.
    pub fn omits_mistral_encoder(&self) -> bool {
        self.uses_params()
            && matches!(self.config(PARAMS), Ok(Some(params)) if params::has_encoder(&params))
    }
}
