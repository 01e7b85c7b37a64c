//! What happens on a connection once it is admitted: a tunnel, or forwarded requests.

mod download;
mod forward;
mod h1;
mod h2;
mod http_connection;
mod inject;
mod inspect;
mod relay;
mod responses;
mod tunnel;
mod tunnelled_requests;

use std::sync::Arc;

pub use h1::Heard;
pub use http_connection::{Forwarder, Parting};
pub use relay::{Pipes, linger};
pub use responses::{refuse, refuse_at_once, refuse_unasked};
pub use tunnel::Tunnel;

use crate::authz::Gate;
use crate::outbound::Tls;
use crate::policy::Policy;
use crate::secrets::{Authority, Vault};

/// What every session needs.
pub struct Context {
    pub gate: Arc<Gate>,
    pub tls: Tls,
    pub authority: Option<Arc<Authority>>,
    pub vault: Arc<Vault>,
    pub pipes: Pipes,
}

impl Context {
    /// Fails if the policy asks for what this proxy cannot do. It may block.
    pub fn vet(&self, policy: &Policy) -> Result<(), String> {
        if let (None, Some(rule)) = (&self.authority, policy.rule_needing_authority()) {
            return Err(format!(
                "{}: `{rule}` is inspected, which takes a CA: run `sandgate ca init DIR`, and give --ca-dir DIR",
                policy.origin(rule)
            ));
        }
        self.vault.vet(policy)
    }
}
