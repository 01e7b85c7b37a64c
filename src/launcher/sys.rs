//! The launcher's unsafe system calls. Each wrapper checks or states what makes its call sound.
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

use super::job::SETUP_FAILED;

/// Forks, and runs `child` in the new process, which exits with the code that `child` returns.
///
/// The parent drops `child` and gets `parent_only` back, while the new process drops
/// `parent_only`. Each process therefore closes the descriptors that belong to the other.
pub fn fork<T>(parent_only: T, child: impl FnOnce() -> u8) -> io::Result<(Pid, T)> {
    if fs::read_dir("/proc/self/task")?.count() > 1 {
        return Err(io::Error::other("it is unsafe to fork a process that has several threads"));
    }
    // SAFETY: there is no other thread, so the child cannot inherit a lock that is held.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => {
            Ok((Pid::from_raw(child.as_raw()).ok_or(io::ErrorKind::Other)?, parent_only))
        }
        ForkResult::Child => {
            drop(parent_only);
            std::process::exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(SETUP_FAILED).into())
        }
    }
}

/// Sets close-on-exec on every descriptor except standard input, output and error. This includes
/// the descriptors that sandgate itself inherited.
pub fn close_descriptors_on_exec() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor @ 3..) = entry?.file_name().to_string_lossy().parse() {
            // SAFETY: the descriptor was just listed as open, and no other thread can close it.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(descriptor) }, FdFlags::CLOEXEC)?;
        }
    }
    Ok(())
}

/// Makes the command start with `mask` as its signal mask.
pub fn set_signal_mask(command: &mut Command, mask: SigSet) {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) };
}

/// Resets a signal's disposition to `SIG_DFL`.
pub fn restore_default_action(signal: i32) {
    // SAFETY: this installs no handler, and an invalid signal number only makes the call fail.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Sends a signal to this process. The safe wrappers in rustix and nix take only named signals,
/// and a command can also be killed by a real-time signal.
pub fn raise(signal: i32) {
    // SAFETY: the call touches no memory.
    unsafe { libc::raise(signal) };
}
