//! A snapshot in use without the Hub, where a file that was never fetched must not pass for one
//! that does not exist.

use ops::Error;

use super::snapshot::{Names, Snapshot, has_all_shards, is_setting};
use crate::{containers, gguf};

/// A model runs without these, and answers differently.
const OPTIONAL_FILES: [&str; 3] = [
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer_config.json",
];

pub struct Cached {
    pub snapshot: Snapshot,
    pub files: Names,
    /// Those that the commit has, and that are not here.
    pub unfetched: Names,
    /// Without a listing, `unfetched` is empty for lack of knowledge.
    pub is_listed: bool,
    /// Why the Hub is not used.
    pub cause: Error,
}

impl Cached {
    pub fn new(snapshot: Snapshot, cause: Error) -> Self {
        let files = snapshot.files();
        let listing = snapshot.listing();
        let is_listed = listing.is_some();
        let mut unfetched = &listing.unwrap_or_default() - &files;
        // Many repositories have their weights in two containers, and either will do.
        if files.iter().any(|name| containers::is_weights(name)) {
            unfetched.retain(|name| !containers::is_weights(name.trim_end_matches(".index.json")));
        }
        Self {
            snapshot,
            files,
            unfetched,
            is_listed,
            cause,
        }
    }

    /// The files to choose a model's from. Of those that are not here, only settings and weights
    /// count.
    pub fn names(&self) -> Names {
        let counts = |name: &&String| {
            is_setting(name) || containers::is_weights(name) || name.ends_with(".gguf")
        };
        self.files
            .iter()
            .chain(self.unfetched.iter().filter(counts))
            .cloned()
            .collect()
    }

    /// Whether it has a whole model or adapter. `tag` names a GGUF file.
    pub fn has_model(&self, tag: Option<&str>) -> bool {
        let is_weights =
            |name: &&String| containers::is_weights(name) || name.starts_with("adapter_model.");
        let mut weights = self.files.iter().filter(is_weights).peekable();
        if tag.is_none() && weights.peek().is_some() {
            return weights.any(|name| has_all_shards(&self.files, name))
                && !self.unfetched.iter().any(|name| is_setting(name));
        }
        gguf::choose("", &self.names(), tag)
            .is_ok_and(|parts| parts.iter().all(|part| self.files.contains(part)))
    }

    pub fn lacks(&self, name: &str, file: &str) -> Error {
        Error::new(
            self.cause.code,
            format!("the cached copy of {name} lacks {file}, and {}", self.cause),
        )
    }

    /// Older clients kept no listing. Most of their copies are whole, and cannot be told from those
    /// that are not.
    pub fn doubt(&self, name: &str) -> Option<String> {
        let is_unknown =
            |file: &&str| !self.files.contains(*file) && !self.snapshot.is_marked_absent(file);
        let unknown = Vec::from_iter(OPTIONAL_FILES.into_iter().filter(is_unknown)).join(" or ");
        (!self.is_listed && self.files.contains("config.json") && !unknown.is_empty()).then(|| {
            format!(
                "the cached copy of {name} has no {unknown}, and no record of what the Hub has; \
                 run once with the Hub to be sure"
            )
        })
    }
}
