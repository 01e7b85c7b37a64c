//! What happens on a connection once it is admitted: a tunnel, or forwarded requests.

mod conversation;
mod desk;
mod download;
mod exchange;
mod forwarder;
mod passage;
mod refuse;
mod relay;
mod tunnel;
mod tunnelled_requests;

use std::sync::Arc;

pub use conversation::{Exchange, Heard};
pub use forwarder::{Forwarder, Parting};
pub use passage::Passage;
pub use refuse::{refuse, refuse_unasked};
pub use relay::linger;

use crate::gate::Gate;
use crate::upstream::Tls;

/// What every session needs.
pub struct Context {
    pub gate: Arc<Gate>,
    pub tls: Tls,
}
