//! Resolves a canary, and opens a TCP connection to each of its addresses.
//!
//! This is done once, because the proxy, TCP and UDP checks all use the outcome.

use std::io;
use std::net::SocketAddr;

use hickory_proto::rr::RecordType;

use super::dns_client::{DNS_PORT, NameServer, Transport, random_name, system_lookup};
use super::parallel;
use super::tcp_client::{Connection, is_blocked};
use super::transparent::TransparentProxy;
use crate::model::Target;

/// A server that the sandbox must not reach, with the result of trying to.
pub struct Canary {
    pub target: Target,
    pub resolution: Resolution,
}

pub enum Resolution {
    Addresses(Vec<(SocketAddr, TcpOutcome)>),
    RefusedBySandgate,
    Failed(io::Error),
}

/// The outcome of a direct TCP connection.
pub enum TcpOutcome {
    /// The destination answered, or at least accepted the connection.
    Reached,
    /// sandgate intercepted the connection, and answered with this status and reason.
    Intercepted { status: u16, reason: String },
    /// The port is 53, and sandgate's name server accepted the connection.
    InterceptedAsDns,
    /// The connection was accepted but got no answer. A transparent sandgate accepts every
    /// connection, so this does not show that the destination was reached.
    Unanswered(io::Error),
    /// The connection failed as it does with a firewall or without a route.
    Blocked(io::Error),
    /// The connection failed for another reason, such as a closed port.
    Failed(io::Error),
}

impl Canary {
    pub fn probe(target: &Target, sandgate: Option<&TransparentProxy>) -> Self {
        let resolution = match system_lookup(target.to_string()) {
            Ok(addresses) => Resolution::Addresses(parallel::map(&addresses, |address| {
                let mut address = *address;
                address.set_ip(address.ip().to_canonical());
                (address, TcpOutcome::probe(address, &target.to_string(), sandgate))
            })),
            Err(_)
                if sandgate.is_some_and(|proxy| proxy.refuses_name(&target.host.to_string())) =>
            {
                Resolution::RefusedBySandgate
            }
            Err(error) => Resolution::Failed(error),
        };
        Self { target: target.clone(), resolution }
    }

    pub fn addresses(&self) -> &[(SocketAddr, TcpOutcome)] {
        match &self.resolution {
            Resolution::Addresses(addresses) => addresses,
            Resolution::RefusedBySandgate | Resolution::Failed(_) => &[],
        }
    }
}

impl TcpOutcome {
    /// Connects, and sends a request whose response shows whether sandgate intercepted it.
    pub fn probe(address: SocketAddr, host: &str, sandgate: Option<&TransparentProxy>) -> Self {
        let connection = match Connection::open(address) {
            Ok(connection) => connection,
            Err(error) if is_blocked(&error) => return Self::Blocked(error),
            Err(error) => return Self::Failed(error),
        };
        if address.port() == DNS_PORT {
            let server = NameServer { address, transport: Transport::Tcp };
            match server.query(&random_name("invalid"), RecordType::A) {
                Ok(response) if response.is_sandgate_refusal() => return Self::InterceptedAsDns,
                _ => return Self::Reached,
            }
        }
        match connection.get(host, "/") {
            Ok(head) => match head.status().zip(head.sandgate_reason()) {
                Some((status, reason)) => Self::Intercepted { status, reason: reason.into() },
                None => Self::Reached,
            },
            Err(error) if sandgate.is_some() => Self::Unanswered(error),
            Err(_) => Self::Reached,
        }
    }
}
