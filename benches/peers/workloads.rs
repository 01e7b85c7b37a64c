//! The list of workloads. Each becomes one table, with a row for each of its entries.

use crate::load::Load;
use crate::proxies::Program::{self, Relay, Sandgate, Squid, Tinyproxy};

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub columns: Columns,
    /// The rows of the table. Each is compared with the first.
    pub entries: &'static [Entry],
}

/// The headings for the two figures of each sample.
pub type Columns = [&'static str; 2];

#[derive(Clone, Copy)]
pub struct Entry {
    pub label: &'static str,
    pub program: Program,
    pub measurement: Measurement,
    pub rules: usize,
    /// The number of idle tunnels that stay open during the measurement.
    pub idle_tunnels: usize,
    pub is_inspected: bool,
}

#[derive(Clone, Copy)]
pub enum Measurement {
    Rate(Load),
    IdleTunnels,
    Reload,
    AtRest,
}

pub const PER_SECOND: Columns = ["per CPU second", "per second"];
pub const GIGABYTES: Columns = ["GB per CPU second", "GB per second"];

const fn entry(program: Program, measurement: Measurement) -> Entry {
    Entry {
        label: program.name(),
        program,
        measurement,
        rules: 1,
        idle_tunnels: 0,
        is_inspected: false,
    }
}

const fn rate(program: Program, load: Load) -> Entry {
    entry(program, Measurement::Rate(load))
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
    // Tinyproxy is left out, because it does not keep connections alive.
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
        name: "memory", title: "5,000 idle tunnels", columns: ["KiB per tunnel", "MiB in total"],
        entries: &[
            entry(Sandgate, Measurement::IdleTunnels), entry(Squid, Measurement::IdleTunnels),
            entry(Tinyproxy, Measurement::IdleTunnels), entry(Relay, Measurement::IdleTunnels),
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
        name: "crowd", title: "New tunnels while idle ones are open", columns: PER_SECOND,
        entries: &[
            Entry { label: "3,000 open", idle_tunnels: 3000, ..rate(Sandgate, Load::Tunnels) },
            Entry { label: "300 open", idle_tunnels: 300, ..rate(Sandgate, Load::Tunnels) },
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
        name: "reload", title: "A change to the policy", columns: ["ms until active", "ms for the slowest tunnel during the change"],
        entries: &[
            Entry { label: "100,000 rules", rules: 100_000, ..entry(Sandgate, Measurement::Reload) },
            Entry { label: "one rule", ..entry(Sandgate, Measurement::Reload) },
        ],
    },
    Workload {
        name: "rest", title: "At rest", columns: ["MiB resident", "ms of CPU per second"],
        entries: &[entry(Sandgate, Measurement::AtRest), entry(Squid, Measurement::AtRest), entry(Tinyproxy, Measurement::AtRest)],
    },
];
