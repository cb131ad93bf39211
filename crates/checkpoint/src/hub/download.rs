//! Downloads that resume, are verified, and appear in the cache whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail, error};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::repo::{Description, Repo};
use super::retry::{Attempt, Failure, Retry, retrying};

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        error!(
            "unwritable-cache",
            "cannot write {} ({cause}); free some space, or set HF_HOME",
            path.display()
        )
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .map_err(unwritable(path))
}

impl Repo {
    pub fn download(&self, file: &str) -> Result<PathBuf> {
        let description = self.describe(file)?;
        let root = &self.snapshot.root;
        let blob = root.join("blobs").join(&description.etag);
        let link = self.folder().join(file);
        let locks = self
            .settings
            .cache
            .join(".locks")
            .join(root.file_name().unwrap_or_default());
        let lock_path = locks.join(format!("{}.lock", description.etag));
        [&blob, &link, &lock_path]
            .into_iter()
            .try_for_each(|path| create_parent(path))?;
        let lock = File::create(&lock_path).map_err(unwritable(&lock_path))?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock().map_err(unwritable(&lock_path))?;
        }
        if !blob
            .metadata()
            .is_ok_and(|blob| blob.len() == description.len)
        {
            let partial = blob.with_file_name(format!("{}.incomplete", description.etag));
            self.complete(file, &description, &partial)?;
            fs::rename(&partial, &blob).map_err(unwritable(&blob))?;
        }
        if !link.exists() {
            let target = Path::new(&"../".repeat(2 + file.matches('/').count()))
                .join("blobs")
                .join(&description.etag);
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(target, &link)
                .or_else(|_| fs::copy(&blob, &link).map(drop))
                .map_err(unwritable(&link))?;
        }
        self.note_snapshot();
        Ok(link)
    }

    fn complete(&self, file: &str, description: &Description, path: &Path) -> Result<()> {
        let mut partial = File::options()
            .create(true)
            .append(true)
            .open(path)
            .map_err(unwritable(path))?;
        let size = || {
            path.metadata()
                .map(|metadata| metadata.len())
                .map_err(unwritable(path))
        };
        let resumed = size()? > 0;
        while let Some(before) = Some(size()?).filter(|&size| size < description.len) {
            retrying(
                || match self.append(file, &mut partial, path, size()?, description.len) {
                    // Only tries in a row that bring no new byte count.
                    Err(Failure {
                        retry: Retry::Resume,
                        ..
                    }) if size()? > before => Ok(()),
                    outcome => outcome,
                },
            )?;
        }
        partial.sync_all().map_err(unwritable(path))?;
        if size()? == description.len && has_hash(path, description).map_err(unwritable(path))? {
            return Ok(());
        }
        fs::remove_file(path).map_err(unwritable(path))?;
        if resumed {
            return self.complete(file, description, path);
        }
        bail!(
            "corrupt-download",
            "{file} of {} arrived damaged and was discarded; run the command again",
            self.name
        )
    }

    fn append(
        &self,
        file: &str,
        partial: &mut File,
        path: &Path,
        size: u64,
        len: u64,
    ) -> Attempt<()> {
        let (reply, mut done) = self.get(file, size, None)?;
        partial.set_len(done).map_err(unwritable(path))?;
        // One byte more shows a body that is too long.
        let mut body = reply
            .into_body()
            .into_reader()
            .take((len - done).saturating_add(1));
        let mut buffer = vec![0; 1 << 18];
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) | Err(_) if done >= len => return Ok(()),
                Ok(0) => {
                    return Err(self
                        .client
                        .unreachable(format!("{file} ends early"), Retry::Resume));
                }
                Err(cause) => return Err(self.client.unreachable(cause, Retry::Resume)),
                Ok(count) => count,
            };
            partial
                .write_all(&buffer[..count])
                .map_err(unwritable(path))?;
            done += count as u64;
            if let Some(progress) = &self.settings.progress {
                progress(file, done, len);
            }
        }
    }
}

/// A large file's ETag is its SHA-256, and a small one's is Git's hash of it. A mirror's may be
/// anything.
fn has_hash(
    path: &Path,
    Description {
        len,
        etag,
        is_linked,
    }: &Description,
) -> io::Result<bool> {
    fn digest(mut hasher: impl Digest + Write, path: &Path) -> io::Result<String> {
        io::copy(
            &mut io::BufReader::with_capacity(1 << 18, File::open(path)?),
            &mut hasher,
        )?;
        Ok(hasher
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect())
    }
    let hash = match etag.len() {
        _ if !super::is_hash(etag) => return Ok(true),
        64 => digest(Sha256::new(), path)?,
        _ if *is_linked => digest(Sha1::new_with_prefix(format!("blob {len}\0")), path)?,
        _ => return Ok(true),
    };
    Ok(hash.eq_ignore_ascii_case(etag))
}
