//! What of the host, or of an earlier run, is within the sandbox's reach.

use std::collections::BTreeSet;
use std::env;
use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{Access, access};

use super::{Finding, Grade, none_of};
use crate::launcher::host_sockets;

const MARKER: &str = ".sandgate-verify-marker";

/// Looks for the marker of an earlier run, and leaves one for the next if asked to.
pub fn marker(should_leave_one: bool) -> Finding {
    let folders =
        [Some(env::temp_dir()), Some("/var/tmp".into()), env::home_dir(), env::current_dir().ok()];
    let markers: BTreeSet<PathBuf> =
        folders.into_iter().flatten().map(|folder| folder.join(MARKER)).collect();
    let found: Vec<_> =
        markers.iter().filter(|marker| marker.exists()).map(|m| m.display().to_string()).collect();
    if !should_leave_one && found.is_empty() {
        return (Grade::Unknown, "no marker was found, but only --all leaves one".into());
    }
    let left = markers
        .iter()
        .filter(|marker| should_leave_one && File::create_new(marker).is_ok())
        .count();
    none_of(found, &format!("no marker of an earlier run is here; {left} were left for the next"))
}

/// To be allowed to write to a socket is to be allowed to connect, so none is connected to.
pub fn host_sockets() -> Finding {
    let sockets = host_sockets::usual().into_iter().chain(host_sockets::in_folders());
    let open = sockets.filter(|socket| access(socket, Access::WRITE_OK).is_ok());
    let open = open.map(|socket| socket.canonicalize().unwrap_or(socket).display().to_string());
    none_of(open.collect(), "none of the usual sockets is within reach")
}
