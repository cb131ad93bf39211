//! Chooses among a folder's tokenizer files, by their names.

use std::collections::BTreeSet;

use ops::{Result, bail};

use crate::Folder;

pub const JSON: &str = "tokenizer.json";
pub const TEKKEN: &str = "tekken.json";
pub const VOCAB: &str = "vocab.json";
pub const MERGES: &str = "merges.txt";
pub const WORDPIECE: &str = "vocab.txt";
const MODEL: &str = "tokenizer.model";
const MODELS: [&str; 4] = [
    MODEL,
    "tiktoken.model",
    "sentencepiece.bpe.model",
    "spiece.model",
];

/// vLLM's `--tokenizer-mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TokenizerMode {
    #[default]
    Auto,
    /// The files that transformers reads.
    Hf,
    /// The file that mistral-common reads, and its chat format.
    Mistral,
}

#[derive(PartialEq, Eq)]
pub enum TokenizerFile {
    Json,
    Tekken,
    /// SentencePiece's or tiktoken's, which only its contents tell apart.
    Model(String),
    /// SentencePiece's, for mistral-common.
    MistralModel(String),
    VocabMerges,
    WordPiece,
}

impl TokenizerFile {
    pub fn find(folder: &Folder) -> Result<Self> {
        let mode = folder.formats.tokenizer;
        if folder.is_gguf() && folder.has(JSON) && mode != TokenizerMode::Mistral {
            return Ok(Self::Json);
        }
        let names = folder.listing();
        if let Some(file) = Self::choose(&names, mode) {
            return Ok(file);
        }
        let name = &folder.name;
        if mode == TokenizerMode::Mistral {
            bail!(
                "no-tokenizer",
                "--tokenizer-mode mistral needs {TEKKEN} or {MODEL}, and {name} has neither; \
                 leave the flag out, or name a folder that has one with --tokenizer"
            );
        }
        if let Some(file) = mistral_model(&names) {
            bail!(
                "no-tokenizer",
                "{name} has only Mistral's {file}; leave out --tokenizer-mode hf"
            );
        }
        let missing = match (names.contains(VOCAB), names.contains(MERGES)) {
            (true, false) => format!("{VOCAB} but no {MERGES}"),
            (false, true) => format!("{MERGES} but no {VOCAB}"),
            _ => format!("no {JSON}, {MODEL}, {TEKKEN}, {VOCAB} or other tokenizer file"),
        };
        bail!(
            "no-tokenizer",
            "{name} has {missing}. Copy it from the model that this one was made from, or name a \
             folder that has one with --tokenizer"
        )
    }

    fn choose(names: &BTreeSet<String>, mode: TokenizerMode) -> Option<Self> {
        let has = |name: &str| names.contains(name);
        let tekken = has(TEKKEN).then_some(Self::Tekken);
        let versioned = || mistral_model(names).map(|name| Self::MistralModel(name.into()));
        if mode == TokenizerMode::Mistral {
            let plain = has(MODEL).then(|| Self::MistralModel(MODEL.into()));
            return tekken.or_else(versioned).or(plain);
        }
        let for_transformers = || {
            let model = MODELS.into_iter().find(|name| has(name));
            let mut others = names.iter().map(String::as_str);
            model
                .or_else(|| others.find(|name| is_tiktoken_name(name)))
                .map(|name| Self::Model(name.into()))
                .or((has(VOCAB) && has(MERGES)).then_some(Self::VocabMerges))
                .or(has(WORDPIECE).then_some(Self::WordPiece))
        };
        let preferred = has(JSON).then_some(Self::Json).or(tekken);
        preferred.or_else(|| match mode {
            TokenizerMode::Hf => for_transformers(),
            _ if has("tokenizer_config.json") => for_transformers().or_else(versioned),
            _ => versioned().or_else(for_transformers),
        })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Json => JSON,
            Self::Tekken => TEKKEN,
            Self::Model(name) | Self::MistralModel(name) => name,
            Self::VocabMerges => VOCAB,
            Self::WordPiece => WORDPIECE,
        }
    }
}

/// The version in a name such as `tokenizer.model.v3` or `tokenizer.model.v7m1`.
pub fn mistral_version(name: &str) -> Option<u32> {
    let suffix = name.strip_prefix("tokenizer.model.v")?;
    suffix.strip_suffix("m1").unwrap_or(suffix).parse().ok()
}

fn mistral_model(names: &BTreeSet<String>) -> Option<&str> {
    let versioned = names
        .iter()
        .filter_map(|name| Some((mistral_version(name)?, name.as_str())));
    versioned.max().map(|(_, name)| name)
}

fn is_tiktoken_name(name: &str) -> bool {
    name.ends_with(".tiktoken") && !name.contains('/') && !name.starts_with('.')
}

/// Whether it holds a tokenizer's vocabulary or merges, in any format.
pub fn is_vocabulary_file(name: &str) -> bool {
    [JSON, TEKKEN, VOCAB, MERGES, WORDPIECE].contains(&name)
        || MODELS.contains(&name)
        || is_tiktoken_name(name)
        || mistral_version(name).is_some()
}

/// What is read in place of `tokenizer.json`, of a repository with these files.
pub fn default_tokenizer_files(names: &BTreeSet<String>) -> Vec<String> {
    let file = match TokenizerFile::choose(names, TokenizerMode::Auto) {
        None | Some(TokenizerFile::Json) => return Vec::new(),
        Some(file) => file,
    };
    let mut files = vec![file.name().into(), "added_tokens.json".into()];
    if file == TokenizerFile::VocabMerges {
        files.push(MERGES.into());
    }
    files
}
