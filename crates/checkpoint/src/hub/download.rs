//! Downloads that resume, are verified, and appear in the cache whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ops::{Error, Result, bail, error};
use sha2::{Digest, Sha256};

use super::{Description, Repo};

/// Tries in a row that may bring no new byte.
const ATTEMPTS: u32 = 4;

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        error!("unwritable-cache", "cannot write {} ({cause}); free some space, or set HF_HOME", path.display())
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unwritable(path))
}

impl Repo {
    pub fn download(&self, file: &str) -> Result<PathBuf> {
        let description = self.describe(file)?;
        let (blob, link) = (self.root.join("blobs").join(&description.etag), self.snapshot().join(file));
        let locks = self.settings.cache.join(".locks").join(self.root.file_name().unwrap_or_default());
        let lock_path = locks.join(format!("{}.lock", description.etag));
        [&blob, &link, &lock_path].into_iter().try_for_each(|path| create_parent(path))?;
        let lock = File::create(&lock_path).map_err(unwritable(&lock_path))?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock().map_err(unwritable(&lock_path))?;
        }
        if !blob.exists() {
            let partial = blob.with_file_name(format!("{}.incomplete", description.etag));
            self.complete(file, &description, &partial)?;
            fs::rename(&partial, &blob).map_err(unwritable(&blob))?;
        }
        if !link.exists() {
            let target = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs").join(&description.etag);
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(target, &link)
                .or_else(|_| fs::copy(&blob, &link).map(drop))
                .map_err(unwritable(&link))?;
        }
        if !self.reference().exists() {
            self.remember_revision();
        }
        Ok(link)
    }

    fn reference(&self) -> PathBuf {
        self.root.join("refs").join(&self.settings.revision)
    }

    /// Makes this the commit that the revision means offline. A cache that cannot be written still serves.
    pub fn remember_revision(&self) {
        let reference = self.reference();
        if self.settings.revision != self.commit && !fs::read(&reference).is_ok_and(|old| old == self.commit.as_bytes())
        {
            let draft = self.root.join(format!(".ref-{}", std::process::id()));
            create_parent(&reference).ok();
            fs::write(&draft, &self.commit).and_then(|()| fs::rename(&draft, &reference)).ok();
        }
    }

    fn complete(&self, file: &str, description: &Description, path: &Path) -> Result<()> {
        let mut partial = File::options().create(true).append(true).open(path).map_err(unwritable(path))?;
        let size = |partial: &File| partial.metadata().map(|metadata| metadata.len()).map_err(unwritable(path));
        let resumed = size(&partial)? > 0;
        let mut failures = 0;
        while let Some(before) = Some(size(&partial)?).filter(|&size| size < description.len) {
            match self.append(file, &mut partial, path, before, description.len) {
                Err(error) if error.code != "hub-unreachable" => return Err(error),
                _ if size(&partial)? > before => failures = 0,
                outcome if failures + 1 == ATTEMPTS => {
                    return outcome.and(Err(self.unreachable(format!("{file} ends early"))));
                }
                _ => {
                    failures += 1;
                    std::thread::sleep(Duration::from_millis(100 << failures));
                }
            }
        }
        partial.sync_all().map_err(unwritable(path))?;
        if size(&partial)? == description.len && has_hash(path, &description.etag).map_err(unwritable(path))? {
            return Ok(());
        }
        fs::remove_file(path).map_err(unwritable(path))?;
        if resumed {
            return self.complete(file, description, path);
        }
        bail!("corrupt-download", "{file} of {} arrived damaged and was discarded; run the command again", self.name)
    }

    fn append(&self, file: &str, partial: &mut File, path: &Path, mut done: u64, len: u64) -> Result<()> {
        let request = self.signed(self.agent.get(self.url(file)));
        let reply =
            self.accept(if done > 0 { request.header("Range", format!("bytes={done}-")) } else { request }.call())?;
        if reply.status() != 206 {
            partial.set_len(0).map_err(unwritable(path))?;
            done = 0;
        }
        let (mut body, mut buffer) = (reply.into_body().into_reader().take(len - done), vec![0; 1 << 18]);
        loop {
            let count = body.read(&mut buffer).map_err(|cause| self.unreachable(cause))?;
            if count == 0 {
                return Ok(());
            }
            partial.write_all(&buffer[..count]).map_err(unwritable(path))?;
            done += count as u64;
            if let Some(progress) = &self.settings.progress {
                progress(file, done, len);
            }
        }
    }
}

/// A large file's ETag is its SHA-256. Others have only their length to go by.
fn has_hash(path: &Path, etag: &str) -> io::Result<bool> {
    if etag.len() != 64 {
        return Ok(true);
    }
    let mut hasher = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 18, File::open(path)?), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()) == etag)
}
