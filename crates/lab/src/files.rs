//! Identifies model files and earlier reports, so that an output never overwrites an input or a
//! user's file.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use checkpoint::HubSettings;
use config::GenerationConfig;
use engine::Options;

/// The suffixes of the files that loaders read. A model's folder may also hold results and logs.
const MODEL_FILE_SUFFIXES: &[&str] = &[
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
    "params.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
];

/// How much of a file is searched for the keys of a report.
const MAX_REPORT_HEAD: u64 = 64 << 20;

pub(crate) fn is_model_file(name: &str) -> bool {
    let mut suffixes = MODEL_FILE_SUFFIXES.iter();
    checkpoint::is_vocabulary_file(name) || suffixes.any(|suffix| name.ends_with(suffix))
}

/// The local files of the model, its tokenizer and its adapters.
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
    let list = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let mut entries = Vec::new();
    for entry in list(&local_folder(name, hub)) {
        if checkpoint::is_part_folder(&entry.file_name().to_string_lossy()) {
            entries.extend(list(&entry.path()));
        }
        entries.push(entry);
    }
    let mut files: Vec<_> = entries
        .into_iter()
        .filter(|entry| is_model_file(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.path())
        .collect();
    files.sort();
    files
}

/// The folder that `name` names, or else its snapshot in the Hub cache, which may not exist.
fn local_folder(name: &str, hub: &HubSettings) -> PathBuf {
    let untagged = name.rsplit_once(':').map_or(name, |(repo, _tag)| repo);
    for candidate in [name, untagged] {
        if Path::new(candidate).is_dir() {
            return candidate.into();
        }
    }
    let repo = hub
        .cache
        .join(format!("models--{}", untagged.replace('/', "--")));
    let commit = std::fs::read_to_string(repo.join("refs").join(&hub.revision));
    let commit = commit.as_deref().unwrap_or(&hub.revision).trim();
    repo.join("snapshots").join(commit)
}

/// The top-level keys of a JSON object that is indented as reports are, or none for any other
/// file. This reads lines instead of parsing, so that a truncated report is recognized too.
pub fn report_keys(file: &mut dyn BufRead) -> io::Result<Vec<String>> {
    let mut lines = file.take(MAX_REPORT_HEAD).split(b'\n');
    let first_line = lines.next().unwrap_or(Ok(Vec::new()))?;
    if first_line.trim_ascii() != b"{" {
        return Ok(Vec::new());
    }
    let mut keys = Vec::new();
    let mut has_ended = false;
    for line in lines {
        let line = line?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        // Someone has appended to the report.
        if has_ended && !line.is_empty() {
            return Ok(Vec::new());
        }
        has_ended |= line == "}";
        if let Some(rest) = line.strip_prefix("  \"")
            && let Some((key, _)) = rest.split_once('"')
        {
            keys.push(key.into());
        }
    }
    Ok(keys)
}
