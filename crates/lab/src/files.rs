//! Tells a model's own files, and earlier reports, from a user's other files.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use checkpoint::HubSettings;
use config::GenerationConfig;
use engine::Options;

/// The files that loaders read, by the end of their names. A model's folder may hold results and
/// logs too.
const MODEL_FILES: &[&str] = &[
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".index.json",
    ".jinja",
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
];

/// The first keys of any report lie within this.
const MAX_REPORT_HEAD: u64 = 64 << 20;

pub(crate) fn is_model_file(name: &str) -> bool {
    MODEL_FILES.iter().any(|end| name.ends_with(end))
}

/// The files on this machine of the model, its tokenizer and its adapters.
pub fn model_files(options: &Options) -> Vec<PathBuf> {
    let mut names = vec![&options.model];
    names.extend(&options.tokenizer);
    names.extend(options.adapters.iter().map(|(_, source)| source));
    if let GenerationConfig::Folder(folder) = &options.generation_config {
        names.push(folder);
    }
    names
        .into_iter()
        .flat_map(|name| files_of(name, &options.hub))
        .collect()
}

/// `name` is a file, or a folder or Hub name that may end in a GGUF tag.
pub(crate) fn files_of(name: &str, hub: &HubSettings) -> Vec<PathBuf> {
    if Path::new(name).is_file() {
        return vec![name.into()];
    }
    let untagged = name.rsplit_once(':').map_or(name, |(place, _)| place);
    let local = [name, untagged]
        .into_iter()
        .map(PathBuf::from)
        .find(|path| path.is_dir());
    let folder = local.unwrap_or_else(|| {
        let repository = hub
            .cache
            .join(format!("models--{}", untagged.replace('/', "--")));
        let commit = std::fs::read_to_string(repository.join("refs").join(&hub.revision));
        repository
            .join("snapshots")
            .join(commit.as_deref().unwrap_or(&hub.revision).trim())
    });
    let list = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let parts = list(&folder)
        .filter(|entry| checkpoint::is_part_folder(&entry.file_name().to_string_lossy()));
    let entries = list(&folder).chain(parts.flat_map(|part| list(&part.path())));
    let own = entries.filter(|entry| is_model_file(&entry.file_name().to_string_lossy()));
    let mut files = Vec::from_iter(own.map(|entry| entry.path()));
    files.sort();
    files
}

/// The outer keys of a JSON object that is laid out as our reports are. One that was cut short
/// still has its first.
pub fn report_keys(file: &mut dyn BufRead) -> io::Result<Vec<String>> {
    let mut lines = file.take(MAX_REPORT_HEAD).split(b'\n');
    if lines
        .next()
        .transpose()?
        .is_none_or(|first| first.trim_ascii() != b"{")
    {
        return Ok(Vec::new());
    }
    let mut keys = Vec::new();
    let mut has_ended = false;
    for line in lines {
        let line = line?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        // Someone has added to the file.
        if has_ended && !line.is_empty() {
            return Ok(Vec::new());
        }
        has_ended |= line == "}";
        if let Some((key, _)) = line
            .strip_prefix("  \"")
            .and_then(|rest| rest.split_once('"'))
        {
            keys.push(key.into());
        }
    }
    Ok(keys)
}
