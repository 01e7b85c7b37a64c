//! The list of workloads. Each becomes one table, with a row for each of its entries.

use crate::load::Load;
use crate::proxies::Program::{self, Haproxy, Nginx, Relay, Sandgate, Squid, Tinyproxy};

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
    /// Whether the proxy decrypts each request and injects a header.
    pub is_inspected: bool,
    /// Whether tunnels lead to many names, whose DNS answers last one second.
    pub has_short_ttls: bool,
    pub route: Route,
}

/// How the clients reach the origin.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Proxy,
    /// From an attached namespace, with no proxy setting.
    Transparent,
    NoProxy,
}

impl Entry {
    pub fn load(&self) -> Load {
        match self.measurement {
            Measurement::Rate(load) => load,
            Measurement::EventStreams => Load::Events,
            Measurement::IdleTunnels | Measurement::Reload | Measurement::AtRest => Load::Tunnels,
        }
    }

    pub fn sends_connect(&self) -> bool {
        let takes_tls_directly =
            self.program == Relay || self.program == Nginx && self.is_inspected;
        self.route == Route::Proxy && !takes_tls_directly
    }
}

#[derive(Clone, Copy)]
pub enum Measurement {
    Rate(Load),
    IdleTunnels,
    EventStreams,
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
        has_short_ttls: false,
        route: Route::Proxy,
    }
}

const fn rate(program: Program, load: Load) -> Entry {
    entry(program, Measurement::Rate(load))
}

const fn inspecting(program: Program, measurement: Measurement) -> Entry {
    Entry { is_inspected: true, ..entry(program, measurement) }
}

/// Compares inspection by sandgate with inspection by nginx, and with a tunnel.
const fn inspection(measurement: Measurement) -> [Entry; 3] {
    let tunnelled = Entry { label: "not inspected", ..entry(Sandgate, measurement) };
    [inspecting(Sandgate, measurement), inspecting(Nginx, measurement), tunnelled]
}

#[rustfmt::skip]
pub const WORKLOADS: [Workload; 17] = [
    Workload {
        name: "tunnels", title: "New tunnels, 32 clients", columns: PER_SECOND,
        entries: &[
            rate(Sandgate, Load::Tunnels), rate(Nginx, Load::Tunnels), rate(Squid, Load::Tunnels), rate(Tinyproxy, Load::Tunnels),
        ],
    },
    Workload {
        name: "denials", title: "Denied CONNECTs, each a new name", columns: PER_SECOND,
        entries: &[
            rate(Sandgate, Load::Denials), rate(Nginx, Load::Denials), rate(Haproxy, Load::Denials),
            rate(Squid, Load::Denials), rate(Tinyproxy, Load::Denials),
        ],
    },
    // Tinyproxy is left out, because it does not keep connections alive.
    Workload {
        name: "requests", title: "Plain requests of 1 KiB, kept alive", columns: PER_SECOND,
        entries: &[
            rate(Sandgate, Load::Requests), rate(Nginx, Load::Requests), rate(Haproxy, Load::Requests), rate(Squid, Load::Requests),
        ],
    },
    Workload {
        name: "inspected", title: "Inspected requests of 1 KiB, HTTP/1.1", columns: PER_SECOND,
        entries: &inspection(Measurement::Rate(Load::TlsRequests)),
    },
    Workload {
        name: "inspected-h2", title: "Inspected requests, HTTP/2 to HTTP/1.1", columns: PER_SECOND,
        entries: &[
            inspecting(Sandgate, Measurement::Rate(Load::Http2Requests)), inspecting(Nginx, Measurement::Rate(Load::Http2Requests)),
        ],
    },
    Workload {
        name: "inspected-new", title: "Inspected requests, a new connection each", columns: PER_SECOND,
        entries: &[
            inspecting(Sandgate, Measurement::Rate(Load::TlsConnections)), inspecting(Nginx, Measurement::Rate(Load::TlsConnections)),
        ],
    },
    Workload {
        name: "bulk", title: "Bulk download, 4 tunnels", columns: GIGABYTES,
        entries: &[
            rate(Sandgate, Load::Bulk), rate(Relay, Load::Bulk), rate(Nginx, Load::Bulk),
            rate(Squid, Load::Bulk), rate(Tinyproxy, Load::Bulk),
        ],
    },
    Workload {
        name: "round-trips", title: "Round trips in one open tunnel", columns: PER_SECOND,
        entries: &[
            rate(Sandgate, Load::RoundTrips), rate(Relay, Load::RoundTrips), rate(Nginx, Load::RoundTrips),
            rate(Squid, Load::RoundTrips), rate(Tinyproxy, Load::RoundTrips),
        ],
    },
    Workload {
        name: "memory", title: "5,000 idle tunnels", columns: ["KiB per tunnel", "MiB in total"],
        entries: &[
            entry(Sandgate, Measurement::IdleTunnels), entry(Relay, Measurement::IdleTunnels), entry(Nginx, Measurement::IdleTunnels),
            entry(Squid, Measurement::IdleTunnels), entry(Tinyproxy, Measurement::IdleTunnels),
        ],
    },
    Workload {
        name: "rules", title: "New tunnels, 100,000 rules", columns: PER_SECOND,
        entries: &[
            Entry { rules: 100_000, ..rate(Sandgate, Load::Tunnels) },
            Entry { rules: 100_000, ..rate(Nginx, Load::Tunnels) },
            Entry { label: "sandgate, one rule", ..rate(Sandgate, Load::Tunnels) },
        ],
    },
    Workload {
        name: "routes", title: "New tunnels, by route and resolver", columns: PER_SECOND,
        entries: &[
            Entry { label: "CONNECT to one name", ..rate(Sandgate, Load::Tunnels) },
            Entry { label: "transparent, from a namespace", route: Route::Transparent, ..rate(Sandgate, Load::Tunnels) },
            Entry { label: "100 names with a TTL of 1 s", has_short_ttls: true, ..rate(Sandgate, Load::Tunnels) },
        ],
    },
    Workload {
        name: "events", title: "Events in 1,000 inspected streams", columns: PER_SECOND,
        entries: &inspection(Measurement::Rate(Load::Events)),
    },
    Workload {
        name: "streams", title: "1,000 inspected event streams", columns: ["µs from origin to client", "KiB per stream"],
        entries: &[
            inspecting(Sandgate, Measurement::EventStreams), inspecting(Nginx, Measurement::EventStreams),
            Entry { label: "no proxy", route: Route::NoProxy, ..entry(Sandgate, Measurement::EventStreams) },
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
        name: "tls-bulk", title: "Inspected bulk download", columns: GIGABYTES,
        entries: &inspection(Measurement::Rate(Load::TlsBulk)),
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
        entries: &[entry(Sandgate, Measurement::AtRest), entry(Nginx, Measurement::AtRest), entry(Squid, Measurement::AtRest), entry(Tinyproxy, Measurement::AtRest)],
    },
];
