//! The mount operations from which `filesystem`, `secrets` and `trust_store` build the sandbox's
//! view of the files. They run in the sandbox's mount namespace, so the host sees none of them.

use std::path::Path;
use std::{fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_remount};

use crate::netns::IoContext;

/// Hides a folder's contents under an empty, writable tmpfs.
pub fn mount_tmpfs(folder: &Path) -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", folder, "tmpfs", flags, c"mode=700")
        .context(format_args!("mount a tmpfs on {}", folder.display()))
}

/// Makes `path` read as `text`, by writing `backing_file` and mounting it over `path`. If `path`
/// does not exist, there is nothing to mount on, so it is created instead.
pub fn replace_file(path: &Path, backing_file: &Path, text: &str) -> io::Result<()> {
    if path.exists() {
        fs::write(backing_file, text)?;
        return Ok(mount_bind(backing_file, path)?);
    }
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    fs::write(path, text)
}

pub fn make_read_only(path: &Path) -> io::Result<()> {
    bind_read_only(path).context(format_args!("make {} read-only", path.display()))
}

fn bind_read_only(path: &Path) -> rustix::io::Result<()> {
    mount_bind_recursive(path, path)?;
    // In a user namespace, a remount fails if it would clear one of these flags.
    let current_flags = statvfs(path)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOSUID, current_flags.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, current_flags.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, current_flags.contains(StatVfsMountFlags::NOEXEC));
    mount_remount(path, flags, "")
}
