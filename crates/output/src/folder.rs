//! An output folder for a model. Its files are staged, and then moved in together.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ops::{Bytes, Result, bail};
use rustix::fs::Access;

use crate::{system, unwritable};

/// No loader takes a folder without this file for a model. It is moved out first and moved in last,
/// so a mix of old and new files never loads.
const CONFIG_FILE: &str = "config.json";

// What the work folder holds.
const LOCK: &str = "lock";
const STAGED: &str = "model";
/// The files that are being replaced.
const OLD: &str = "old";
/// The staged files, once all the old ones have been moved out.
const READY: &str = "ready";

/// An exclusive claim on an output folder. Its hidden work folder is removed on drop, or after a
/// crash by the next run.
pub struct OutputFolder {
    /// As the user gave it.
    name: PathBuf,
    path: PathBuf,
    work: PathBuf,
    _work_lock: File,
    /// Absent if the folder did not exist.
    _folder_lock: Option<File>,
}

/// The existing files that the staged ones replace. All others stay.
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
        let folder_lock = if path.exists() {
            Some(lock_folder(name)?)
        } else {
            None
        };
        let work = if path.exists() && !can_stage_in_parent(&path) {
            path.join(".tokenmill-partial")
        } else {
            system::hidden_sibling(&path, "partial")
        };
        fs::create_dir_all(&work).map_err(failed)?;
        let lock = system::open_locked(&work.join(LOCK)).map_err(failed)?;
        let folder = Self {
            name: name.into(),
            path,
            work,
            _work_lock: lock,
            _folder_lock: folder_lock,
        };
        folder
            .commit_or_roll_back()
            .and_then(|()| fs::create_dir(folder.staged()))
            .map_err(failed)?;
        Ok(folder)
    }

    /// Where the new files are written.
    pub fn staged(&self) -> PathBuf {
        self.work.join(STAGED)
    }

    /// Fails if the disk is known to lack the space.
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

    /// An existing folder is not replaced, so it keeps its permissions, its mount and its other
    /// files.
    pub fn publish(self, displaced: &Displaced) -> Result<()> {
        self.move_in(displaced)
            .map_err(|cause| unwritable(&self.name, cause))
    }

    /// Gives the staged files the permissions of those that they replace, and flushes them.
    fn sync_staged(&self) -> io::Result<()> {
        let staged = self.staged();
        for name in names(&staged)? {
            let file = File::open(staged.join(&name))?;
            let mut old = File::open(self.path.join(&name));
            if file.metadata()?.is_dir() {
                for inner in names(&staged.join(&name))? {
                    File::open(staged.join(&name).join(inner))?.sync_all()?;
                }
            } else {
                old = old.or_else(|_| File::open(self.path.join(CONFIG_FILE)));
            }
            if let Ok(old) = old {
                system::copy_permissions(&old, &file)?;
            }
            file.sync_all()?;
        }
        system::sync_folder(&staged);
        Ok(())
    }

    fn move_in(&self, displaced: &Displaced) -> io::Result<()> {
        self.sync_staged()?;
        let staged = self.staged();
        if !self.path.exists() {
            fs::rename(&staged, &self.path)?;
            system::sync_folder(self.path.parent().unwrap_or(&self.path));
            return Ok(());
        }
        let old = self.work.join(OLD);
        fs::create_dir(&old)?;
        let mut removed = Vec::from_iter(&displaced.removed);
        removed.sort_by_key(|name| *name != CONFIG_FILE);
        for name in removed {
            fs::rename(self.path.join(name), old.join(name))?;
        }
        for (name, new_name) in &displaced.renamed {
            rename_no_replace(&self.path.join(name), &self.path.join(new_name))?;
        }
        fs::rename(&staged, self.work.join(READY))?;
        self.commit_or_roll_back()
    }

    /// Finishes or undoes a replacement that has begun, and then empties the work folder.
    fn commit_or_roll_back(&self) -> io::Result<()> {
        if let Some(source) = [READY, OLD]
            .map(|name| self.work.join(name))
            .into_iter()
            .find(|path| path.exists())
        {
            fs::create_dir_all(&self.path)?;
            let mut names = names(&source)?;
            names.sort_by_key(|name| name == CONFIG_FILE);
            for name in names {
                rename_no_replace(&source.join(&name), &self.path.join(&name))?;
            }
            system::sync_folder(&self.path);
        }
        // `OLD` goes first. If it outlived `READY`, a crash here would restore the old files.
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
        self.commit_or_roll_back().ok();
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

/// A folder's entries, without hidden files and `lost+found`. A missing folder has none.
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

fn rename_no_replace(from: &Path, to: &Path) -> io::Result<()> {
    if to.symlink_metadata().is_ok() {
        let message = format!("{} is in the way of {}", to.display(), from.display());
        return Err(io::Error::new(ErrorKind::AlreadyExists, message));
    }
    fs::rename(from, to)
}

/// Whether files can be staged beside a folder and renamed into it. They cannot if it is a mount
/// point.
fn can_stage_in_parent(folder: &Path) -> bool {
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
