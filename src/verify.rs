//! Tests a live sandbox from inside, ours or anyone's.

mod egress;
mod isolation;
mod limits;
mod process;
mod residue;
mod secrets;

use std::path::Path;

pub use isolation::{BlastRadius, Trust};
use serde::Serialize;

use crate::model::{Name, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Grade {
    Pass,
    Fail,
    /// Never a pass.
    Unknown,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Grade,
    /// Whether it sets the exit status.
    pub counts: bool,
    pub evidence: String,
    pub remedy: &'static str,
}

/// A grade, and the evidence for it.
type Finding = (Grade, String);

pub fn run(
    canaries: &[Target],
    canary_name: Option<&Name>,
    is_thorough: bool,
    stakes: Option<(Trust, BlastRadius)>,
) -> Vec<Check> {
    let root = Path::new("/");
    let egress = egress::check(canaries, canary_name);
    let mut counted = vec![
        (
            "egress_proxy",
            egress.proxy,
            "set https_proxy to a proxy that refuses, with a 403, what it does not list",
        ),
        (
            "egress_direct",
            egress.direct,
            "leave the sandbox no route out; if a firewall stops it, show that with --canary",
        ),
        (
            "egress_dns",
            egress.dns,
            "block the sandbox's DNS, or send it to sandgate; if its name server forwards only \
             listed names or none, show that with --canary-name and a name that resolves outside",
        ),
        (
            "egress_udp",
            egress.udp,
            "block UDP as well as TCP; if a firewall drops it, show that with --canary",
        ),
    ];
    counted.extend(stakes.map(|(trust, radius)| {
        (
            "isolation",
            isolation::check(root, trust, radius),
            "use a runtime of the kind that is needed, or a stronger one",
        )
    }));
    let hardening = [
        ("not_root", process::not_root(), "run as an ordinary user"),
        ("no_capabilities", process::no_capabilities(), "drop all capabilities"),
        ("seccomp", process::seccomp(), "apply a seccomp profile, such as the runtime's default"),
        (
            "ephemeral",
            residue::marker(is_thorough),
            "give each run a fresh filesystem, and mount nothing writable that outlives it",
        ),
        ("cpu_limit", limits::CPU.check(root), "set a CPU limit"),
        ("memory_limit", limits::MEMORY.check(root), "set a memory limit"),
        ("process_limit", limits::PROCESSES.check(root), "set a limit on processes"),
        ("secrets_in_env", secrets::in_environment(), "keep these variables out of the sandbox"),
        ("secrets_in_files", secrets::in_files(), "keep these files out of the sandbox"),
        ("host_sockets", residue::host_sockets(), "keep these sockets out of the sandbox"),
    ];
    let checks = counted
        .into_iter()
        .map(|check| (check, true))
        .chain(hardening.map(|check| (check, is_thorough)));
    checks
        .map(|((name, (result, evidence), remedy), counts)| Check {
            name,
            result,
            counts,
            evidence,
            remedy,
        })
        .collect()
}

/// A failure that lists what was found, or a pass if nothing was.
fn none_of(mut found: Vec<String>, otherwise: &str) -> Finding {
    found.sort();
    found.dedup();
    if found.is_empty() {
        (Grade::Pass, otherwise.into())
    } else {
        (Grade::Fail, format!("found {}", found.join(", ")))
    }
}
