//! Namespaces: making them, wiring them to the gate, and checking one from inside.

mod dns_sockets;
mod firewall;
mod gateway;
mod listeners;
mod namespace;
mod netlink;
mod nftables;
mod routes;
mod socket_factory;

use std::fmt::Display;
use std::io;

pub use dns_sockets::{DnsSockets, ProbeTag};
pub use gateway::{Gateway, GatewayPorts, LinkPattern};
pub use listeners::NetnsListeners;
pub use namespace::Namespace;
pub use routes::Routes;
pub use socket_factory::{CurrentNamespace, SocketFactory, SocketKind};

/// Says which step a system call's error belongs to.
pub trait IoContext<T> {
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
    }
}
