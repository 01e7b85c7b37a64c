//! What kind of sandbox this is, against the least that the stakes call for.
//!
//! It reads the signs that runtimes leave. They show a mistaken set-up, not a hostile one.

use std::fs;
use std::path::Path;

use super::{Finding, Grade};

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

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Isolation {
    #[strum(serialize = "a container")]
    Container,
    #[strum(serialize = "a hardened runtime")]
    HardenedRuntime,
    #[strum(serialize = "a microVM")]
    MicroVm,
}

/// A file, and what it holds under some runtime. The strongest come first, but gVisor answers
/// for its own `/proc`, so whatever is around it stays unseen.
const SIGNS: [(Isolation, &str, &str, &str); 11] = [
    (Isolation::MicroVm, "Firecracker", "sys/firmware/acpi/tables/DSDT", "FIRECK"),
    (Isolation::MicroVm, "Firecracker or QEMU", "proc/cmdline", "virtio_mmio.device="),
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

/// The signs of a QEMU or KVM guest, in files that any user can read. The `microvm` machine type
/// has no DMI, and shows only the later ones.
const GUEST_SIGNS: [(&str, &str, &str); 7] = [
    ("QEMU", "sys/class/dmi/id/sys_vendor", "QEMU"),
    ("QEMU", "sys/bus/acpi/devices/QEMU0002:00/hid", "QEMU"),
    ("QEMU", "sys/firmware/devicetree/base/compatible", "linux,dummy-virt"),
    ("QEMU", "proc/cpuinfo", "QEMU"),
    ("QEMU", "proc/ioports", "fw_cfg"),
    ("KVM", "sys/class/dmi/id/product_name", "KVM"),
    ("KVM", "sys/devices/system/clocksource/clocksource0/available_clocksource", "kvm-clock"),
];

/// The kernel gives the first PID namespace this fixed inode number.
const INITIAL_PID_NAMESPACE: &str = "pid:[4026531836]";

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
    // Many ordinary hosts are QEMU or KVM guests, and their containers see the same signs. So the
    // guest counts only if nothing suggests a container inside it.
    let is_in_pid_namespace = fs::read_link(root.join("proc/self/ns/pid"))
        .is_ok_and(|namespace| namespace != Path::new(INITIAL_PID_NAMESPACE));
    let guest_signs = GUEST_SIGNS
        .into_iter()
        .filter(|_| !is_in_pid_namespace)
        .map(|(runtime, file, sign)| (Isolation::MicroVm, runtime, file, sign));
    match SIGNS.into_iter().chain(guest_signs).find(|(_, _, file, sign)| holds(file, sign)) {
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
    use crate::verify::limits::tests::root_with;

    #[test]
    fn each_kind_of_sandbox_suits_the_stakes_up_to_its_own() {
        use BlastRadius::*;
        use Grade::*;
        use Trust::*;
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
            (("sys/class/dmi/id/sys_vendor", "QEMU\n"), [Pass; 4]),
            (("sys/bus/acpi/devices/QEMU0002:00/hid", "QEMU0002\n"), [Pass; 4]),
        ] {
            let root = root_with(&[sign]);
            assert_eq!(
                stakes.map(|(trust, radius)| check(root.path(), trust, radius).0),
                expected,
                "{sign:?}"
            );
        }
    }

    #[test]
    fn a_container_on_a_qemu_host_is_no_microvm() {
        let qemu = ("sys/class/dmi/id/sys_vendor", "QEMU\n");
        let grade = |root: &Path| check(root, Trust::Untrusted, BlastRadius::High).0;
        for inner in [(".dockerenv", ""), ("proc/version", "Linux version 4.19.0-gvisor")] {
            assert_eq!(grade(root_with(&[qemu, inner]).path()), Grade::Fail, "{inner:?}");
        }
        for (namespace, expected) in
            [(INITIAL_PID_NAMESPACE, Grade::Pass), ("pid:[4026532201]", Grade::Fail)]
        {
            let root = root_with(&[qemu, ("proc/version", "Linux"), ("proc/self/ns/net", "")]);
            std::os::unix::fs::symlink(namespace, root.path().join("proc/self/ns/pid")).unwrap();
            assert_eq!(grade(root.path()), expected, "{namespace}");
        }
    }
}
