//! Namespaces: making them, wiring them to the gate, and checking one from inside.

mod dns_sockets;
mod firewall;
mod gateway;
mod host_sockets;
pub mod launch;
mod namespace;
mod netlink;
mod nftables;
mod routes;
mod vantage;
pub mod verify;
mod wiring;

pub use dns_sockets::{DnsSockets, ProbeTag};
pub use gateway::{Gateway, GatewayPorts, LinkPattern};
pub use namespace::Namespace;
pub use vantage::{Here, SocketKind, Vantage};
pub use wiring::Wiring;

use std::fmt::Display;
use std::io;

/// Says which step a system call's error belongs to.
trait Step<T> {
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
    }
}
