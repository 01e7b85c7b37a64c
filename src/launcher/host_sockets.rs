//! The Unix sockets through which a process can have the host act for it. A network namespace
//! does not confine them, since they live in the filesystem.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

/// Variables that name such a socket.
pub const VARIABLES: [&str; 5] =
    ["SSH_AUTH_SOCK", "DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS", "TMUX"];

/// Folders that hold nothing else of use.
pub fn folders() -> Vec<PathBuf> {
    let user = rustix::process::getuid().as_raw();
    let shared = [
        "/run/avahi-daemon",
        "/run/buildkit",
        "/run/containerd",
        "/run/crio",
        "/run/dbus",
        "/run/docker",
        "/run/k3s",
        "/run/libvirt",
        "/run/nscd",
        "/run/podman",
        "/run/screen",
        "/run/systemd",
        "/tmp/.X11-unix",
    ];
    let own = [format!("/run/user/{user}"), format!("/tmp/tmux-{user}")];
    shared
        .into_iter()
        .map(PathBuf::from)
        .chain(own.map(PathBuf::from))
        .filter(|path| path.is_dir())
        .collect()
}

/// The sockets in their usual places outside those folders, and those that variables name.
pub fn usual() -> Vec<PathBuf> {
    let fixed = [
        "/run/docker.sock",
        "/var/run/docker.sock",
        "/run/snapd.socket",
        "/var/lib/incus/unix.socket",
        "/var/snap/lxd/common/lxd/unix.socket",
        "/run/host-services/ssh-auth.sock",
    ];
    let in_home = [
        ".docker/run/docker.sock",
        ".docker/desktop/docker.sock",
        ".gnupg/S.gpg-agent",
        ".gnupg/S.gpg-agent.ssh",
        ".gnupg/S.dirmngr",
    ];
    let in_home =
        std::env::home_dir().into_iter().flat_map(|home| in_home.map(|path| home.join(path)));
    let named = VARIABLES.into_iter().filter_map(|name| {
        // `unix:///path`, `unix:path=/path,guid=…` and `/path,123,0` all come down to this.
        let value = std::env::var(name).ok()?;
        Some(PathBuf::from(value[value.find('/')?..].split([',', ';']).next()?))
    });
    fixed
        .into_iter()
        .map(PathBuf::from)
        .chain(in_home)
        .chain(named)
        .filter(|path| is_socket(path))
        .collect()
}

/// The sockets inside `folders`.
pub fn in_folders() -> Vec<PathBuf> {
    let found =
        folders().into_iter().flat_map(|folder| WalkDir::new(folder).max_depth(2)).flatten();
    found.map(walkdir::DirEntry::into_path).filter(|path| is_socket(path)).collect()
}

/// Every socket with a path that is bound in this network namespace, whatever it is for.
pub fn bound() -> Vec<PathBuf> {
    // SSSD's is how a directory's users learn their own names, without which ssh and git fail.
    const NEEDED: &str = "/var/lib/sss/pipes/nss";
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let mut paths: Vec<_> =
        table.lines().filter_map(|row| Some(&row[row.find(" /")? + 1..])).collect();
    paths.sort_unstable();
    paths.dedup();
    paths.into_iter().filter(|&path| path != NEEDED).map(PathBuf::from).collect()
}

pub fn is_socket(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.file_type().is_socket())
}
