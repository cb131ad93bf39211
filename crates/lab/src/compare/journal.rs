//! The results so far, on disk after every step, so that an interrupted comparison goes on where it stopped.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail, error};
use serde_json::{Value, json};

const FILE: &str = "journal.json";
const FORMAT_VERSION: u64 = 1;

/// Each step's result, under a hash of all that shaped it.
pub struct Journal {
    folder: PathBuf,
    contents: Value,
    _lock: File,
}

impl Journal {
    pub fn open(folder: &Path) -> Result<Self> {
        let (shown, path) = (folder.display(), folder.join(FILE));
        let lock =
            fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(|cause| unwritable(folder, cause))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            bail!("output-busy", "another comparison is running in {shown}; wait for it, or choose another --output");
        }
        if !path.exists()
            && fs::read_dir(folder).is_ok_and(|mut entries| {
                entries.any(|entry| entry.is_ok_and(|entry| !entry.file_name().to_string_lossy().starts_with('.')))
            })
        {
            bail!(
                "output-exists",
                "{shown} holds files that no comparison wrote; choose a new or empty folder with --output"
            );
        }
        let old =
            fs::read(&path).ok().and_then(|bytes| checkpoint::decode_text(FILE, bytes).ok()?.parse::<Value>().ok());
        let old = old.filter(|old| old["steps"].is_object());
        if old.as_ref().is_some_and(|old| old["format_version"] != FORMAT_VERSION) {
            bail!("bad-file", "{} is from a newer tokenmill; use that, or choose another --output", path.display());
        }
        if old.is_none() && path.exists() {
            tracing::warn!("{} cannot be read, so everything is measured again", path.display());
        }
        let contents = old.unwrap_or(json!({"format_version": FORMAT_VERSION, "steps": {}}));
        let journal = Self { folder: folder.into(), contents, _lock: lock };
        journal.write(FILE, &journal.contents.to_string())?;
        Ok(journal)
    }

    pub fn get(&self, inputs: &str) -> Option<&Value> {
        self.contents["steps"].get(blake3::hash(inputs.as_bytes()).to_hex().as_str())
    }

    pub fn set(&mut self, inputs: &str, result: Value) -> Result<()> {
        self.contents["steps"][blake3::hash(inputs.as_bytes()).to_hex().as_str()] = result;
        self.write(FILE, &self.contents.to_string())
    }

    /// The step's earlier result, or else a new one, which is kept.
    pub fn step(&mut self, label: &str, inputs: &str, run: impl FnOnce() -> Result<Value>) -> Result<Value> {
        if let Some(result) = self.get(inputs) {
            tracing::info!("{label}: kept from the last run");
            return Ok(result.clone());
        }
        let result = run()?;
        self.set(inputs, result.clone()).map(|()| result)
    }

    /// Replaces a file in the folder, whole or not at all.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let (path, draft) = (self.folder.join(name), self.folder.join(".draft"));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().map_err(|cause| unwritable(&path, cause))
    }
}

fn unwritable(path: &Path, cause: std::io::Error) -> Error {
    error!(
        "unwritable-output",
        "cannot write {} ({cause}); free some space, or choose another --output",
        path.display()
    )
}
