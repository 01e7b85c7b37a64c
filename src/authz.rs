//! The only place that says yes: an `Attempt` goes in, and a `Permit` or a `Refusal` comes out.

mod capacity;
mod context;
mod desk;
mod dns;
pub mod fake_ip;
mod identity;
mod lease;
mod local_addresses;
mod meter;
mod permit;
mod probe;
mod quota;
mod record;
mod refusal;
mod registry;
mod resolver;
mod sandbox;
mod snapshot;
mod token;
mod upstream_proxy;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use capacity::Tally;
pub use capacity::{Capacity, ConnectionGuard};
pub use context::Attempt;
pub use dns::{DnsVerdict, PendingDenial};
pub use identity::{Caller, ListenerId};
pub use lease::Lease;
use local_addresses::OwnAddresses;
pub use meter::TrafficMeter;
pub use permit::{Permit, Route};
use probe::ProbeTable;
pub use probe::{Probe, ProbeOverrides};
pub use refusal::{Cause, Refusal};
use registry::SandboxRegistry;
pub use resolver::Resolver;
pub use sandbox::Sandbox;
use snapshot::Snapshot;
pub use snapshot::{DrainState, Readiness, SnapshotWatcher};
pub use token::{Token, TokenKey};
use tokio::sync::watch;
pub use upstream_proxy::{Hop, UpstreamProxy};

use crate::telemetry::{AuditLog, Metrics};

#[derive(Clone)]
pub struct Options {
    pub idle_timeout: Duration,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub capacity: Capacity,
    pub is_audit_required: bool,
}

pub struct Gate {
    pub audit: AuditLog,
    pub metrics: Metrics,
    pub options: Options,
    open: Tally,
    snapshot: watch::Sender<Arc<Snapshot>>,
    resolver: Resolver,
    own: OwnAddresses,
    probes: ProbeTable,
    registry: SandboxRegistry,
}

impl Gate {
    /// A gate at which clients wait until a policy is installed.
    pub fn new(audit: AuditLog, metrics: Metrics, resolver: Resolver, options: Options) -> Self {
        let snapshot = watch::Sender::new(Arc::new(Snapshot::starting()));
        let (open, own, probes, registry) = Default::default();
        Self { audit, metrics, options, open, snapshot, resolver, own, probes, registry }
    }

    /// Whether new traffic is refused, since it could not be recorded.
    pub fn is_audit_unavailable(&self) -> bool {
        self.options.is_audit_required && self.audit.is_failing()
    }

    pub fn system_name_servers(&self) -> Vec<IpAddr> {
        self.resolver.system_servers.clone()
    }

    /// Closes one of the proxy's own listeners to every client, whatever the policy says.
    pub fn protect_listener(&self, address: SocketAddr) {
        self.own.add_listener(address);
    }
}
