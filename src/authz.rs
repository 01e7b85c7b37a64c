//! Authorization. This is the only module that says yes.
//!
//! Start with `gate`, which has every entry point. A listener asks the gate to identify a client as
//! a [`Caller`], and then to authorize each [`Attempt`]. The answer is a [`Permit`] or a [`Refusal`].
//! `outbound` dials with the permit and gets a [`Lease`], which ends if the policy changes against it.
//! Each verdict is logged and counted here, at the moment that it is reached.

mod access;
mod address_delegate;
mod caller;
mod certificate;
mod contacts;
mod context;
mod denial;
mod denial_lines;
mod dns_client;
mod dns_query;
pub mod fake_ip;
mod gate;
pub mod handover;
mod lease;
mod limiter;
mod local_addresses;
mod meter;
mod permit;
mod pods;
mod probe;
mod quota;
mod record_query;
mod recorder;
mod registry;
mod requests;
mod resolver;
mod sandbox;
mod snapshot;
mod socket_budget;
mod token;
mod token_route;
mod tunnel_quota;
mod upstream_proxy;

pub use access::PodState;
pub use address_delegate::AddressRequest;
pub use caller::{Caller, ListenerId};
pub use context::{Attempt, LOCAL_API_HOST};
pub use denial::{Cause, Refusal};
pub use dns_client::{DnsClient, Records};
pub use dns_query::{DnsVerdict, PendingDenial};
pub use gate::{Gate, Options};
pub use lease::{ConnectionKey, Lease, TunnelRequests};
pub use limiter::{Capacity, ConnectionGuard};
pub use meter::TrafficMeter;
pub use permit::Permit;
pub use pods::ANNOTATED_PROFILE;
pub use probe::{Probe, ProbeOverrides};
pub use record_query::{RecordPermit, RecordVerdict};
pub use registry::PodAddress;
pub use requests::{GrantRequest, RequestRecord, RequestRefusal};
pub use resolver::{HopKind, NextHop};
pub use sandbox::{Activity, Sandbox, SandboxKind};
pub use snapshot::{Admission, DrainState, Readiness, SnapshotChanges, SnapshotWatcher};
pub use socket_budget::LARGE_BUFFER_PERIOD;
pub use token::{Token, TokenKey};
pub use upstream_proxy::{Bypass, UpstreamProxy};
