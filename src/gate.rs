//! The only place that says yes: an `Attempt` goes in, and a `Permit` or a `Refusal` comes out.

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

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use case::Attempt;
pub use chain::{Hop, UpstreamProxy};
pub use flow::Flow;
pub use identity::{Caller, Entrance};
pub use lease::Lease;
pub use permit::{Permit, Route};
pub use probe::{Probe, Script};
pub use refusal::{Cause, Refusal};
pub use resolver::Resolver;
pub use sandbox::Sandbox;
pub use standing::{Bulletin, Life, Phase};
pub use token::{Token, TokenKey};

use crate::observe::{Audit, Metrics};
use own::OwnAddresses;
use probe::ProbeTable;
use roster::Roster;
use standing::Standing;

pub struct Gate {
    pub audit: Audit,
    pub metrics: Metrics,
    pub idle_timeout: Duration,
    standing: watch::Sender<Arc<Standing>>,
    resolver: Resolver,
    own: OwnAddresses,
    probes: ProbeTable,
    roster: Roster,
    upstream_proxy: Option<UpstreamProxy>,
}

impl Gate {
    /// A gate at which clients wait until a policy is installed.
    pub fn new(
        audit: Audit,
        metrics: Metrics,
        resolver: Resolver,
        idle_timeout: Duration,
        upstream_proxy: Option<UpstreamProxy>,
    ) -> Self {
        let standing = watch::Sender::new(Arc::new(Standing::starting()));
        let (own, probes, roster) = Default::default();
        Self {
            audit,
            metrics,
            standing,
            resolver,
            own,
            probes,
            roster,
            idle_timeout,
            upstream_proxy,
        }
    }

    /// Closes one of the proxy's own listeners to every client, whatever the policy says.
    pub fn guard_listener(&self, address: SocketAddr) {
        self.own.add_listener(address);
    }
}
