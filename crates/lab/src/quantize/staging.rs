//! A folder that appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail, error};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// A hidden folder beside the output. It is removed when this is dropped, or by the next run if this one is killed.
pub struct Staging {
    output: PathBuf,
    work: PathBuf,
    force: bool,
    _lock: File,
}

impl Staging {
    pub fn new(output: &Path, force: bool, source: &str) -> Result<Self> {
        let (shown, failed) = (output.display(), |cause| unwritable(output, cause));
        let output = output.canonicalize().or_else(|_| std::path::absolute(output)).map_err(failed)?;
        if Path::new(source).canonicalize().is_ok_and(|source| source.starts_with(&output)) {
            bail!("output-exists", "--output {shown} holds the model that is being quantized; choose another folder");
        }
        let (Some(parent), Some(name)) = (output.parent(), output.file_name()) else {
            bail!("bad-flag", "--output {shown} does not name a folder; choose another");
        };
        may_replace(&output, force)?;
        let work = parent.join(format!(".{}.partial", name.display()));
        let lock = fs::create_dir_all(&work).and_then(|()| File::create(work.join("lock"))).map_err(failed)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            bail!("output-busy", "another process is writing {shown}; wait for it, or choose another --output");
        }
        let staging = Self { output, work, force, _lock: lock };
        fs::remove_dir_all(staging.folder()).ok();
        fs::create_dir(staging.folder()).map_err(failed)?;
        Ok(staging)
    }

    pub fn folder(&self) -> PathBuf {
        self.work.join("model")
    }

    pub fn publish(self) -> Result<()> {
        let (folder, output) = (self.folder(), &self.output);
        let sync = |path: &Path| File::open(path)?.sync_all();
        may_replace(output, self.force)?;
        let publish = || {
            fs::read_dir(&folder)?.try_for_each(|entry| sync(&entry?.path()))?;
            sync(&folder)?;
            // A plain rename takes the place of nothing but an empty folder.
            match fs::rename(&folder, output) {
                Err(_) if self.force && output.exists() => self.exchange(),
                outcome => outcome,
            }
        };
        publish().map_err(|cause| unwritable(output, cause))
    }

    fn exchange(&self) -> std::io::Result<()> {
        let (folder, output) = (self.folder(), &self.output);
        renameat_with(CWD, &folder, CWD, output, RenameFlags::EXCHANGE).or_else(|_| {
            // Where the file system cannot swap, a kill between these leaves the old model beside its place.
            let old = self.work.with_extension("old");
            fs::rename(output, &old)?;
            fs::rename(&folder, output).inspect_err(|_| drop(fs::rename(&old, output)))?;
            fs::remove_dir_all(old)
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.work).ok();
    }
}

fn may_replace(output: &Path, force: bool) -> Result<()> {
    let shown = output.display();
    let is_weights = |name: &str| name.ends_with(".safetensors") || name.ends_with(".bin");
    let entries: Vec<_> = match fs::read_dir(output) {
        Ok(entries) => entries.flatten().collect(),
        Err(_) if !output.exists() => Vec::new(),
        Err(cause) => {
            bail!("output-exists", "--output {shown} is not a folder that can be read ({cause}); choose another")
        }
    };
    let is_model = output.join("config.json").exists()
        && entries.iter().any(|entry| is_weights(&entry.file_name().to_string_lossy()))
        && entries.iter().all(|entry| !entry.path().is_dir());
    match (entries.is_empty(), is_model, force) {
        (true, ..) | (_, true, true) => Ok(()),
        (_, true, false) => bail!(
            "output-exists",
            "{shown} already holds a model; pass --force to replace it, or choose another --output"
        ),
        (_, false, _) => bail!(
            "output-exists",
            "{shown} holds more than a model's files, so not even --force replaces it; choose another --output"
        ),
    }
}

fn unwritable(path: &Path, cause: std::io::Error) -> Error {
    error!("unwritable-output", "cannot write {} ({cause}); choose another --output", path.display())
}
