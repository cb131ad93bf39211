//! Resumable, verified downloads into the Hub cache. A file appears there only when it is complete.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail, error};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::repo::{FileMetadata, Repo};
use super::retry::{Attempt, Retry, with_retries};

const BUFFER_BYTES: usize = 1 << 18;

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
        let metadata = self.file_metadata(file)?;
        let root = &self.snapshot.root;
        let blob = root.join("blobs").join(&metadata.etag);
        let link = self.folder().join(file);
        let locks = self
            .settings
            .cache
            .join(".locks")
            .join(root.file_name().unwrap_or_default());
        let lock_path = locks.join(format!("{}.lock", metadata.etag));
        for path in [&blob, &link, &lock_path] {
            create_parent(path)?;
        }
        let lock = File::create(&lock_path).map_err(unwritable(&lock_path))?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock().map_err(unwritable(&lock_path))?;
        }
        if !blob.metadata().is_ok_and(|blob| blob.len() == metadata.len) {
            let partial = blob.with_file_name(format!("{}.incomplete", metadata.etag));
            self.download_blob(file, &metadata, &partial)?;
            fs::rename(&partial, &blob).map_err(unwritable(&blob))?;
        }
        if !link.exists() {
            let target = Path::new(&"../".repeat(2 + file.matches('/').count()))
                .join("blobs")
                .join(&metadata.etag);
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(target, &link)
                .or_else(|_| fs::copy(&blob, &link).map(drop))
                .map_err(unwritable(&link))?;
        }
        self.record_snapshot();
        Ok(link)
    }

    fn download_blob(&self, file: &str, metadata: &FileMetadata, path: &Path) -> Result<()> {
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
        loop {
            let before = size()?;
            if before >= metadata.len {
                break;
            }
            with_retries(
                || match self.append(file, &mut partial, path, size()?, metadata.len) {
                    // Progress resets the count of retries.
                    Err(failure) if failure.retry == Retry::Resume && size()? > before => Ok(()),
                    outcome => outcome,
                },
            )?;
        }
        partial.sync_all().map_err(unwritable(path))?;
        if size()? == metadata.len && matches_etag(path, metadata).map_err(unwritable(path))? {
            return Ok(());
        }
        fs::remove_file(path).map_err(unwritable(path))?;
        if resumed {
            return self.download_blob(file, metadata, path);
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
        // One extra byte reveals a body that is too long.
        let mut body = reply
            .into_body()
            .into_reader()
            .take((len - done).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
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
fn matches_etag(path: &Path, metadata: &FileMetadata) -> io::Result<bool> {
    let FileMetadata {
        len,
        etag,
        is_linked,
    } = metadata;
    if !super::is_hash(etag) {
        return Ok(true);
    }
    let hash = if etag.len() == 64 {
        hex_digest(Sha256::new(), path)?
    } else if *is_linked {
        hex_digest(Sha1::new_with_prefix(format!("blob {len}\0")), path)?
    } else {
        return Ok(true);
    };
    Ok(hash.eq_ignore_ascii_case(etag))
}

fn hex_digest(mut hasher: impl Digest + Write, path: &Path) -> io::Result<String> {
    let mut reader = io::BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    io::copy(&mut reader, &mut hasher)?;
    Ok(hasher
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
}
