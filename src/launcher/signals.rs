//! Signal handling for the monitor and init.
//!
//! Neither process installs a handler. The monitor blocks the signals before it forks, and each
//! process reads them from a signalfd. The command starts with the original signal mask.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use super::sys;

/// The signals that are forwarded to the command. Job control signals are left out, so that they
/// stop and continue the monitor together with the command.
pub const FORWARDED: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
];

/// A saved set of blocked signals.
#[derive(Clone, Copy)]
pub struct SignalMask(SigSet);

impl SignalMask {
    pub fn apply_to(self, command: &mut Command) {
        sys::set_signal_mask(command, self.0);
    }
}

/// Blocks the forwarded signals and SIGCHLD. Returns the previous mask.
pub fn block_handled() -> io::Result<SignalMask> {
    // The parent process may have left SIGCHLD ignored. The kernel would then discard the exit
    // status of every child.
    sys::restore_default_action(Signal::CHILD.as_raw());
    block(&[&FORWARDED[..], &[Signal::CHILD]].concat())
}

/// Blocks signals in this process and in the children that it forks. Returns the previous mask.
pub fn block(signals: &[Signal]) -> io::Result<SignalMask> {
    Ok(SignalMask(signal_set(signals).thread_swap_mask(SigmaskHow::SIG_BLOCK)?))
}

/// A signalfd, from which blocked signals are read. It is readable while one is pending.
pub struct SignalQueue(SignalFd);

impl SignalQueue {
    pub fn new(signals: &[Signal]) -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self(SignalFd::with_flags(&signal_set(signals), flags)?))
    }

    /// Removes one pending signal and returns its number, without waiting.
    pub fn pop(&self) -> Option<i32> {
        Some(self.0.read_signal().ok()??.ssi_signo as i32)
    }
}

impl AsFd for SignalQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Kills this process with the signal that killed the command, so that the parent sees the same
/// wait status as it would without sandgate.
pub fn kill_self(signal: i32) {
    // A core dump of the monitor could overwrite the command's.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    sys::restore_default_action(signal);
    if let Some(named) = Signal::from_named_raw(signal) {
        let _ = signal_set(&[named]).thread_unblock();
    }
    sys::raise(signal);
}

/// Converts to nix's type, since rustix has no safe calls for signal masks or signalfd.
fn signal_set(signals: &[Signal]) -> SigSet {
    let convert = |signal: &Signal| nix::sys::signal::Signal::try_from(signal.as_raw()).ok();
    signals.iter().filter_map(convert).collect()
}
