//! What happens on a connection once it is admitted: a tunnel, or forwarded requests.

mod forward;
mod h1;
mod h2;
mod http_connection;
mod inject;
mod inspect;
mod relay;
mod response_body;
mod responses;
mod tunnel;
mod tunnelled_requests;

use std::sync::Arc;

pub use h1::ClientEvent;
pub use http_connection::{CloseAction, HttpConnection};
pub use relay::{Pipes, linger};
pub use responses::{refuse, refuse_at_once, refuse_unasked};
pub use tunnel::Tunnel;

use crate::authz::Gate;
use crate::outbound::TlsClient;
use crate::policy::Policy;
use crate::secrets::{CertificateAuthority, SecretStore};

/// What every session needs.
pub struct ProxyContext {
    pub gate: Arc<Gate>,
    pub tls: TlsClient,
    pub ca: Option<Arc<CertificateAuthority>>,
    pub secrets: Arc<SecretStore>,
    pub pipes: Pipes,
}

impl ProxyContext {
    /// Fails if the policy asks for what this proxy cannot do. It may block.
    pub fn check_requirements(&self, policy: &Policy) -> Result<(), String> {
        if let (None, Some(rule)) = (&self.ca, policy.rule_needing_ca()) {
            return Err(format!(
                "{}: `{rule}` is inspected, which takes a CA: run `sandgate ca init DIR`, and give --ca-dir DIR",
                policy.origin(rule)
            ));
        }
        self.secrets.check_requirements(policy)
    }
}
