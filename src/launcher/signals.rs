//! Signals, from whoever signals `sandgate run` to the command.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::sys;

/// Those for job control are not here: they stop and continue the keeper with the command.
const PASSED_ON: [Signal; 8] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
];

/// Holds these signals back from this process and its children. Returns the mask that it had.
pub fn block() -> io::Result<SigSet> {
    // If it were ignored, as a parent may leave it, no child's status could be had.
    sys::restore_default_action(libc::SIGCHLD);
    let blocked: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    Ok(blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?)
}

/// Signals that `block` has held back.
pub struct Pending(SignalFd);

impl Pending {
    pub fn to_pass_on() -> io::Result<Self> {
        Self::of(&PASSED_ON)
    }

    pub fn of(signals: &[Signal]) -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self(SignalFd::with_flags(&signals.iter().copied().collect(), flags)?))
    }

    pub fn take(&self) -> Option<i32> {
        Some(self.0.read_signal().ok()??.ssi_signo as i32)
    }
}

impl AsFd for Pending {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Ends this process as the command ended, so that a shell or a parent sees the same.
pub fn die_of(signal: i32) {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    sys::restore_default_action(signal);
    if let Ok(known) = Signal::try_from(signal) {
        let _ = SigSet::from(known).thread_unblock();
    }
    sys::raise(signal);
}
