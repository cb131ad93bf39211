//! A file of results, and the draft beside it that takes its place.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use ops::{Error, Result, bail};

use crate::system::{self, is_same};
use crate::{Inputs, Start, Writer, unwritable};

/// A disk that lacks this much is full.
const FIRST_BYTES: u64 = 4096;

/// A kind of result. A file is replaced only if it is empty, or holds an earlier one of the kind.
#[derive(Clone, Copy)]
pub struct Kind {
    /// As in "holds something other than …".
    pub name: &'static str,
    pub recognizes: fn(&mut dyn BufRead) -> io::Result<bool>,
}

/// The sole right to write a path.
pub struct OutputFile {
    /// As the user gave it.
    pub(crate) name: PathBuf,
    pub(crate) place: Place,
}

pub(crate) enum Place {
    /// A pipe, a terminal or standard output, which is neither locked nor replaced.
    Stream(File),
    Disk(Disk),
}

pub(crate) struct Disk {
    /// With links followed, so that they stay links.
    pub path: PathBuf,
    kind: Kind,
    /// What is at the path, locked.
    pub target: Option<File>,
    /// Its lock stands for the path's while nothing is there.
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
        let place = match existing.and_then(|existing| open_stream(path, &existing)) {
            Some(stream) => Place::Stream(stream.map_err(|cause| unwritable(path, cause))?),
            None => Place::Disk(Disk::claim(path, kind)?),
        };
        Ok(Self {
            name: path.into(),
            place,
        })
    }

    /// What is at the path, from its start.
    pub fn earlier(&self) -> Option<impl BufRead> {
        match &self.place {
            Place::Stream(_) => None,
            Place::Disk(disk) => read(disk.target.as_ref()?),
        }
    }

    /// What an interrupted run wrote to replace it.
    pub fn unfinished(&self) -> Option<impl BufRead> {
        match &self.place {
            Place::Stream(_) => None,
            Place::Disk(disk) => read(&disk.draft),
        }
    }

    /// Replaces the file, whole or not at all.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        let mut writer = Writer::new(self, Start::Draft(0))?;
        writer.append(bytes)?;
        writer.finish()
    }
}

/// Gives nothing for an empty file.
fn read(mut file: &File) -> Option<BufReader<&File>> {
    file.rewind().ok()?;
    (file.metadata().ok()?.len() > 0).then(|| BufReader::new(file))
}

/// Gives nothing for a regular file, unless the caller's shell holds it open for us.
fn open_stream(path: &Path, existing: &Metadata) -> Option<io::Result<File>> {
    for standard in [io::stdout().as_fd(), io::stderr().as_fd()] {
        if let Ok(file) = standard.try_clone_to_owned().map(File::from)
            && file.metadata().is_ok_and(|open| is_same(&open, existing))
        {
            return Some(Ok(file));
        }
    }
    let is_descriptor = path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
    (is_descriptor || !existing.is_file()).then(|| File::options().append(true).open(path))
}

impl Disk {
    fn claim(name: &Path, kind: Kind) -> Result<Self> {
        let failed = |cause| unwritable(name, cause);
        let path = system::follow_links(name).map_err(failed)?;
        let beside = system::hidden_beside(&path, "tokenmill-partial");
        let (draft, draft_path) = match system::open_locked(&beside) {
            Ok(draft) => (draft, Some(beside)),
            Err(cause) if is_forbidden(&cause) && path.exists() => {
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
        system::reserve(&disk.draft, FIRST_BYTES).map_err(failed)?;
        if let Some(target) = &disk.target {
            // A mounted file lies on another disk than its draft.
            system::reserve(target, 1).map_err(failed)?;
        }
        Ok(disk)
    }

    /// Locks and judges what is at the path now, and gives the draft its permissions.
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
        // The work may have taken hours, in which the path can have got another file.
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
                if cause.kind() == ErrorKind::ResourceBusy || is_forbidden(&cause) =>
            {
                overwrite(target, &self.draft)?;
                self.draft.set_len(0)
            }
            (Err(cause), _) => Err(cause),
        }
    }
}

impl Drop for Disk {
    /// A draft that holds results stays, for the next run to go on from.
    fn drop(&mut self) {
        if let Some(path) = &self.draft_path
            && self.draft.metadata().is_ok_and(|draft| draft.len() == 0)
        {
            fs::remove_file(path).ok();
        }
    }
}

fn is_forbidden(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
    )
}

/// The room is taken first, so that a full disk leaves the file as it was.
fn overwrite(mut target: &File, mut draft: &File) -> io::Result<()> {
    let len = draft.metadata()?.len();
    system::reserve(target, len)?;
    draft.rewind()?;
    target.rewind()?;
    io::copy(&mut draft, &mut target)?;
    target.set_len(len)?;
    target.sync_all()
}
