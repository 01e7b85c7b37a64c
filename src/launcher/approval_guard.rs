//! Notices when a folder of approvals is moved or replaced while a command runs.
//!
//! The folder's read-only mount keeps it in place only in mount namespaces that have that mount. A
//! command may create a namespace without it, as bubblewrap does, and rename the folder from there.
//! That cannot be forbidden without breaking such programs. So the run ends, and whatever is then at
//! the folder's path is renamed, which withdraws every approval.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::channel::{close_in_background, wait_readable};
use super::mount_table::file_id;
use super::{quarantine, symlinks};
use crate::telemetry::{console, printable};

#[derive(Default)]
pub struct ApprovalGuard {
    /// Each folder's path, with its `file_id` at the start.
    folders: Vec<(PathBuf, Option<(u64, u64)>)>,
    /// It is not read until the end, so it stays readable from the first move on. Without it, as when
    /// the user has too many instances, only a folder that is another one at exit is noticed.
    inotify: Option<OwnedFd>,
}

impl ApprovalGuard {
    /// Call this once the folders have been created.
    pub fn start(paths: Vec<PathBuf>) -> Self {
        if paths.is_empty() {
            return Self::default();
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let flags = WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF | WatchFlags::DONT_FOLLOW;
        for folder in paths.iter().filter_map(|path| symlinks::resolve(path).ok()) {
            let steps = folder.links.iter().map(|link| &link.location).chain([&folder.path]);
            for step in steps.flat_map(|path| path.ancestors()) {
                // This fails for a folder that the user may not list, which is not theirs to move.
                let _ = inotify.as_ref().map(|inotify| inotify::add_watch(inotify, step, flags));
            }
        }
        let folders = paths.into_iter().map(|path| (path.clone(), file_id(&path))).collect();
        Self { folders, inotify }
    }

    /// Returns a descriptor that becomes readable when a folder, or one above it, is moved or removed.
    pub fn moves(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(OwnedFd::as_fd)
    }

    /// Call this once every process of the sandbox is gone.
    pub fn withdraw_if_replaced(&self) {
        let has_moved = self.moves().is_some_and(|moves| {
            wait_readable(&[moves], Some(Duration::ZERO)).map_or(true, |is_readable| is_readable[0])
        });
        for (path, id) in &self.folders {
            let has_approvals = match fs::read_dir(path) {
                Ok(mut entries) => entries.next().is_some(),
                Err(_) => path.exists(),
            };
            if has_approvals && (has_moved || file_id(path) != *id) {
                let outcome = match quarantine::rename(path) {
                    Ok(renamed) => format!(
                        "It is now {}. Run `sandgate trust` again in each project",
                        renamed.display()
                    ),
                    Err(error) => format!("Remove it yourself ({error})"),
                };
                console::warn(printable(&format!(
                    "the command may have changed the approvals in {}. {outcome}",
                    path.display()
                )));
            }
        }
    }
}

impl Drop for ApprovalGuard {
    /// Closing an inotify instance takes up to 15 ms, which would delay the exit of every run.
    fn drop(&mut self) {
        if let Some(inotify) = self.inotify.take() {
            let _ = close_in_background(inotify);
        }
    }
}
