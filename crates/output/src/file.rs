//! An output file. Results go to a draft beside it, which is then renamed over it.
//!
//! The draft is not a `tempfile`: it has a fixed name and survives a crash, so that a run can
//! resume.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail};

use crate::system::{self, is_same_file};
use crate::{Inputs, Start, Writer, unwritable};

/// A disk without this much free space counts as full.
const MIN_FREE_BYTES: u64 = 4096;

/// A type of result. A file is replaced only if it is empty, or holds a result of the same type.
#[derive(Clone, Copy)]
pub struct Kind {
    /// As in "holds something other than …".
    pub name: &'static str,
    pub recognizes: fn(&mut dyn BufRead) -> io::Result<bool>,
}

/// An exclusive claim on an output path.
pub struct OutputFile {
    /// As the user gave it.
    pub(crate) name: PathBuf,
    pub(crate) destination: Destination,
}

pub(crate) enum Destination {
    /// A pipe, a terminal or standard output, which is neither locked nor replaced.
    Stream(File),
    Disk(DiskFile),
}

pub(crate) struct DiskFile {
    /// With symbolic links resolved, so that renaming does not replace them.
    pub path: PathBuf,
    kind: Kind,
    /// The existing file, locked.
    pub target: Option<File>,
    /// Its lock also claims the path while no file is there.
    pub draft: File,
    /// Absent if the folder cannot be written, as around a file that is mounted into a container.
    draft_path: Option<PathBuf>,
}

impl OutputFile {
    /// Fails if the path is an input, holds anything else than `kind`, is being written, or cannot
    /// be. It erases nothing.
    pub fn claim(path: &Path, kind: Kind, inputs: &Inputs) -> Result<Self> {
        inputs.protect(path)?;
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(Metadata::is_dir) || path.to_string_lossy().ends_with('/')
        {
            bail!(
                "output-exists",
                "{} is a folder; name a file in it",
                path.display()
            );
        }
        if existing
            .as_ref()
            .is_some_and(|existing| existing.file_type().is_block_device())
        {
            bail!("output-exists", "{} is a disk; name a file", path.display());
        }
        let destination = match existing.and_then(|existing| open_stream(path, &existing)) {
            Some(stream) => Destination::Stream(stream.map_err(|cause| unwritable(path, cause))?),
            None => Destination::Disk(DiskFile::claim(path, kind)?),
        };
        Ok(Self {
            name: path.into(),
            destination,
        })
    }

    /// The existing file's contents.
    pub fn earlier(&self) -> Option<impl BufRead> {
        match &self.destination {
            Destination::Stream(_) => None,
            Destination::Disk(disk) => read(disk.target.as_ref()?),
        }
    }

    /// The draft that an interrupted run left.
    pub fn unfinished(&self) -> Option<impl BufRead> {
        match &self.destination {
            Destination::Stream(_) => None,
            Destination::Disk(disk) => read(&disk.draft),
        }
    }

    /// Replaces the file atomically.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        let mut writer = Writer::new(self, Start::Draft(0))?;
        writer.append(bytes)?;
        writer.finish()
    }
}

/// Returns `None` for an empty file.
fn read(mut file: &File) -> Option<BufReader<&File>> {
    file.rewind().ok()?;
    (file.metadata().ok()?.len() > 0).then(|| BufReader::new(file))
}

/// Returns `None` for a regular file, unless it is a descriptor that the shell has redirected.
fn open_stream(path: &Path, existing: &Metadata) -> Option<io::Result<File>> {
    for standard in [io::stdout().as_fd(), io::stderr().as_fd()] {
        if let Ok(file) = standard.try_clone_to_owned().map(File::from)
            && file
                .metadata()
                .is_ok_and(|open| is_same_file(&open, existing))
        {
            return Some(Ok(file));
        }
    }
    let is_descriptor = path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
    if existing.is_file() && !is_descriptor {
        return None;
    }
    Some(File::options().append(true).open(path))
}

