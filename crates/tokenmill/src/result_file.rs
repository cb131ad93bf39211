use std::path::{Path, PathBuf};

use serde_json::Value;

/// A file for a long job's figures, if one was asked for. It is tried before the job, so that no work is lost.
pub struct ResultFile(Option<PathBuf>);

fn unwritable(path: &Path, cause: std::io::Error) -> String {
    format!("cannot write {}: {cause}", path.display())
}

impl ResultFile {
    pub fn new(path: Option<PathBuf>) -> Result<Self, String> {
        if let Some(path) = &path {
            let existed = path.exists();
            std::fs::File::options().create(true).append(true).open(path).map_err(|cause| unwritable(path, cause))?;
            existed.then_some(()).or_else(|| std::fs::remove_file(path).ok());
        }
        Ok(Self(path))
    }

    pub fn write(&self, json: &Value) -> Result<(), String> {
        self.0
            .iter()
            .try_for_each(|path| std::fs::write(path, format!("{json:#}\n")).map_err(|cause| unwritable(path, cause)))
    }
}
