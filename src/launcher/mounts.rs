//! The sandbox's view of the filesystem: the user's own, less its ways out.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive, mount_remount};

use super::{host_sockets, secrets};
use crate::netns::IoContext;
use crate::telemetry::console;

/// Room to work in. Every Linux has this folder, nothing needs it, and it ends up covered.
const STAGE: &str = "/proc/tty";

pub fn arrange(
    protected: &[PathBuf],
    secret_files: &[PathBuf],
    bound_sockets: &[PathBuf],
) -> io::Result<()> {
    let working_folder = env::current_dir();
    // Found first, since `resolv.conf` is often a link into a folder that is about to be hidden.
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let replacements = [
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n".to_owned()),
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {host_name}\n")),
    ]
    .map(|(path, text)| (fs::canonicalize(path), text));

    cover(Path::new(STAGE))?;
    let real_secrets = secret_files.iter().filter_map(|file| file.canonicalize().ok());
    pin_folders_above(&real_secrets.chain(protected.iter().cloned()).collect::<Vec<_>>())?;
    protected.iter().try_for_each(|path| make_read_only(path))?;
    secrets::hide(secret_files, Path::new(STAGE))?;
    hide_host_sockets(bound_sockets)?;
    for (place, (path, text)) in replacements.into_iter().enumerate() {
        // Without either file, the C library's defaults are right.
        let Ok(path) = path else { continue };
        replace(&path, &Path::new(STAGE).join(place.to_string()), &text)
            .context(format_args!("replace {}", path.display()))?;
    }
    cover(Path::new(STAGE))?;

    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if mount("proc", "/proc", "proc", flags, None::<&CStr>).is_err() {
        // As in a container that masks parts of it. The host's processes stay out of reach.
        console::warn("cannot mount a fresh /proc, so the process ids in it are the host's");
    }
    // The old working folder may lie beneath one of the new mounts.
    let working_folder = working_folder.context("find the working folder")?;
    match env::set_current_dir(&working_folder) {
        // A user may start in a folder that they cannot walk to, and so could not protect.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        entered => entered.context(format_args!("enter {}", working_folder.display())),
    }
}

/// A folder that anything in this namespace is mounted on cannot be renamed, so the command
/// cannot move a protected file aside with its folder. The mounts go on a second view of the
/// tree: on the first they would make `rename` between ordinary folders fail.
fn pin_folders_above(protected: &[PathBuf]) -> io::Result<()> {
    let mut folders: Vec<_> = protected.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    folders.retain(|folder| folder.parent().is_some());
    if folders.is_empty() {
        return Ok(());
    }
    // The deepest first, as each mount hides what is below it.
    folders.sort_by(|a, b| b.cmp(a));
    folders.dedup();
    let view = Path::new(STAGE).join("view");
    fs::create_dir(&view)
        .and_then(|()| Ok(mount_bind_recursive("/", &view)?))
        .context("mount a second view")?;
    folders
        .into_iter()
        .try_for_each(|folder| cover(&view.join(folder.strip_prefix("/").unwrap_or(folder))))
}

fn make_read_only(path: &Path) -> io::Result<()> {
    let remount = || {
        mount_bind_recursive(path, path)?;
        // In a user namespace, a remount may not lift what the mount had.
        let had = statvfs(path)?.f_flag;
        let kept = [
            (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
            (StatVfsMountFlags::NODEV, MountFlags::NODEV),
            (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
        ];
        let kept: MountFlags = kept
            .into_iter()
            .filter(|(flag, _)| had.contains(*flag))
            .map(|(_, flag)| flag)
            .collect();
        mount_remount(path, kept | MountFlags::BIND | MountFlags::RDONLY, "")
    };
    remount().context(format_args!("make {} read-only", path.display()))
}

fn hide_host_sockets(bound: &[PathBuf]) -> io::Result<()> {
    host_sockets::folders().iter().try_for_each(|folder| cover(folder))?;
    for socket in
        host_sockets::usual().iter().chain(bound).filter(|path| host_sockets::is_socket(path))
    {
        match mount_bind("/dev/null", socket) {
            Err(rustix::io::Errno::NOENT) => {}
            hidden => hidden.context(format_args!("hide {}", socket.display()))?,
        }
    }
    Ok(())
}

pub fn replace(path: &Path, copy: &Path, text: &str) -> io::Result<()> {
    if path.exists() {
        fs::write(copy, text)?;
        Ok(mount_bind(copy, path)?)
    } else {
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, text)
    }
}

/// Puts an empty folder in place of one.
pub fn cover(folder: &Path) -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("tmpfs", folder, "tmpfs", flags, c"mode=700")
        .context(format_args!("cover {}", folder.display()))
}
