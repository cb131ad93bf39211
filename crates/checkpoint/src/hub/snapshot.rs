//! One commit in the cache: which files are here, which exist on the Hub, and whether a revision
//! means it.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{is_hash, is_relative};
use crate::containers;
use crate::folder::is_in_part_folder;

pub type Names = BTreeSet<String>;

pub struct Snapshot {
    /// The repository's folder.
    pub root: PathBuf,
    pub commit: String,
}

/// Whether it is one of the small files that describe a model, any of which may change its answers.
pub fn is_setting(name: &str) -> bool {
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

/// Whether `files` has this one, and all its fellows if it is named as in
/// `model-00001-of-00003.safetensors`.
pub fn has_all_shards(files: &Names, name: &str) -> bool {
    fn family(name: &str) -> Option<(&str, &str)> {
        let (start, end) = name.rsplit_once("-of-")?;
        Some((
            start.trim_end_matches(|letter: char| letter.is_ascii_digit()),
            end,
        ))
    }
    let own = family(name);
    let count = own.and_then(|(_, end)| end.split(['.', '-']).next()?.parse::<usize>().ok());
    files.contains(name)
        && count
            .is_none_or(|count| files.iter().filter(|file| family(file) == own).count() >= count)
}

fn has_weights(files: &Names) -> bool {
    files.iter().any(|name| {
        (containers::is_weights(name) || name.ends_with(".gguf")) && has_all_shards(files, name)
    })
}

impl Snapshot {
    /// The one that a revision means offline.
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

    /// Those that are here, in subfolders too. A link whose blob is gone does not count.
    pub fn files(&self) -> Names {
        let mut files = Names::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in self
                .path()
                .join(&folder)
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
            {
                let name = format!("{folder}{}", entry.file_name().display());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else if entry.path().exists() {
                    files.insert(name);
                }
            }
        }
        files
    }

    /// All of the commit's files, if we or huggingface_hub have noted them.
    pub fn listing(&self) -> Option<Names> {
        ["listings", "trees"].into_iter().find_map(|folder| {
            let noted: Value =
                serde_json::from_slice(&fs::read(self.listing_path(folder)).ok()?).ok()?;
            let files = noted["files"]
                .as_object()
                .filter(|_| noted["format_version"] == 1)?;
            Some(
                files
                    .keys()
                    .filter(|name| is_relative(name))
                    .cloned()
                    .collect(),
            )
        })
    }

    /// huggingface_hub's `trees` must hold each file's hash, which we do not have, so ours are kept
    /// apart.
    pub fn note_listing(&self, names: &Names) {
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

    /// Makes the revision mean this commit offline, unless that would lose a model that is cached.
    /// Before `is_complete`, which a tokenizer's or an adapter's repository never is, it must have
    /// each file that the older one has.
    pub fn become_revision(&self, revision: &str, is_complete: bool) {
        if let Some(older) = Self::of_revision(&self.root, revision) {
            if older.commit == self.commit {
                return;
            }
            let older = older.files();
            let own = self.files();
            let loses_nothing = match has_weights(&older) {
                true => is_complete && has_weights(&own),
                false => is_complete || own.is_superset(&older),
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
