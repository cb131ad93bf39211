//! Keeps a command from overwriting its own inputs.

use std::path::{Path, PathBuf};

use ops::{Result, bail};

use crate::system::is_same_file;

/// The files that a command reads. They are compared by inode, so no link or mount hides one.
#[derive(Clone, Debug, Default)]
pub struct Inputs(Vec<PathBuf>);

impl Inputs {
    pub fn with(mut self, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        self.0.extend(paths);
        self
    }

    /// Fails if `output` is one of them. A terminal or a socket may be both read and written.
    pub fn protect(&self, output: &Path) -> Result<()> {
        let Some(written) = output.metadata().ok().filter(|written| written.is_file()) else {
            return Ok(());
        };
        for input in &self.0 {
            if input
                .metadata()
                .is_ok_and(|read| is_same_file(&read, &written))
            {
                bail!(
                    "output-exists",
                    "{} is the input {}; choose another output",
                    output.display(),
                    input.display()
                );
            }
        }
        Ok(())
    }
}
