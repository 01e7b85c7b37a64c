//! What is compared with what.

use crate::contender::Program::{self, Relay, Sandgate, Squid, Tinyproxy};
use crate::load::Load;

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub columns: Columns,
    /// The others are set against the first.
    pub entries: &'static [Entry],
}

/// What the two figures of each sample mean.
pub type Columns = [&'static str; 2];

#[derive(Clone, Copy)]
pub struct Entry {
    pub label: &'static str,
    pub program: Program,
    pub trial: Trial,
    pub rules: usize,
    /// Tunnels that are open all the while, and carry nothing.
    pub bystanders: usize,
    pub is_inspected: bool,
}

#[derive(Clone, Copy)]
pub enum Trial {
    Rate(Load),
    IdleTunnels,
    Reload,
    Rest,
}

pub const PER_SECOND: Columns = ["a CPU second", "a second"];
pub const GIGABYTES: Columns = ["GB a CPU second", "GB a second"];

const fn entry(program: Program, trial: Trial) -> Entry {
    Entry { label: program.name(), program, trial, rules: 1, bystanders: 0, is_inspected: false }
}

const fn rate(program: Program, load: Load) -> Entry {
    entry(program, Trial::Rate(load))
}

const fn inspected_and_not(load: Load) -> [Entry; 2] {
    [
        Entry { label: "inspected", is_inspected: true, ..rate(Sandgate, load) },
        Entry { label: "tunnelled", ..rate(Sandgate, load) },
    ]
}

#[rustfmt::skip]
pub const WORKLOADS: [Workload; 12] = [
    Workload {
        name: "tunnels", title: "New tunnels, 32 clients", columns: PER_SECOND,
        entries: &[rate(Sandgate, Load::Tunnels), rate(Squid, Load::Tunnels), rate(Tinyproxy, Load::Tunnels)],
    },
    Workload {
        name: "denials", title: "Denied CONNECTs, each a new name", columns: PER_SECOND,
        entries: &[rate(Sandgate, Load::Denials), rate(Squid, Load::Denials), rate(Tinyproxy, Load::Denials)],
    },
    // Tinyproxy keeps no connection alive.
    Workload {
        name: "requests", title: "Plain requests of 1 KiB, kept alive", columns: PER_SECOND,
        entries: &[rate(Sandgate, Load::Requests), rate(Squid, Load::Requests)],
    },
    Workload {
        name: "bulk", title: "Bulk download, 4 tunnels", columns: GIGABYTES,
        entries: &[
            rate(Sandgate, Load::Bulk), rate(Squid, Load::Bulk), rate(Tinyproxy, Load::Bulk), rate(Relay, Load::Bulk),
        ],
    },
    Workload {
        name: "round-trips", title: "Round trips in one open tunnel", columns: PER_SECOND,
        entries: &[
            rate(Sandgate, Load::RoundTrips), rate(Squid, Load::RoundTrips),
            rate(Tinyproxy, Load::RoundTrips), rate(Relay, Load::RoundTrips),
        ],
    },
    Workload {
        name: "memory", title: "5,000 idle tunnels", columns: ["KiB for each", "MiB in all"],
        entries: &[
            entry(Sandgate, Trial::IdleTunnels), entry(Squid, Trial::IdleTunnels),
            entry(Tinyproxy, Trial::IdleTunnels), entry(Relay, Trial::IdleTunnels),
        ],
    },
    Workload {
        name: "rules", title: "New tunnels, 100,000 rules", columns: PER_SECOND,
        entries: &[
            Entry { rules: 100_000, ..rate(Sandgate, Load::Tunnels) },
            Entry { rules: 100_000, ..rate(Squid, Load::Tunnels) },
            Entry { label: "sandgate, one rule", ..rate(Sandgate, Load::Tunnels) },
        ],
    },
    Workload {
        name: "crowd", title: "New tunnels, beside idle ones", columns: PER_SECOND,
        entries: &[
            Entry { label: "3,000 open", bystanders: 3000, ..rate(Sandgate, Load::Tunnels) },
            Entry { label: "300 open", bystanders: 300, ..rate(Sandgate, Load::Tunnels) },
        ],
    },
    Workload {
        name: "tls-requests", title: "Requests of 1 KiB in TLS", columns: PER_SECOND,
        entries: &inspected_and_not(Load::TlsRequests),
    },
    Workload {
        name: "tls-bulk", title: "Bulk download in TLS", columns: GIGABYTES,
        entries: &inspected_and_not(Load::TlsBulk),
    },
    Workload {
        name: "reload", title: "A change to the policy", columns: ["ms until live", "ms for the slowest tunnel meanwhile"],
        entries: &[
            Entry { label: "100,000 rules", rules: 100_000, ..entry(Sandgate, Trial::Reload) },
            Entry { label: "one rule", ..entry(Sandgate, Trial::Reload) },
        ],
    },
    Workload {
        name: "rest", title: "At rest", columns: ["MiB resident", "ms of CPU a second"],
        entries: &[entry(Sandgate, Trial::Rest), entry(Squid, Trial::Rest), entry(Tinyproxy, Trial::Rest)],
    },
];
