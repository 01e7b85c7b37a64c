//! The privileges that a process in the sandbox has.

use super::{Finding, Grade};

pub fn not_root() -> Finding {
    let user = rustix::process::geteuid();
    (
        if user.is_root() { Grade::Fail } else { Grade::Pass },
        format!("the user id is {}", user.as_raw()),
    )
}

pub fn no_capabilities() -> Finding {
    match rustix::thread::capabilities(None) {
        Ok(sets) if sets.permitted.is_empty() => (Grade::Pass, "no capability is held".into()),
        Ok(sets) => (Grade::Fail, format!("the permitted set is {:#x}", sets.permitted.bits())),
        Err(error) => (Grade::Unknown, format!("cannot read the capabilities: {error}")),
    }
}

pub fn seccomp() -> Finding {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    match status.lines().find_map(|line| line.strip_prefix("Seccomp:")).map(str::trim) {
        Some("0") => (Grade::Fail, "no filter is installed".into()),
        Some(_) => (Grade::Pass, "a filter is installed".into()),
        None => (Grade::Unknown, "/proc/self/status does not say".into()),
    }
}
