//! Finds out whether a file is open for writing, by asking the kernel for a file lease on it.
//!
//! See "Leases" in fcntl(2). `write_detector` falls back on inotify where leases are unavailable.
#![expect(unsafe_code, reason = "neither std nor rustix wraps file leases")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

/// The value is from `<asm-generic/fcntl.h>`, because the libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// The kernel grants a read lease only if nobody has the file open for writing. Returns `None` if
/// it cannot tell: only the file's owner or root may ask, and some filesystems have no leases.
pub fn is_open_for_writing(path: &Path) -> Option<bool> {
    // Closing the file releases the lease.
    let file = File::open(path).ok()?;
    // A writer that opens the file during the lease raises SIGIO, which would kill this process.
    // SIGURG is ignored by default, so it is requested instead.
    fcntl(&file, F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(&file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => Some(false),
        // NFS returns the same error whenever it holds no delegation, even with no writer.
        Err(error)
            if error.kind() == io::ErrorKind::WouldBlock && !is_on_network_filesystem(&file) =>
        {
            Some(true)
        }
        Err(_) => None,
    }
}

fn is_on_network_filesystem(file: &File) -> bool {
    const NFS_CIFS_SMB2_MAGIC: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    rustix::fs::fstatfs(file)
        .is_ok_and(|mount| NFS_CIFS_SMB2_MAGIC.contains(&(mount.f_type as u32)))
}

fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
