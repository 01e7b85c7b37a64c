//! Decides whether a policy can be watched without the command getting to write it.

use std::os::unix::fs::MetadataExt;
use std::path::{
    Path, PathBuf, {self},
};

use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use walkdir::WalkDir;

use crate::control::source::Listing;

/// As the kernel's own limit.
const MAX_LINKS: usize = 40;
const STICKY: u32 = 0o1000;

/// The path by which to watch the policy, or why there is none.
///
/// A folder is mounted read-only, which holds while its files are replaced. A mount on a single
/// file falls off at an editor's first save, so a file must be beyond the user altogether.
pub fn watchable(policy: &Path) -> Result<PathBuf, String> {
    let listing = Listing::of(policy)?;
    let parts = listing
        .folders
        .iter()
        .filter(|_| policy.is_dir())
        .chain(listing.files.iter().map(|file| &file.name));
    if parts.map(PathBuf::as_path).chain([policy]).all(|path| is_beyond_user(path, MAX_LINKS)) {
        return Ok(policy.into());
    }
    let fix = "put the policy in a folder of its own and give that, or let another user own it";
    let refusal =
        |why: &str| format!("--watch is refused, since the command could alter {why}: {fix}");
    let folder = policy.canonicalize().ok().filter(|folder| folder.is_dir());
    let folder = folder.ok_or_else(|| refusal(&policy.display().to_string()))?;
    let device = folder.metadata().map(|folder| folder.dev()).ok();
    for found in WalkDir::new(&folder) {
        let path = found.map_err(|error| error.to_string())?.into_path();
        let is_sealed = path.symlink_metadata().is_ok_and(|file| match path.read_link() {
            Ok(target) => {
                target.components().all(|part| matches!(part, path::Component::Normal(_)))
            }
            Err(_) => Some(file.dev()) == device && (file.is_dir() || file.nlink() == 1),
        });
        if !is_sealed {
            return Err(refusal(&format!("{} from outside the folder", path.display())));
        }
    }
    Ok(folder)
}

/// Whether this user can change neither the file nor any step on the way to it.
fn is_beyond_user(path: &Path, links_left: usize) -> bool {
    let Ok(path) = path::absolute(path) else { return false };
    let user = rustix::process::geteuid().as_raw();
    let is_read_only =
        |path| statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
    path.ancestors().all(|context| {
        let Ok(file) = context.symlink_metadata() else { return false };
        let folder = context.parent().unwrap_or(context);
        if let Ok(target) = context.read_link() {
            let is_fixed = file.uid() != user || is_read_only(folder);
            return is_fixed
                && links_left > 0
                && is_beyond_user(&folder.join(target), links_left - 1);
        }
        // In a sticky folder, such as /tmp, anyone may add a name but only its owner may move it.
        let is_passed_safely = context != path && file.mode() & STICKY != 0;
        is_read_only(context)
            || (file.uid() != user
                && (is_passed_safely || access(context, Access::WRITE_OK).is_err()))
    })
}
