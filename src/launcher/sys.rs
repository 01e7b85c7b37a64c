//! The system calls of the launcher that no crate can offer safely.
#![expect(unsafe_code, reason = "forking, and changing what a child inherits")]

use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::{fs, io};

use nix::sys::signal::SigSet;
use nix::unistd::ForkResult;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Pid;

use super::SETUP_FAILED;

/// Runs `child` in a copy of this process, which exits with the status that it returns. The
/// parent drops `child`, and the copy drops `parents`, so each closes the other's descriptors.
pub fn fork<T>(parents: T, child: impl FnOnce() -> u8) -> io::Result<(Pid, T)> {
    if fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("the process has threads"));
    }
    // SAFETY: there is no other thread, so the copy inherits no lock that is held.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => {
            Ok((Pid::from_raw(child.as_raw()).ok_or(io::ErrorKind::Other)?, parents))
        }
        ForkResult::Child => {
            drop(parents);
            std::process::exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(SETUP_FAILED).into())
        }
    }
}

/// Keeps every descriptor but the standard three from the command, inherited ones included.
pub fn close_descriptors_on_exec() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor @ 3..) = entry?.file_name().to_string_lossy().parse() {
            // SAFETY: it is open, as it was just listed and there is no other thread to close it.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(descriptor) }, FdFlags::CLOEXEC)?;
        }
    }
    Ok(())
}

pub fn with_signal_mask(command: &mut Command, mask: SigSet) {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) };
}

pub fn restore_default_action(signal: i32) {
    // SAFETY: no handler is installed, and a number that is no signal only makes the call fail.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn raise(signal: i32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::raise(signal) };
}