impl DiskFile {
    fn claim(name: &Path, kind: Kind) -> Result<Self> {
        let failed = |cause| unwritable(name, cause);
        let path = system::follow_links(name).map_err(failed)?;
        let sibling = system::hidden_sibling(&path, "tokenmill-partial");
        let (draft, draft_path) = match system::open_locked(&sibling) {
            Ok(draft) => (draft, Some(sibling)),
            Err(cause) if is_permission_error(&cause) && path.exists() => {
                (tempfile::tempfile().map_err(failed)?, None)
            }
            Err(cause) => return Err(failed(cause)),
        };
        let mut disk = Self {
            path,
            kind,
            target: None,
            draft,
            draft_path,
        };
        disk.open_target(name)?;
        system::reserve(&disk.draft, MIN_FREE_BYTES).map_err(failed)?;
        if let Some(target) = &disk.target {
            // A mounted file lies on another disk than its draft.
            system::reserve(target, 1).map_err(failed)?;
        }
        Ok(disk)
    }

    /// Locks the existing file, checks that it may be replaced, and copies its permissions to the
    /// draft.
    fn open_target(&mut self, name: &Path) -> Result<()> {
        let failed = |cause| unwritable(name, cause);
        self.target = None;
        let target = match File::options().read(true).write(true).open(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened.map_err(failed)?,
        };
        system::lock(&target).map_err(failed)?;
        let mut contents = BufReader::new(&target);
        if !contents.fill_buf().map_err(failed)?.is_empty()
            && !(self.kind.recognizes)(&mut contents).map_err(failed)?
        {
            bail!(
                "output-exists",
                "{} holds something other than {}, so it is not replaced; move it away, or choose \
                 another output",
                name.display(),
                self.kind.name
            );
        }
        system::copy_permissions(&target, &self.draft).map_err(failed)?;
        self.target = Some(target);
        Ok(())
    }

    /// Puts the draft in the file's place. If that fails, the draft stays.
    pub fn publish(&mut self, name: &Path) -> Result<()> {
        // The work may have taken hours, so the file at the path may have changed.
        let outcome = self
            .open_target(name)
            .and_then(|()| self.replace().map_err(|cause| unwritable(name, cause)));
        match (outcome, &self.draft_path) {
            (Err(cause), Some(draft)) => Err(Error {
                message: format!("{cause}. The new results are in {}", draft.display()),
                ..cause
            }),
            (outcome, _) => outcome,
        }
    }

    fn replace(&mut self) -> io::Result<()> {
        self.draft.sync_all()?;
        let renamed = match &self.draft_path {
            Some(draft) => fs::rename(draft, &self.path),
            None => Err(ErrorKind::PermissionDenied.into()),
        };
        match (renamed, &self.target) {
            (Ok(()), _) => {
                self.draft_path = None;
                system::sync_folder(self.path.parent().unwrap_or(&self.path));
                Ok(())
            }
            // Nothing can be renamed over a mount point, or over another user's file in a sticky
            // folder.
            (Err(cause), Some(target))
                if cause.kind() == ErrorKind::ResourceBusy || is_permission_error(&cause) =>
            {
                overwrite(target, &self.draft)?;
                self.draft.set_len(0)
            }
            (Err(cause), _) => Err(cause),
        }
    }
}

impl Drop for DiskFile {
    /// A draft with results stays, so that the next run can resume from it.
    fn drop(&mut self) {
        if let Some(path) = &self.draft_path
            && self.draft.metadata().is_ok_and(|draft| draft.len() == 0)
        {
            fs::remove_file(path).ok();
        }
    }
}

fn is_permission_error(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
    )
}

/// Preallocates first, so that a full disk leaves the file unchanged.
fn overwrite(mut target: &File, mut draft: &File) -> io::Result<()> {
    let len = draft.metadata()?.len();
    system::reserve(target, len)?;
    draft.rewind()?;
    target.rewind()?;
    io::copy(&mut draft, &mut target)?;
    target.set_len(len)?;
    target.sync_all()
}
