//! Gives up, for good, all that could undo the confinement.

use std::collections::BTreeMap;
use std::io;

use rustix::thread::{
    CapabilitySet, CapabilitySets, {self},
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::netns::IoContext;

/// x86-64 has a second table of system calls, which a filter must cover as well.
const X32: i64 = 0x4000_0000;
const X32_IOCTL: i64 = X32 | 514;

pub fn renounce() -> io::Result<()> {
    // With the bounding set empty, not even root gets a capability back from `exec`.
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed.context("empty the bounding set")?,
        }
    }
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, sets).context("drop capabilities")?;
    thread::set_no_new_privs(true).context("set no_new_privs")?;
    let filter = filter().map_err(io::Error::other)?;
    seccompiler::apply_filter(&filter)
        .map_err(io::Error::other)
        .context("install the seccomp filter")
}

/// Closes the ways out that no namespace covers.
fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let when = |argument, value| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value,
        )?])
    };
    // A virtual machine's line to its host.
    let vsock = vec![when(0, libc::AF_VSOCK as u64)?];
    // Typing into the terminal, for the user's shell to run afterwards.
    let typing = vec![when(1, libc::TIOCSTI as _)?, when(1, libc::TIOCLINUX as _)?];
    let calls = [
        ([libc::SYS_socket, X32 | libc::SYS_socket], vsock),
        ([libc::SYS_ioctl, X32_IOCTL], typing),
        // io_uring can make sockets without any of the calls that are filtered.
        ([libc::SYS_io_uring_setup, X32 | libc::SYS_io_uring_setup], Vec::new()),
    ];
    let rules = calls
        .into_iter()
        .flat_map(|(numbers, rules)| numbers.map(|number| (number, rules.clone())));
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(BTreeMap::from_iter(rules), SeccompAction::Allow, refuse, architecture)?
        .try_into()
}
