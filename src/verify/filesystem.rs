//! The `ephemeral` and `host_sockets` checks, which test whether the sandbox's filesystem connects
//! it to an earlier run or to the host.

use std::collections::BTreeSet;
use std::env;
use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{Access, access};

use super::finding::Finding;
use crate::launcher::host_sockets;

const MARKER_FILE: &str = ".sandgate-verify-marker";

/// Looks for the marker files of an earlier run, and optionally writes them for the next run.
pub fn ephemeral(should_write_markers: bool) -> Finding {
    let folders =
        [Some(env::temp_dir()), Some("/var/tmp".into()), env::home_dir(), env::current_dir().ok()];
    let markers: BTreeSet<PathBuf> =
        folders.into_iter().flatten().map(|folder| folder.join(MARKER_FILE)).collect();
    let mut found = Vec::new();
    for marker in markers.iter().filter(|marker| marker.exists()) {
        found.push(marker.display().to_string());
    }
    if found.is_empty() && !should_write_markers {
        return Finding::unknown(
            "found no marker file from an earlier run, but markers are written only with --all",
        );
    }
    let mut written = 0;
    for marker in &markers {
        if should_write_markers && File::create_new(marker).is_ok() {
            written += 1;
        }
    }
    Finding::fail_if_found(
        found,
        &format!("found no marker file from an earlier run, and wrote {written} for the next run"),
    )
}

/// Looks for sockets of host services that this process could use. Connecting to a Unix socket
/// takes write permission, so the check tests that permission and never connects.
pub fn host_sockets() -> Finding {
    let mut found = Vec::new();
    for socket in host_sockets::well_known().into_iter().chain(host_sockets::in_service_folders()) {
        if access(&socket, Access::WRITE_OK).is_ok() {
            found.push(socket.canonicalize().unwrap_or(socket).display().to_string());
        }
    }
    Finding::fail_if_found(found, "no well-known socket of a host service is accessible")
}
