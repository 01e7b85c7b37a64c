//! Decides whether `--watch` is safe for a policy path.
//!
//! The command runs as the user and shares the user's files. If it could change a watched policy,
//! it could allow itself any host. A policy folder is safe, because the sandbox gets a read-only
//! mount of it, which stays in place when the files in it are replaced. A mount on a single file is
//! lost as soon as an editor saves by renaming, so a file is safe only if the user cannot change it.

use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};

use rustix::fs::{Access, Mode, StatVfsMountFlags, access, statvfs};
use walkdir::WalkDir;

use crate::control::source::{Listing, ReadError};

/// The most symbolic links that are followed in a row, which is also the kernel's limit.
const MAX_SYMLINKS: usize = 40;

#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    #[error(
        "cannot use --watch, because the command could change {0}. Put the policy in a folder of \
         its own and pass that folder to --policy, or let another user own the policy."
    )]
    WritableFile(PathBuf),
    #[error(
        "cannot use --watch, because the command could change {0} through a link or a mount. Put \
         the policy in a folder of its own that holds only ordinary files, or let another user \
         own the policy."
    )]
    UnprotectedEntry(PathBuf),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Walk(#[from] walkdir::Error),
}

/// Returns the path to watch for `policy`, or an error if the command could change it.
pub fn watchable_path(policy: &Path) -> Result<PathBuf, WatchError> {
    let listing = Listing::scan(policy)?;
    let mut paths = vec![policy];
    paths.extend(listing.files.iter().map(|file| file.name.as_path()));
    if policy.is_dir() {
        paths.extend(listing.folders.iter().map(PathBuf::as_path));
    }
    if paths.iter().all(|path| is_immutable_for_user(path, MAX_SYMLINKS)) {
        return Ok(policy.into());
    }

    let Some(folder) = policy.canonicalize().ok().filter(|path| path.is_dir()) else {
        return Err(WatchError::WritableFile(policy.into()));
    };
    let device = folder.metadata().map(|folder| folder.dev()).ok();
    for entry in WalkDir::new(&folder) {
        let path = entry?.into_path();
        if !is_protected_by_folder_mount(&path, device) {
            return Err(WatchError::UnprotectedEntry(path));
        }
    }
    Ok(folder)
}

/// Returns whether a read-only mount of the policy folder protects this entry of the folder. It
/// does not protect a symbolic link that may lead out, a file with a second hard link, or anything
/// on another device than the folder.
fn is_protected_by_folder_mount(path: &Path, folder_device: Option<u64>) -> bool {
    let Ok(metadata) = path.symlink_metadata() else { return false };
    match path.read_link() {
        Ok(target) => target.components().all(|part| matches!(part, Component::Normal(_))),
        Err(_) => {
            Some(metadata.dev()) == folder_device && (metadata.is_dir() || metadata.nlink() == 1)
        }
    }
}

/// Returns whether the user can change neither the file nor any folder or link in its path.
fn is_immutable_for_user(path: &Path, symlinks_left: usize) -> bool {
    let Ok(path) = path::absolute(path) else { return false };
    let uid = rustix::process::geteuid().as_raw();
    path.ancestors().all(|ancestor| {
        let Ok(metadata) = ancestor.symlink_metadata() else { return false };
        let is_owner = metadata.uid() == uid;
        if let Ok(target) = ancestor.read_link() {
            let folder = ancestor.parent().unwrap_or(ancestor);
            return (!is_owner || is_on_read_only_mount(folder))
                && symlinks_left > 0
                && is_immutable_for_user(&folder.join(target), symlinks_left - 1);
        }
        // In a sticky folder, such as /tmp, anyone may add an entry, but only its owner may rename
        // or remove it. Such a folder is therefore safe above the policy, even if it is writable.
        let is_sticky_parent = ancestor != path && metadata.mode() & Mode::SVTX.bits() != 0;
        let is_writable = access(ancestor, Access::WRITE_OK).is_ok();
        is_on_read_only_mount(ancestor) || (!is_owner && (is_sticky_parent || !is_writable))
    })
}

fn is_on_read_only_mount(path: &Path) -> bool {
    statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}
