//! The only place that says yes: an `Attempt` goes in, and a `Permit` or a `Refusal` comes out.

mod capacity;
mod case;
mod chain;
mod desk;
mod flow;
mod identity;
mod inquiry;
mod lease;
mod own;
mod permit;
mod probe;
mod record;
mod refusal;
mod resolver;
mod roster;
mod sandbox;
pub mod stand_ins;
mod standing;
mod token;
mod usage;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use capacity::{Berth, Capacity};
pub use case::Attempt;
pub use chain::{Hop, UpstreamProxy};
pub use flow::Flow;
pub use identity::{Caller, Entrance};
pub use inquiry::{DnsVerdict, PendingDenial};
pub use lease::Lease;
pub use permit::{Permit, Route};
pub use probe::{Probe, Script};
pub use refusal::{Cause, Refusal};
pub use resolver::Resolver;
pub use sandbox::Sandbox;
pub use standing::{Bulletin, Life, Phase};
pub use token::{Token, TokenKey};

use crate::observe::{Audit, Metrics};
use capacity::Tally;
use own::OwnAddresses;
use probe::ProbeTable;
use roster::Roster;
use standing::Standing;

#[derive(Clone)]
pub struct Options {
    pub idle_timeout: Duration,
    pub upstream_proxy: Option<UpstreamProxy>,
    pub capacity: Capacity,
    pub is_audit_required: bool,
}

pub struct Gate {
    pub audit: Audit,
    pub metrics: Metrics,
    pub options: Options,
    open: Tally,
    standing: watch::Sender<Arc<Standing>>,
    resolver: Resolver,
    own: OwnAddresses,
    probes: ProbeTable,
    roster: Roster,
}

impl Gate {
    /// A gate at which clients wait until a policy is installed.
    pub fn new(audit: Audit, metrics: Metrics, resolver: Resolver, options: Options) -> Self {
        let standing = watch::Sender::new(Arc::new(Standing::starting()));
        let (open, own, probes, roster) = Default::default();
        Self { audit, metrics, options, open, standing, resolver, own, probes, roster }
    }

    /// Whether new traffic is refused, since it could not be recorded.
    pub fn lacks_audit(&self) -> bool {
        self.options.is_audit_required && self.audit.is_failing()
    }

    pub fn system_name_servers(&self) -> Vec<IpAddr> {
        self.resolver.system_servers.clone()
    }

    /// Closes one of the proxy's own listeners to every client, whatever the policy says.
    pub fn guard_listener(&self, address: SocketAddr) {
        self.own.add_listener(address);
    }
}
