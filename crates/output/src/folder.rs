//! A model's folder, whose files are staged and then put in place together.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ops::{Bytes, Result, bail};
use rustix::fs::Access;

use crate::{system, unwritable};

/// Without this file no loader takes a folder for a model. It leaves first and arrives last, so no
/// mixture ever loads.
const KEYSTONE: &str = "config.json";

// What the work folder holds.
const LOCK: &str = "lock";
const STAGED: &str = "model";
/// The files that are being replaced.
const OLD: &str = "old";
/// The staged files, once all the old ones have left.
const READY: &str = "ready";

/// The sole right to write a folder. Its hidden work folder is removed when this is dropped, or
/// else by the next run.
pub struct OutputFolder {
    /// As the user gave it.
    name: PathBuf,
    path: PathBuf,
    work: PathBuf,
    _locks: (File, Option<File>),
}

/// The files that must make way for the staged ones. All others stay.
#[derive(Default)]
pub struct Displaced {
    pub removed: Vec<String>,
    /// Each with its new name.
    pub renamed: Vec<(String, String)>,
}

impl OutputFolder {
    pub fn claim(name: &Path) -> Result<Self> {
        let failed = |cause| unwritable(name, cause);
        let path = name
            .canonicalize()
            .or_else(|_| system::follow_links(name.components().as_path()))
            .map_err(failed)?;
        if path.exists() && !path.is_dir() {
            bail!(
                "output-exists",
                "{} is not a folder; choose another output",
                name.display()
            );
        }
        let folder_lock = path.exists().then(|| lock_folder(name)).transpose()?;
        let work = match path.exists() && !is_reached_from_beside(&path) {
            true => path.join(".tokenmill-partial"),
            false => system::hidden_beside(&path, "partial"),
        };
        fs::create_dir_all(&work).map_err(failed)?;
        let lock = system::open_locked(&work.join(LOCK)).map_err(failed)?;
        let folder = Self {
            name: name.into(),
            path,
            work,
            _locks: (lock, folder_lock),
        };
        folder
            .settle()
            .and_then(|()| fs::create_dir(folder.staged()))
            .map_err(failed)?;
        Ok(folder)
    }

    /// Where the new files are written.
    pub fn staged(&self) -> PathBuf {
        self.work.join(STAGED)
    }

    /// Fails if the disk is known to lack the room.
    pub fn expect_room(&self, bytes: u64) -> Result<()> {
        let Some(disk) = rustix::fs::statvfs(&self.work)
            .ok()
            .filter(|disk| disk.f_blocks > 0)
        else {
            return Ok(());
        };
        let free = disk.f_bfree.saturating_mul(disk.f_frsize);
        if free < bytes {
            bail!(
                "unwritable-output",
                "writing {} takes at least {}, and its disk has {} free; free some space, or \
                 choose another output",
                self.name.display(),
                Bytes(bytes),
                Bytes(free)
            );
        }
        Ok(())
    }

    /// A folder that is there stays itself, with its permissions, its mount and its other files.
    pub fn publish(self, displaced: &Displaced) -> Result<()> {
        self.move_in(displaced)
            .map_err(|cause| unwritable(&self.name, cause))
    }

    fn move_in(&self, displaced: &Displaced) -> io::Result<()> {
        let staged = self.staged();
        for name in names(&staged)? {
            let file = File::open(staged.join(&name))?;
            let mut old = File::open(self.path.join(&name));
            if file.metadata()?.is_dir() {
                for within in names(&staged.join(&name))? {
                    File::open(staged.join(&name).join(within))?.sync_all()?;
                }
            } else {
                old = old.or_else(|_| File::open(self.path.join(KEYSTONE)));
            }
            if let Ok(old) = old {
                system::copy_permissions(&old, &file)?;
            }
            file.sync_all()?;
        }
        system::sync_folder(&staged);
        if !self.path.exists() {
            fs::rename(&staged, &self.path)?;
            system::sync_folder(self.path.parent().unwrap_or(&self.path));
            return Ok(());
        }
        let old = self.work.join(OLD);
        fs::create_dir(&old)?;
        let mut removed = Vec::from_iter(&displaced.removed);
        removed.sort_by_key(|name| *name != KEYSTONE);
        for name in removed {
            fs::rename(self.path.join(name), old.join(name))?;
        }
        for (name, new_name) in &displaced.renamed {
            move_file(&self.path.join(name), &self.path.join(new_name))?;
        }
        fs::rename(&staged, self.work.join(READY))?;
        self.settle()
    }

    /// Finishes or undoes a replacement that has begun, and then empties the work folder.
    fn settle(&self) -> io::Result<()> {
        if let Some(source) = [READY, OLD]
            .map(|name| self.work.join(name))
            .into_iter()
            .find(|path| path.exists())
        {
            fs::create_dir_all(&self.path)?;
            let mut names = names(&source)?;
            names.sort_by_key(|name| name == KEYSTONE);
            for name in names {
                move_file(&source.join(&name), &self.path.join(&name))?;
            }
            system::sync_folder(&self.path);
        }
        // While any old file is left, so is the folder that says that it must not come back.
        for folder in [OLD, READY, STAGED].map(|name| self.work.join(name)) {
            if folder.exists() {
                fs::remove_dir_all(folder)?;
            }
        }
        Ok(())
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        self.settle().ok();
        fs::remove_file(self.work.join(LOCK)).ok();
        fs::remove_dir(&self.work).ok();
    }
}

/// Creates a folder if need be, and keeps other runs out of it for as long as the result is held.
pub fn lock_folder(folder: &Path) -> Result<File> {
    let open = || {
        fs::create_dir_all(folder)?;
        rustix::fs::access(folder, Access::WRITE_OK)?;
        let file = File::open(folder)?;
        system::lock(&file).map(|()| file)
    };
    open().map_err(|cause| unwritable(folder, cause))
}

/// What a folder holds, apart from hidden files and what a new volume has. One that is absent holds
/// nothing.
pub fn visible_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = match names(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|cause| unwritable(folder, cause))?,
    };
    names.retain(|name| !name.starts_with('.') && name != "lost+found");
    names.sort();
    Ok(names)
}

fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// A rename that replaces nothing.
fn move_file(from: &Path, to: &Path) -> io::Result<()> {
    if to.symlink_metadata().is_ok() {
        let message = format!("{} is in the way of {}", to.display(), from.display());
        return Err(io::Error::new(ErrorKind::AlreadyExists, message));
    }
    fs::rename(from, to)
}

/// Whether files can be written beside a folder and renamed into it, as they cannot into a mount
/// point.
fn is_reached_from_beside(folder: &Path) -> bool {
    let Some(parent) = folder.parent() else {
        return false;
    };
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    // A bind mount has its parent's device. Linux compares a rename's mounts before it looks for
    // the file.
    let absent = ".tokenmill-absent";
    let probe = fs::rename(parent.join(absent), folder.join(absent));
    probe.is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
        && device(parent) == device(folder)
        && rustix::fs::access(parent, Access::WRITE_OK).is_ok()
}
