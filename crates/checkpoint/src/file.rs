//! Reads ranges of a weight file, on disk or on the Hub.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use ops::{Result, bail, error};

use crate::hub::Repo;

/// A weight file. One that is still on the Hub is read by range requests until it is fetched.
pub struct File {
    pub name: String,
    pub len: u64,
    local: OnceLock<std::fs::File>,
    remote: Option<Arc<Repo>>,
}

impl File {
    pub fn local(name: &str, path: &Path) -> Result<Self> {
        let (file, len) = open(path)?;
        let file = Self {
            name: name.into(),
            len,
            local: file.into(),
            remote: None,
        };
        if len < 1024
            && file
                .read(0, len as usize)?
                .starts_with(b"version https://git-lfs")
        {
            bail!(
                "lfs-pointer",
                "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                path.display()
            );
        }
        Ok(file)
    }

    pub fn remote(name: &str, len: u64, repo: Arc<Repo>) -> Self {
        Self {
            name: name.into(),
            len,
            local: OnceLock::new(),
            remote: Some(repo),
        }
    }

    pub fn fetch(&self) -> Result<()> {
        if let Some(repo) = &self.remote
            && self.local.get().is_none()
        {
            let (file, _) = open(&repo.download(&self.name)?)?;
            self.local.get_or_init(|| file);
        }
        Ok(())
    }

    /// Changes whenever the file's content may have. ctime catches a write that restores mtime.
    pub fn identity(&self) -> Option<String> {
        let file = self.local.get()?.metadata().ok()?;
        let times = [
            file.mtime(),
            file.mtime_nsec(),
            file.ctime(),
            file.ctime_nsec(),
        ];
        Some(format!(
            "{:?} {} {} {} {times:?}",
            self.name,
            file.len(),
            file.dev(),
            file.ino()
        ))
    }

    /// Fails unless the file reaches `end`.
    pub fn expect_len(&self, end: u64) -> Result<()> {
        if end > self.len {
            bail!(
                "truncated-file",
                "{} is cut short: it has {} bytes of at least {end}; download it again",
                self.name,
                self.len
            );
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.expect_len(offset.saturating_add(len as u64))?;
        if let Some(repo) = &self.remote
            && self.local.get().is_none()
        {
            return repo.read_range(&self.name, offset, len);
        }
        let mut bytes = vec![0; len];
        if let Some(file) = self.local.get() {
            file.read_exact_at(&mut bytes, offset)
                .map_err(|cause| error!("unreadable-file", "cannot read {}: {cause}", self.name))?;
        }
        Ok(bytes)
    }
}

fn open(path: &Path) -> Result<(std::fs::File, u64)> {
    let unreadable = |cause: std::io::Error| match std::fs::read_link(path) {
        Ok(target) if !path.exists() => {
            error!(
                "missing-file",
                "{} links to {}, which is missing; copy the folder with `cp -rL`",
                path.display(),
                target.display()
            )
        }
        _ => error!("unreadable-file", "cannot read {}: {cause}", path.display()),
    };
    let metadata = path.metadata().map_err(unreadable)?;
    // Opening a pipe would hang.
    if !metadata.is_file() {
        bail!(
            "unreadable-file",
            "{} is not a regular file",
            path.display()
        );
    }
    Ok((
        std::fs::File::open(path).map_err(unreadable)?,
        metadata.len(),
    ))
}
