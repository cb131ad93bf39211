//! The journal: each step's result is saved as soon as it is known, so that an interrupted
//! comparison can resume.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use ops::{Result, bail};
use output::{Inputs, Kind, OutputFile};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const FILE: &str = "journal.json";
const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

const JOURNAL: Kind = Kind {
    name: "the journal of a comparison",
    recognizes,
};

pub struct Journal {
    path: PathBuf,
    contents: JournalFile,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct JournalFile {
    format_version: u64,
    /// Each step's result, under the hash of its key.
    steps: Map<String, Value>,
    /// Keys that this version does not know, which it preserves.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl JournalFile {
    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let text = checkpoint::decode_text(FILE, bytes).ok()?;
        serde_json::from_str(&text).ok()
    }

    fn write_to(&self, file: OutputFile) -> Result<()> {
        file.write(json!(self).to_string().as_bytes())
    }
}

/// A damaged journal is recognized by its first bytes.
fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let head = format!(r#"{{"format_version":{FORMAT_VERSION},"steps":{{"#);
    Ok(bytes.starts_with(head.as_bytes()) || JournalFile::parse(bytes).is_some())
}

fn hash_key(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_hex().to_string()
}

impl Journal {
    pub fn open(folder: &Path, inputs: &Inputs) -> Result<Self> {
        let path = folder.join(FILE);
        let lock = output::lock_folder(folder)?;
        if !path.exists() && !output::visible_names(folder)?.is_empty() {
            bail!(
                "output-exists",
                "{} holds files that no comparison wrote; choose a new or empty folder with \
                 --output",
                folder.display()
            );
        }
        let file = OutputFile::claim(&path, JOURNAL, inputs)?;
        let contents = match fs::read(&path).ok().and_then(JournalFile::parse) {
            Some(old) if old.format_version == FORMAT_VERSION => old,
            Some(_) => {
                bail!(
                    "bad-file",
                    "{} is from a newer tokenmill; use that, or choose another --output",
                    path.display()
                )
            }
            None => {
                if path.exists() {
                    tracing::warn!(
                        "{} cannot be read, so everything is measured again",
                        path.display()
                    );
                }
                let empty = JournalFile {
                    format_version: FORMAT_VERSION,
                    steps: Map::new(),
                    unknown: Map::new(),
                };
                empty.write_to(file)?;
                empty
            }
        };
        Ok(Self {
            path,
            contents,
            _lock: lock,
        })
    }

    /// A damaged entry counts as missing.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.contents.steps.get(&hash_key(key))?).ok()
    }

    pub fn insert(&mut self, key: &str, result: &impl Serialize) -> Result<()> {
        self.contents.steps.insert(hash_key(key), json!(result));
        let file = OutputFile::claim(&self.path, JOURNAL, &Inputs::default())?;
        self.contents.write_to(file)
    }

    /// Returns the saved result of a step, or else runs the step and saves its result.
    pub fn get_or_run<T: Serialize + DeserializeOwned>(
        &mut self,
        label: &str,
        key: &str,
        run: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(result) = self.get(key) {
            tracing::info!("{label}: kept from the last run");
            return Ok(result);
        }
        let result = run()?;
        self.insert(key, &result)?;
        Ok(result)
    }
}
