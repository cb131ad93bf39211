//! The results so far, on disk after every step, so that an interrupted comparison goes on where it
//! stopped.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use ops::{Result, bail};
use output::{Inputs, Kind, OutputFile};
use serde_json::{Value, json};

const FILE: &str = "journal.json";
const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

const JOURNAL: Kind = Kind {
    name: "the journal of a comparison",
    recognizes,
};

/// Each step's result, under a hash of all that shaped it.
pub struct Journal {
    path: PathBuf,
    contents: Value,
    _lock: File,
}

fn parse(bytes: Vec<u8>) -> Option<Value> {
    let contents: Value = checkpoint::decode_text(FILE, bytes).ok()?.parse().ok()?;
    (contents["steps"].is_object() && contents["format_version"].is_u64()).then_some(contents)
}

/// One that is damaged is known by its start.
fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let head = format!(r#"{{"format_version":{FORMAT_VERSION},"steps":{{"#);
    Ok(bytes.starts_with(head.as_bytes()) || parse(bytes).is_some())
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
        let contents = match fs::read(&path).ok().and_then(parse) {
            Some(old) if old["format_version"] == FORMAT_VERSION => old,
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
                let empty = json!({"format_version": FORMAT_VERSION, "steps": {}});
                file.write(empty.to_string().as_bytes())?;
                empty
            }
        };
        Ok(Self {
            path,
            contents,
            _lock: lock,
        })
    }

    pub fn get(&self, inputs: &str) -> Option<&Value> {
        self.contents["steps"].get(blake3::hash(inputs.as_bytes()).to_hex().as_str())
    }

    pub fn set(&mut self, inputs: &str, result: Value) -> Result<()> {
        self.contents["steps"][blake3::hash(inputs.as_bytes()).to_hex().as_str()] = result;
        OutputFile::claim(&self.path, JOURNAL, &Inputs::default())?
            .write(self.contents.to_string().as_bytes())
    }

    /// The step's earlier result, or else a new one, which is kept.
    pub fn step(
        &mut self,
        label: &str,
        inputs: &str,
        run: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        if let Some(result) = self.get(inputs) {
            tracing::info!("{label}: kept from the last run");
            return Ok(result.clone());
        }
        let result = run()?;
        self.set(inputs, result.clone()).map(|()| result)
    }
}
