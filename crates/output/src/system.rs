//! Locks, links, permissions and free space.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, Mode, OFlags, XattrFlags};
use rustix::io::Errno;

const MAX_LINKS: usize = 40;
const MAX_NAME_BYTES: usize = 255;
const MAX_XATTR_BYTES: usize = 64 << 10;
const ACL: &str = "system.posix_acl_access";

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.dev() == other.dev() && one.ino() == other.ino()
}

/// Whether the path still leads to the open file.
pub fn is_at(file: &File, path: &Path) -> bool {
    path.metadata().is_ok_and(|named| {
        file.metadata()
            .is_ok_and(|open| is_same_file(&open, &named))
    })
}

/// Where symbolic links lead, even if nothing is there yet.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path = path.with_file_name(target),
            Err(_) => return Ok(path),
        }
    }
    Err(Errno::LOOP.into())
}

/// A hidden path in the same folder. It is the same for every run, so that runs can lock and resume
/// it.
pub fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
    let name = path
        .file_name()
        .map(OsStr::to_string_lossy)
        .unwrap_or_default();
    let hidden = format!(".{name}.{suffix}");
    if hidden.len() > MAX_NAME_BYTES {
        return path.with_file_name(format!(".{}.{suffix}", blake3::hash(name.as_bytes())));
    }
    path.with_file_name(hidden)
}

/// Fails with `WouldBlock` if another process has the lock. A file system without locks is written
/// all the same.
pub fn lock(file: &File) -> io::Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

/// Opens or creates a lock file. Its holder removes it when done.
pub fn open_locked(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))?);
    lock(&file)?;
    // The last holder may have removed it between the opening and the locking.
    if !is_at(&file, path) {
        return Err(ErrorKind::WouldBlock.into());
    }
    Ok(file)
}

/// Preallocates the file's first bytes, if the file system can, without changing its length.
pub fn reserve(file: &File, len: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, len) {
        Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(cause.into()),
        _ => Ok(()),
    }
}

/// Copies the owner, group, mode and ACL, as far as the user and the file system allow.
pub fn copy_permissions(from: &File, to: &File) -> io::Result<()> {
    let old = from.metadata()?;
    if fchown(to, Some(old.uid()), Some(old.gid())).is_err() {
        fchown(to, None, Some(old.gid())).ok();
    }
    let mut acl = vec![0; MAX_XATTR_BYTES];
    match rustix::fs::fgetxattr(from, ACL, &mut acl[..]) {
        Ok(len) => rustix::fs::fsetxattr(to, ACL, &acl[..len], XattrFlags::empty()).ok(),
        Err(_) => rustix::fs::fremovexattr(to, ACL).ok(),
    };
    to.set_permissions(old.permissions()).ok();
    Ok(())
}

/// Makes a folder's renames durable, if the file system can.
pub fn sync_folder(folder: &Path) {
    File::open(folder).and_then(|folder| folder.sync_all()).ok();
}
