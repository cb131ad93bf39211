//! One commit in the Hub cache: its downloaded files, its listing, and the ref that points to it.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{is_hash, is_relative};
use crate::folder::is_in_part_folder;
use crate::tokenizer::default_tokenizer_files;
use crate::{containers, mistral};

pub type FileNames = BTreeSet<String>;

pub struct Snapshot {
    /// The repository's folder.
    pub root: PathBuf,
    pub commit: String,
}

/// Those of a repository's files that describe its model, any of which may change its outputs.
pub fn config_files(listing: &FileNames) -> FileNames {
    let mut needed = default_tokenizer_files(listing);
    if mistral::needs_params(listing) {
        needed.push(mistral::PARAMS.into());
    }
    let mut files = listing.clone();
    files.retain(|name| is_config_file(name) || needed.contains(name));
    files
}

fn is_config_file(name: &str) -> bool {
    const OTHERS: [&str; 5] = [
        "tokenizer.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "modules.json",
    ];
    if name.contains('/') {
        return is_in_part_folder(name) && (name.ends_with(".json") || name.ends_with(".jinja"));
    }
    OTHERS.contains(&name) || (name.contains("config") && name.ends_with(".json"))
}

/// Whether `files` has this file and, for a name such as `model-00001-of-00003.safetensors`, all
/// the other shards.
pub fn has_all_shards(files: &FileNames, name: &str) -> bool {
    fn shard_pattern(name: &str) -> Option<(&str, &str)> {
        let (prefix, suffix) = name.rsplit_once("-of-")?;
        Some((
            prefix.trim_end_matches(|character: char| character.is_ascii_digit()),
            suffix,
        ))
    }
    let pattern = shard_pattern(name);
    let count =
        pattern.and_then(|(_, suffix)| suffix.split(['.', '-']).next()?.parse::<usize>().ok());
    files.contains(name)
        && count.is_none_or(|count| {
            files
                .iter()
                .filter(|file| shard_pattern(file) == pattern)
                .count()
                >= count
        })
}

fn has_weights(files: &FileNames) -> bool {
    files.iter().any(|name| {
        (containers::is_weights(name) || name.ends_with(".gguf")) && has_all_shards(files, name)
    })
}

impl Snapshot {
    /// The snapshot that a revision resolves to offline.
    pub fn of_revision(root: &Path, revision: &str) -> Option<Self> {
        let commit =
            fs::read_to_string(root.join("refs").join(revision)).unwrap_or(revision.into());
        let snapshot = Self {
            root: root.into(),
            commit: commit.trim().into(),
        };
        (is_hash(&snapshot.commit) && snapshot.path().is_dir()).then_some(snapshot)
    }

    pub fn path(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    /// The downloaded files, in subfolders too. A link whose blob is gone does not count.
    pub fn files(&self) -> FileNames {
        let mut files = FileNames::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let Ok(entries) = self.path().join(&folder).read_dir() else {
                continue;
            };
            for entry in entries.flatten() {
                let name = format!("{folder}{}", entry.file_name().display());
                if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                    folders.push(name + "/");
                } else if entry.path().exists() {
                    files.insert(name);
                }
            }
        }
        files
    }

    /// All of the commit's files, if tokenmill or huggingface_hub has saved a listing.
    pub fn listing(&self) -> Option<FileNames> {
        ["listings", "trees"].into_iter().find_map(|folder| {
            let saved: Value =
                serde_json::from_slice(&fs::read(self.listing_path(folder)).ok()?).ok()?;
            let files = saved["files"]
                .as_object()
                .filter(|_| saved["format_version"] == 1)?;
            Some(
                files
                    .keys()
                    .filter(|name| is_relative(name))
                    .cloned()
                    .collect(),
            )
        })
    }

    /// Writes to `listings`, because an entry in huggingface_hub's `trees` needs every file's hash.
    pub fn save_listing(&self, names: &FileNames) {
        let path = self.listing_path("listings");
        if !path.exists() {
            let files = Value::from_iter(names.iter().map(|name| (name.clone(), json!({}))));
            self.replace(
                &path,
                &json!({"format_version": 1, "files": files}).to_string(),
            );
        }
    }

    fn listing_path(&self, folder: &str) -> PathBuf {
        self.root.join(folder).join(format!("{}.json", self.commit))
    }

    pub fn is_marked_absent(&self, name: &str) -> bool {
        self.marker(name).is_file()
    }

    /// Tells the cache's other clients that the commit has no such file.
    pub fn mark_absent(&self, name: &str) {
        if is_relative(name) && self.path().is_dir() && !self.is_marked_absent(name) {
            self.replace(&self.marker(name), "");
        }
    }

    fn marker(&self, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(&self.commit).join(name)
    }

    /// Points the revision's ref at this commit, unless that would lose a cached model.
    ///
    /// Until it `is_complete`, this snapshot must have every file of the older one. A tokenizer's
    /// or an adapter's repository is never marked complete.
    pub fn update_ref(&self, revision: &str, is_complete: bool) {
        if let Some(older) = Self::of_revision(&self.root, revision) {
            if older.commit == self.commit {
                return;
            }
            let older = older.files();
            let newer = self.files();
            let loses_nothing = if has_weights(&older) {
                is_complete && has_weights(&newer)
            } else {
                is_complete || newer.is_superset(&older)
            };
            if !loses_nothing {
                return;
            }
        }
        if revision != self.commit {
            self.replace(&self.root.join("refs").join(revision), &self.commit);
        }
    }

    /// Errors are ignored, since a read-only cache still works.
    fn replace(&self, path: &Path, text: &str) {
        self.write_atomically(path, text).ok();
    }

    fn write_atomically(&self, path: &Path, text: &str) -> io::Result<()> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        // Users may share a cache, so the umask decides who can read the file.
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.root)?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        Ok(())
    }
}
