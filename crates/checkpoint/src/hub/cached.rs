//! A cached snapshot that is used offline. A file that was never downloaded must not be mistaken
//! for one that does not exist.

use ops::Error;

use super::snapshot::{FileNames, Snapshot, config_files, has_all_shards};
use crate::{containers, gguf};

/// A model runs without these files, but gives different outputs.
const OPTIONAL_FILES: [&str; 3] = [
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
];

pub struct Cached {
    pub snapshot: Snapshot,
    pub files: FileNames,
    /// The commit's files that have not been downloaded.
    pub unfetched: FileNames,
    /// Without a listing of the commit's files, `unfetched` is unknown, and empty.
    pub has_listing: bool,
    /// Why the Hub is not used.
    pub cause: Error,
}

impl Cached {
    pub fn new(snapshot: Snapshot, cause: Error) -> Self {
        let files = snapshot.files();
        let listing = snapshot.listing();
        let has_listing = listing.is_some();
        let mut unfetched = &listing.unwrap_or_default() - &files;
        // Many repositories have their weights in two containers, and either will do.
        if files.iter().any(|name| containers::is_weights(name)) {
            unfetched.retain(|name| !containers::is_weights(name.trim_end_matches(".index.json")));
        }
        Self {
            snapshot,
            files,
            unfetched,
            has_listing,
            cause,
        }
    }

    fn unfetched_config_files(&self) -> FileNames {
        &config_files(&(&self.files | &self.unfetched)) & &self.unfetched
    }

    /// The downloaded files, and the configs and weights that are missing.
    pub fn names(&self) -> FileNames {
        let is_weights = |name: &&String| containers::is_weights(name) || name.ends_with(".gguf");
        self.files
            .iter()
            .chain(self.unfetched.iter().filter(is_weights))
            .cloned()
            .chain(self.unfetched_config_files())
            .collect()
    }

    /// Whether it has a whole model or adapter. `tag` names a GGUF file.
    pub fn has_model(&self, tag: Option<&str>) -> bool {
        let is_weights =
            |name: &&String| containers::is_weights(name) || name.starts_with("adapter_model.");
        let mut weights = self.files.iter().filter(is_weights).peekable();
        if tag.is_none() && weights.peek().is_some() {
            return weights.any(|name| has_all_shards(&self.files, name))
                && self.unfetched_config_files().is_empty();
        }
        gguf::choose("", &self.names(), tag)
            .is_ok_and(|parts| parts.iter().all(|part| self.files.contains(part)))
    }

    pub fn missing_file(&self, name: &str, file: &str) -> Error {
        Error::new(
            self.cause.code,
            format!("the cached copy of {name} lacks {file}, and {}", self.cause),
        )
    }

    /// Older clients saved no listing. Their snapshots are usually complete, but that cannot be
    /// checked.
    pub fn completeness_warning(&self, name: &str) -> Option<String> {
        let is_unknown =
            |file: &&str| !self.files.contains(*file) && !self.snapshot.is_marked_absent(file);
        let unknown = Vec::from_iter(OPTIONAL_FILES.into_iter().filter(is_unknown)).join(" or ");
        if self.has_listing || !self.files.contains("config.json") || unknown.is_empty() {
            return None;
        }
        Some(format!(
            "the cached copy of {name} has no {unknown}, and no record of what the Hub has; \
             run once with the Hub to be sure"
        ))
    }
}
