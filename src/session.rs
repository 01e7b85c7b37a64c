//! What happens on a connection once it is admitted: a tunnel, or forwarded requests.

mod authority;
mod conversation;
mod desk;
mod download;
mod exchange;
mod forwarder;
mod inspection;
mod multiplexer;
mod passage;
mod refuse;
mod relay;
mod secrecy;
mod tunnel;
mod tunnelled_requests;

use std::sync::Arc;

pub use authority::Authority;
pub use conversation::{Exchange, Heard};
pub use forwarder::{Forwarder, Parting};
pub use passage::Passage;
pub use refuse::{refuse, refuse_at_once, refuse_unasked};
pub use relay::{Pipes, linger};

use crate::gate::Gate;
use crate::policy::Policy;
use crate::source::Vault;
use crate::upstream::Tls;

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
