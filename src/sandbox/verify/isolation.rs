//! What kind of sandbox this is, against the least that the stakes call for.
//!
//! It reads the signs that runtimes leave. They show a mistaken set-up, not a hostile one.

use std::fs;
use std::path::Path;

use super::{Finding, Grade};
use crate::model::words;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Trust {
    Untrusted,
    Reviewed,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BlastRadius {
    Low,
    High,
}

words! {
    /// From the weakest to the strongest.
    Isolation {
        Container = "a container",
        HardenedRuntime = "a hardened runtime",
        MicroVm = "a microVM",
    }
}

/// A file, and what it holds under some runtime. The strongest come first, but gVisor answers
/// for its own `/proc`, so whatever is around it stays unseen.
const SIGNS: [(Isolation, &str, &str, &str); 11] = [
    (Isolation::MicroVm, "Firecracker", "sys/firmware/acpi/tables/DSDT", "FIRECK"),
    (Isolation::MicroVm, "Firecracker", "proc/cmdline", "virtio_mmio.device="),
    (Isolation::MicroVm, "Cloud Hypervisor", "sys/class/dmi/id/sys_vendor", "Cloud Hypervisor"),
    (Isolation::MicroVm, "Kata", "proc/cmdline", "kata-containers"),
    (Isolation::MicroVm, "Kata", "proc/self/mounts", "kataShared"),
    (Isolation::HardenedRuntime, "gVisor", "proc/version", "#1 SMP Sun Jan 10 15:06:54 PST 2016"),
    (Isolation::HardenedRuntime, "gVisor", "proc/version", "gvisor"),
    (Isolation::Container, "Docker", ".dockerenv", ""),
    (Isolation::Container, "Podman", "run/.containerenv", ""),
    (Isolation::Container, "an overlay root", "proc/self/mounts", " / overlay "),
    (Isolation::Container, "a root of its own", "proc/self/mountinfo", " /newroot / "),
];

pub fn check(root: &Path, trust: Trust, radius: BlastRadius) -> Finding {
    let needed = match (trust, radius) {
        (Trust::Untrusted, BlastRadius::High) => Isolation::MicroVm,
        (Trust::Untrusted, BlastRadius::Low) | (Trust::Reviewed, BlastRadius::High) => {
            Isolation::HardenedRuntime
        }
        (Trust::Reviewed, BlastRadius::Low) => Isolation::Container,
    };
    let holds = |file: &str, sign: &str| {
        fs::read(root.join(file)).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(sign))
    };
    match SIGNS.into_iter().find(|(_, _, file, sign)| holds(file, sign)) {
        Some((found, runtime, file, _)) => (
            if found >= needed { Grade::Pass } else { Grade::Fail },
            format!("needs {needed}, and this is {found} ({runtime}, by /{file})"),
        ),
        None if root.join("proc/version").exists() => {
            (Grade::Fail, format!("needs {needed}, and there is no sign of any"))
        }
        None => (Grade::Unknown, format!("needs {needed}, and /proc cannot be read")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::verify::limits::tests::root_with;

    #[test]
    fn each_kind_of_sandbox_suits_the_stakes_up_to_its_own() {
        use {BlastRadius::*, Grade::*, Trust::*};
        let stakes = [(Reviewed, Low), (Reviewed, High), (Untrusted, Low), (Untrusted, High)];
        for (sign, expected) in [
            (("etc/hostname", "box"), [Unknown; 4]),
            (("proc/version", "Linux version 6.1"), [Fail; 4]),
            ((".dockerenv", ""), [Pass, Fail, Fail, Fail]),
            (
                ("proc/version", "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016"),
                [Pass, Pass, Pass, Fail],
            ),
            (("proc/cmdline", "pci=off virtio_mmio.device=4K@0xd0000000:5"), [Pass; 4]),
        ] {
            let root = root_with(&[sign]);
            assert_eq!(
                stakes.map(|(trust, radius)| check(root.path(), trust, radius).0),
                expected,
                "{sign:?}"
            );
        }
    }
}
