//! The `not_root`, `no_capabilities` and `seccomp` checks.
//!
//! They look at this process, which has the same privileges as any other in the sandbox.

use super::finding::Finding;

pub fn not_root() -> Finding {
    let uid = rustix::process::geteuid();
    let evidence = format!("the user id is {}", uid.as_raw());
    if uid.is_root() { Finding::fail(evidence) } else { Finding::pass(evidence) }
}

pub fn no_capabilities() -> Finding {
    match rustix::thread::capabilities(None).map(|sets| sets.permitted) {
        Ok(permitted) if permitted.is_empty() => Finding::pass("the process has no capabilities"),
        Ok(permitted) => {
            Finding::fail(format!("the permitted capability set is {:#x}", permitted.bits()))
        }
        Err(error) => Finding::unknown(format!("cannot read the capabilities: {error}")),
    }
}

pub fn seccomp() -> Finding {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    match status.lines().find_map(|line| line.strip_prefix("Seccomp:")).map(str::trim) {
        Some("0") => Finding::fail("no seccomp filter is installed"),
        Some(_) => Finding::pass("a seccomp filter is installed"),
        None => Finding::unknown("cannot read the seccomp mode from /proc/self/status"),
    }
}
