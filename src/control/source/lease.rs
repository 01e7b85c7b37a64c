//! Asks the kernel whether a file is open for writing.
#![expect(unsafe_code, reason = "neither std nor rustix wraps file leases")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

/// From `<asm-generic/fcntl.h>`; the libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// A read lease is granted only if nobody has the file open for writing. Only the file's owner
/// or root may ask, and not every filesystem answers: then this returns `None`.
pub fn is_open_for_writing(path: &Path) -> Option<bool> {
    // Closing the file gives the lease back.
    let file = File::open(path).ok()?;
    // A writer that came in that instant would raise SIGIO, which kills. SIGURG is ignored.
    fcntl(&file, F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(&file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => Some(false),
        // NFS says the same whenever it holds no delegation.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_remote(&file) => Some(true),
        Err(_) => None,
    }
}

fn is_remote(file: &File) -> bool {
    const NFS_CIFS_SMB2: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    rustix::fs::fstatfs(file).is_ok_and(|mount| NFS_CIFS_SMB2.contains(&(mount.f_type as u32)))
}

fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
